/* Does the state that no optimizer updates end alike: buffers, and models that are not trained? A program
 * may mean to keep it another way, so a difference rules out `rounding` and proves no bug. */
#include "judge/state.h"
#include "align/weights/align.h"
#include "judge/checks/check.h"

typedef struct {
    const sc_facts *facts;
    sc_findings *out;
    sc_arena *scratch;
    bool moves[2][2][2];    /* by run, for models that are not trained, and for buffers: something changed */
    sc_table follows_calls; /* the own names of buffers that passes change, which an EMA may copy */
    sc_strings passed_over, noisy;
} judge;

typedef SC_VEC(sc_state_group *) groups;

static const sc_state *first_of(const sc_state_group *group) {
    return group->of[group->of[SC_OF_REF].count ? SC_OF_REF : SC_OF_TEST].items[0];
}

static bool both_have(const sc_state_group *group) {
    return group->of[SC_OF_REF].count && group->of[SC_OF_TEST].count;
}

static bool agrees(const sc_state_gap *gap) { return gap->error <= gap->limit; }

static const char *full_name(sc_arena *arena, const sc_state *state) {
    return state->model ? sc_format(arena, "%s.%s", state->model, state->name)
                        : sc_strdup(arena, state->name);
}

static sc_finding *report(judge *j, const sc_state *state, const char *what) {
    sc_finding *finding =
        sc_find(j->out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, full_name(j->out->arena, state),
                j->facts->steps, SC_PHASE_UPDATE, "%s", what);
    finding->of_state = true;
    finding->next = "compare the code that builds and updates this state in the two runs";
    return finding;
}

static void remember(judge *j, sc_strings *names, const sc_state *state) {
    SC_PUSH(j->scratch, names, full_name(j->scratch, state));
}

static uint64_t by_name(const sc_state *state) { return sc_hash_string(state->name); }
static uint64_t by_own_name(const sc_state *state) { return sc_hash_string(sc_state_own_name(state)); }
static uint64_t by_role(const sc_state *state) {
    return sc_hash_pair(sc_name_role(state->name), 2 * !state->model + state->buffer);
}

/* In the order of the entries. A group that only the twin has is left out. */
static groups split(judge *j, const sc_state_group *all, uint64_t (*key_of)(const sc_state *)) {
    sc_table table = {0};
    groups found = {0};
    for (int run = 0; run < SC_STATE_RUNS; run++)
        SC_EACH (const sc_state *, state, &all->of[run]) {
            bool is_new = !sc_table_get(&table, key_of(*state));
            sc_state_group *group = SC_TABLE_ITEM(j->scratch, &table, key_of(*state), sc_state_group);
            if (is_new && run != SC_OF_TWIN) SC_PUSH(j->scratch, &found, group);
            SC_PUSH(j->scratch, &group->of[run], *state);
        }
    return found;
}

static void join(judge *j, sc_state_group *all, const sc_state_group *more) {
    for (int run = 0; run < SC_STATE_RUNS; run++)
        SC_EACH (const sc_state *, state, &more->of[run]) SC_PUSH(j->scratch, &all->of[run], *state);
}

static sc_state_group those(judge *j, const sc_state_group *group, bool changed) {
    sc_state_group some = {0};
    for (int run = 0; run < SC_STATE_RUNS; run++)
        SC_EACH (const sc_state *, state, &group->of[run])
            if (sc_state_changed(*state) == changed) SC_PUSH(j->scratch, &some.of[run], *state);
    return some;
}

/* Whether right runs may end with other values here. */
static bool may_differ(judge *j, const sc_state_group *group, const sc_state_gap *gap) {
    const sc_facts *facts = j->facts;
    const sc_state *state = first_of(group);
    /* Pinning reaches neither a copy of the weights nor a count of the batch that was made before it. */
    if (facts->test->pinned && (!gap->same_start || (state->buffer && !state->in_passes))) return true;
    if (!state->buffer) return false;
    if (sc_state_is_bookkeeping(state) || sc_state_is_per_rank(j->scratch, &group->of[SC_OF_REF]) ||
        sc_state_is_per_rank(j->scratch, &group->of[SC_OF_TEST]))
        return true;
    int more_ranks = facts->test->world - facts->ref->world;
    if (more_ranks &&
        (!gap->same_shapes || /* or it counts a rank's share */
         ((more_ranks > 0) == (gap->factor < 1) && sc_layout_explains(facts, gap->factor, 1e-3))))
        return true;
    bool other_calls = false;
    for (int step = 1; step <= facts->steps; step++)
        other_calls |= sc_micro_batches(facts->ref, step) != sc_micro_batches(facts->test, step);
    return other_calls && sc_table_get(&j->follows_calls, by_own_name(state));
}

static void report_gap(judge *j, const sc_state_group *group, const sc_state_gap *gap, const char *what) {
    sc_finding *finding = report(j, first_of(group), what);
    finding->error = gap->error;
    finding->limit = gap->limit;
}

static bool report_cast(judge *j, const sc_state_group *group, const sc_state_gap *gap) {
    const sc_state *ref = group->of[SC_OF_REF].items[0], *test = group->of[SC_OF_TEST].items[0];
    if (!gap->cast || gap->same_values || !agrees(gap) || sc_state_is_bookkeeping(ref) ||
        sc_arithmetic_differs(sc_trace_arithmetic(j->facts->ref), sc_trace_arithmetic(j->facts->test)))
        return false;
    sc_finding *finding = report(j, ref,
                                 sc_format(j->scratch, "it is held in %s in the test and %s in the reference",
                                           sc_dtypes[test->dtype].label, sc_dtypes[ref->dtype].label));
    finding->kind = SC_KIND_PRECISION_FLAGS;
    finding->next = "keep it in one type in both runs: casting a model casts its buffers too";
    return true;
}

/* Whether each entry of one run has its like in the other, which may hold leftover copies besides. */
static bool is_among(judge *j, const sc_state_group *group, int run) {
    SC_EACH (const sc_state *, one, &group->of[run]) {
        bool found = false;
        for (size_t i = 0; i < group->of[!run].count && !found; i++) {
            sc_state_group pair = {0};
            pair.of[run] = (sc_states){one, 1};
            pair.of[!run] = (sc_states){group->of[!run].items + i, 1};
            sc_state_gap gap = sc_measure_state(j->facts, &pair);
            found = agrees(&gap);
        }
        if (!found) return false;
    }
    return true;
}

/* What the steps read of it was tested with their results, so a table that follows the layout is no finding.
 */
static void judge_constant(judge *j, const sc_state_group *group, bool same_role) {
    const sc_state *ref = group->of[SC_OF_REF].items[0], *test = group->of[SC_OF_TEST].items[0];
    sc_state_gap gap = sc_measure_state(j->facts, group);
    if (same_role && agrees(&gap) && sc_is_too_wide(gap.noise)) remember(j, &j->noisy, ref);
    if (report_cast(j, group, &gap) || agrees(&gap) || !same_role) return;
    bool same_kind = gap.same_shapes && sc_is_float(ref->dtype) == sc_is_float(test->dtype);
    if (ref->buffer && (!same_kind || sc_state_is_cache(ref) || sc_state_is_cache(test))) return;
    if (ref->model && (is_among(j, group, SC_OF_REF) || is_among(j, group, SC_OF_TEST))) return;
    if (may_differ(j, group, &gap))
        remember(j, &j->passed_over, ref);
    else
        report_gap(j, group, &gap, "no step changes it, and the runs hold other values");
}

static void report_idle(judge *j, const sc_state_group *changed) {
    if (sc_state_is_bookkeeping(first_of(changed))) return;
    report(j, first_of(changed),
           changed->of[SC_OF_REF].count ? "the steps change it in the reference, and not in the test"
                                        : "the steps change it in the test, and not in the reference");
}

static void judge_group(judge *j, const sc_state_group *group, bool same_role) {
    sc_state_group changed = those(j, group, true), constant = those(j, group, false);
    if (!changed.of[SC_OF_REF].count && !changed.of[SC_OF_TEST].count) {
        judge_constant(j, group, same_role);
        return;
    }
    const sc_state *state = first_of(&changed);
    sc_state_gap gap = sc_measure_state(j->facts, group);
    if (report_cast(j, group, &gap)) return;
    if (!both_have(&changed)) {
        /* A slow average stays within any limit. But one that stands still may move by a rounding. */
        int idle = changed.of[SC_OF_REF].count ? SC_OF_TEST : SC_OF_REF;
        const sc_state *other = group->of[idle].items[0];
        if (idle == SC_OF_REF && j->facts->test->pinned) return; /* pinning changes weights too */
        if (!agrees(&gap) || !j->moves[idle][!!other->model][other->buffer]) report_idle(j, &changed);
        return;
    }
    if (!agrees(&gap)) { /* beside it may be a leftover copy, or one that another rank keeps up */
        gap = sc_measure_state(j->facts, &changed);
        if (both_have(&constant)) judge_constant(j, &constant, same_role);
    }
    if (agrees(&gap) && sc_is_too_wide(gap.noise))
        remember(j, &j->noisy, state);
    else if (!agrees(&gap) && may_differ(j, &changed, &gap))
        remember(j, &j->passed_over, state);
    else if (!agrees(&gap))
        report_gap(j, &changed, &gap, "the steps leave other values in it, though no optimizer updates it");
}

/* Layer by layer, unless a pipeline or expert parallelism has numbered them anew. */
static void judge_role(judge *j, const sc_state_group *role) {
    groups layers = split(j, role, by_name);
    bool same_names = true;
    SC_EACH (sc_state_group *, layer, &layers) same_names &= both_have(*layer);
    if (same_names)
        SC_EACH (sc_state_group *, layer, &layers) judge_group(j, *layer, true);
    else
        judge_group(j, role, true);
}

/* Under other names in the two runs, or in one only. That matters for what the steps change and a checkpoint
 * would hold. */
static void judge_rest(judge *j, const sc_state_group *rest) {
    sc_state_group changed = those(j, rest, true), constant = those(j, rest, false), lasting = {0},
                   alone = {0};
    groups tables = split(j, &constant, by_own_name);
    SC_EACH (sc_state_group *, table, &tables)
        if (both_have(*table)) judge_constant(j, *table, false);
    for (int run = 0; run < SC_STATE_RUNS; run++)
        SC_EACH (const sc_state *, state, &changed.of[run])
            if (!sc_state_is_bookkeeping(*state)) SC_PUSH(j->scratch, &lasting.of[run], *state);
    groups named = split(j, &lasting, by_own_name);
    SC_EACH (sc_state_group *, group, &named)
        if (both_have(*group))
            judge_group(j, *group, false);
        else if (!first_of(*group)->unsaved)
            join(j, &alone, *group);
    if (both_have(&alone)) {
        sc_state_gap gap = sc_measure_state(j->facts, &alone);
        if (agrees(&gap)) return;
    }
    groups roles = split(j, &alone, by_role);
    SC_EACH (sc_state_group *, role, &roles)
        report(j, first_of(*role),
               (*role)->of[SC_OF_REF].count ? "the steps change it, and the test has no such state"
                                            : "the steps change it, and the reference has no such state");
}

static bool has_ledger(const sc_trace *trace, int steps) {
    for (int rank = 0; rank < trace->world; rank++)
        if (trace->ranks[rank].ledger.after != steps) return false;
    return true;
}

static void gather(judge *j, const sc_trace *trace, int run, sc_state_group *readable,
                   sc_state_group *unreadable) {
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_state, state, &trace->ranks[rank].ledger.states) {
            sc_states *list = &(state->unreadable ? unreadable : readable)->of[run];
            SC_PUSH(j->scratch, list, state);
            if (run == SC_OF_TWIN) continue;
            j->moves[run][!!state->model][state->buffer] |= sc_state_changed(state);
            if (state->in_passes) sc_table_add(j->scratch, &j->follows_calls, by_own_name(state));
        }
}

static void note_names(judge *j, const sc_strings *names, const char *why) {
    if (names->count > 1)
        SC_NOTE_THAT(j->out, "`%s` and %zu more were not compared: %s", names->items[0], names->count - 1,
                     why);
    else if (names->count)
        SC_NOTE_THAT(j->out, "`%s` was not compared: %s", names->items[0], why);
}

sc_outcome sc_check_state(const sc_facts *facts, sc_findings *out) {
    SC_SCRATCH(scratch);
    judge j = {facts, out, scratch};
    sc_state_group all = {0}, unreadable = {0}, rest = {0};
    gather(&j, facts->ref, SC_OF_REF, &all, &unreadable);
    gather(&j, facts->test, SC_OF_TEST, &all, &unreadable);
    if (!has_ledger(facts->ref, facts->steps) || !has_ledger(facts->test, facts->steps)) {
        if (all.of[SC_OF_REF].count || all.of[SC_OF_TEST].count)
            SC_NOTE_THAT(out, "buffers and untrained models were not compared: the traces do not both hold "
                              "them after the same step");
        return SC_NOT_TESTED;
    }
    if (facts->same_batch_steps < facts->steps || !facts->same_start) return SC_NOT_TESTED;
    const sc_layout *twin = facts->at[facts->steps].twin;
    if (twin && has_ledger(twin->trace, facts->steps)) gather(&j, twin->trace, SC_OF_TWIN, &all, &unreadable);

    groups roles = split(&j, &all, by_role), hidden = split(&j, &unreadable, by_role);
    SC_EACH (sc_state_group *, role, &roles)
        if (both_have(*role))
            judge_role(&j, *role);
        else
            join(&j, &rest, *role);
    judge_rest(&j, &rest);
    SC_EACH (sc_state_group *, role, &hidden)
        report(&j, first_of(*role), sc_format(scratch, "it cannot be read: %s", first_of(*role)->unreadable))
            ->next = "keep it in a plain tensor for the check, or delete it if nothing uses it";
    note_names(&j, &j.passed_over,
               facts->test->pinned
                   ? "pinning does not reach such state, or it follows the layout"
                   : "such state may rightly follow the ranks or the number of micro-batches");
    note_names(&j, &j.noisy, "even two runs of the reference leave other values there");
    return sc_outcome_of(out);
}
