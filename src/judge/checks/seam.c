/* Does a test that resumes go on from just where it stopped? The steps before the seam have agreed, so what
 * differs at its first step was lost in saving or loading. */
#include "judge/checks/check.h"

enum { ROUNDOFFS = 4, TWIN_GAPS = 32 }; /* by which a tensor's sums may differ */

typedef struct {
    const sc_facts *facts;
    sc_findings *out;
    const sc_trace *before; /* the test's last segment */
    const sc_trace *whole;  /* the reference, from its first step */
    int after;
    bool same_layout; /* on both sides of the seam */
    bool as_reference;
} seam;

static sc_finding *report(const seam *s, sc_kind kind, const char *tensor, int step, sc_phase phase,
                          const char *what) {
    return sc_find(s->out, SC_PROVES_BUG, kind, tensor, step, phase, "%s", what);
}

/* A name or key of NULL stands for any. */
static const sc_carried *find(const sc_trace *trace, int rank, int step, const char *what, const char *name,
                              const char *key) {
    const sc_step *at = rank < trace->world ? sc_trace_step(trace, rank, step) : NULL;
    if (!at) return NULL;
    SC_EACH (const sc_carried, item, &at->carried)
        if ((!name || sc_equal(item->name, name)) && (!key || sc_equal(item->key, key)) &&
            sc_equal(item->what, what))
            return item;
    return NULL;
}

static const sc_carried *like(const sc_trace *trace, int rank, int step, const sc_carried *item) {
    return find(trace, rank, step, item->what, item->name, item->key);
}

static bool is_fresh(const seam *s, const sc_piece *piece) {
    const sc_trace *first = s->before;
    while (first->seam.before) first = first->seam.before;
    SC_EACH (const sc_parameter, parameter, &first->ranks[piece->record->rank % first->world].parameters)
        if (parameter->start.hash == piece->parameter->start.hash) return true;
    return false;
}

static void check_weights(const seam *s) {
    const sc_facts *facts = s->facts;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        const sc_pieces *pieces = &facts->layout.by_whole[whole->index];
        if (facts->starts[whole->index].error == 0 || !pieces->count) continue;
        /* Weights that had drifted far may only have been misplaced. */
        if (pieces->items[0]->ambiguous && facts->seam_drift > SC_SEAM_SLACK * facts->arithmetic->roundoff)
            continue;
        sc_finding *finding =
            report(s, SC_KIND_RESUME_WEIGHTS, whole->name, 1, SC_PHASE_INIT,
                   is_fresh(s, pieces->items[0]) ? "it was not loaded: it has its values from before training"
                                                 : "it has other values than it had when the run stopped");
        finding->error = facts->starts[whole->index].error;
        finding->limit = facts->seam_drift;
        sc_add_holders(facts, s->out, finding, whole->index);
    }
}

/* Over all ranks, and so in any layout. */
typedef struct {
    const sc_carried *moment;       /* one that is not zero */
    const sc_carried *exact_master; /* one with more bits than its weight */
    bool has_master;
    double fewest, most; /* steps that the optimizers have counted */
} optimizer_state;

static optimizer_state optimizer_state_of(const sc_trace *trace) {
    optimizer_state state = {.fewest = NAN, .most = NAN};
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_carried, item, &sc_trace_step(trace, rank, 1)->carried) {
            bool master = sc_equal(item->what, "master");
            state.has_master |= master;
            if (master && !item->rounded && !state.exact_master) state.exact_master = item;
            if (sc_equal(item->what, "moment") && item->square > 0 && !state.moment) state.moment = item;
            if (!sc_equal(item->what, "count")) continue;
            state.fewest = fmin(state.fewest, item->value);
            state.most = fmax(state.most, item->value);
        }
    return state;
}

static bool check_optimizer(const seam *s) {
    optimizer_state theirs = optimizer_state_of(s->facts->ref), ours = optimizer_state_of(s->facts->test);
    sc_arena *arena = s->facts->arena;
    size_t found = s->out->count;
    if (theirs.moment && !ours.moment)
        report(s, SC_KIND_RESUME_OPTIMIZER_STATE, theirs.moment->name, 1, SC_PHASE_UPDATE,
               sc_format(arena, "the optimizer's moments were lost: `%s` starts again from nothing",
                         theirs.moment->key));
    else if (ours.most < theirs.most || ours.most > theirs.most ||
             (s->as_reference && ours.fewest < theirs.fewest))
        report(s, SC_KIND_RESUME_OPTIMIZER_STATE, theirs.moment ? theirs.moment->name : NULL, 1,
               SC_PHASE_UPDATE,
               sc_format(arena, "the optimizer's step count is %.0f, and %.0f in the reference",
                         ours.most != theirs.most ? ours.most : ours.fewest,
                         ours.most != theirs.most ? theirs.most : theirs.fewest));
    if (theirs.exact_master && ours.has_master && !ours.exact_master)
        report(s, SC_KIND_RESUME_MASTER_WEIGHTS, theirs.exact_master->name, 1, SC_PHASE_UPDATE,
               "the master weights were lost: they were made again from the rounded weights");
    return s->out->count == found;
}

static bool hold_the_same_weights(const sc_record *a, const sc_record *b) {
    if (a->parameters.count != b->parameters.count) return false;
    uint64_t sum = 0;
    for (size_t id = 0; id < a->parameters.count; id++)
        sum += a->parameters.items[id].start.hash - b->parameters.items[id].start.hash;
    return !sum;
}

/* About the relative difference of the two tensors. */
static double gap_between(const sc_carried *a, const sc_carried *b) {
    double size = sqrt(fmax(a->square, b->square));
    return size > 0 ? fmax(fabs(a->pattern - b->pattern), fabs(sqrt(a->square) - sqrt(b->square))) / size : 0;
}

static bool compare_tensor(const seam *s, int rank, int ref_rank, const sc_carried *ours) {
    const sc_facts *facts = s->facts;
    const sc_carried *theirs = like(facts->ref, ref_rank, 1, ours),
                     *twin = facts->twins.count ? like(facts->twins.items[0].trace, ref_rank, 1, ours) : NULL;
    if (!theirs || theirs->count != ours->count) return true;
    bool buffer = sc_equal(ours->what, "buffer"), master = sc_equal(ours->what, "master");
    double gap = gap_between(theirs, ours),
           limit = ROUNDOFFS * s->after * fmax(theirs->roundoff, ours->roundoff) +
                   (twin ? TWIN_GAPS * gap_between(theirs, twin) : 0);
    if (gap <= limit) return true;
    const char *what =
        buffer ? "it has other values than it had when the run stopped"
        : master
            ? "its master copy has other values than it had when the run stopped"
            : sc_format(facts->arena, "the optimizer's `%s` %s", ours->key,
                        ours->square > 0 ? "has other values than it had when the run stopped" : "was lost");
    sc_finding *finding = report(s,
                                 buffer   ? SC_KIND_RESUME_BUFFERS
                                 : master ? SC_KIND_RESUME_MASTER_WEIGHTS
                                          : SC_KIND_RESUME_OPTIMIZER_STATE,
                                 ours->name, 1, buffer ? SC_PHASE_INIT : SC_PHASE_UPDATE, what);
    finding->error = gap;
    finding->limit = limit;
    sc_add_rank(s->out, finding, rank);
    return false;
}

/* Sums can be compared where a rank holds just what one of the reference's does. In any other layout the next
 * update tests the optimizer's state, and the ledger the buffers. */
static void check_tensors(const seam *s, const char *what, int ranks) {
    const sc_trace *ref = s->facts->ref, *test = s->facts->test;
    for (int rank = 0; rank < ranks; rank++) {
        int ref_rank = rank % ref->world;
        if (!hold_the_same_weights(&test->ranks[rank], &ref->ranks[ref_rank])) continue;
        SC_EACH (const sc_carried, item, &sc_trace_step(test, rank, 1)->carried)
            if (sc_equal(item->what, what) && !compare_tensor(s, rank, ref_rank, item)) return;
    }
}

static double rate_of(const sc_optimizer_group *group) {
    return group ? sc_json_number(sc_json_get(group->settings, "lr"), NAN) : NAN;
}

/* The reference's first step before `end` with this learning rate, or 0. */
static int step_with_rate(const seam *s, double rate, int end) {
    for (int step = 1; step < end; step++)
        SC_EACH (const sc_optimizer_group, group, &sc_trace_step(s->whole, 0, step)->groups)
            if (rate_of(group) == rate) return step;
    return 0;
}

static bool check_rates(const seam *s, int step) {
    const sc_facts *facts = s->facts;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        const sc_optimizer_group *theirs = sc_group_of_whole(&facts->reference->layout, whole->index, step),
                                 *ours = sc_group_of_whole(&facts->layout, whole->index, step);
        if (isnan(rate_of(theirs) + rate_of(ours)) ||
            sc_settings_equal(sc_json_get(theirs->settings, "lr"), sc_json_get(ours->settings, "lr")))
            continue;
        int earlier = step_with_rate(s, rate_of(ours), s->after + step);
        if (!earlier && !s->same_layout) return false; /* it may be meant to follow the ranks */
        sc_text what = {.arena = facts->arena};
        sc_text_printf(&what, "the learning rate is %g, and %g in the reference", rate_of(ours),
                       rate_of(theirs));
        if (earlier)
            sc_text_printf(&what, ": the schedule has gone back to step %lld",
                           (long long)s->whole->lead_in + earlier);
        report(s, SC_KIND_RESUME_SCHEDULE, whole->name, step, SC_PHASE_UPDATE, what.data);
        return false;
    }
    return true;
}

/* The first number of this kind that differs from the reference's. */
static const sc_carried *other_value(const seam *s, const char *what, double *theirs) {
    SC_EACH (const sc_carried, item, &sc_trace_step(s->facts->test, 0, 1)->carried) {
        const sc_carried *other = sc_equal(item->what, what) ? like(s->facts->ref, 0, 1, item) : NULL;
        if (other) *theirs = other->value;
        if (other && other->value != item->value) return item;
    }
    return NULL;
}

static void check_schedule(const seam *s) {
    for (int step = 1; step <= s->facts->steps; step++)
        if (!check_rates(s, step)) return;
    double theirs = 0;
    const sc_carried *ours = s->as_reference ? other_value(s, "schedule", &theirs) : NULL;
    if (ours) /* a program may build its schedule anew, with an offset */
        sc_find(s->out, SC_NOT_COMPARED, SC_KIND_RESUME_SCHEDULE, NULL, 1, SC_PHASE_UPDATE,
                "the %s has counted %.0f steps, and %.0f in the reference; the learning rates agree so far",
                ours->name, ours->value, theirs);
}

static void check_loss_scale(const seam *s) {
    double theirs = 0;
    const sc_carried *ours = s->before->world == s->whole->world ? other_value(s, "scale", &theirs) : NULL;
    if (ours)
        report(s, SC_KIND_RESUME_LOSS_SCALE, "loss", 1, SC_PHASE_LOSS,
               sc_format(s->facts->arena, "the %s is %g, and %g in the reference", ours->name, ours->value,
                         theirs));
}

static int first_other_batch(const sc_facts *facts) {
    for (int step = 1; step <= facts->same_batch_steps; step++)
        if (facts->at[step].batch.test_input && !facts->at[step].batch.same) return step;
    return 0;
}

/* Only a generator that was the reference's before the seam, and that the steps draw from, can be at fault.
 */
static bool check_random_state(const seam *s, bool other_data) {
    const sc_facts *facts = s->facts;
    bool draws = sc_first_random_pass(facts->ref, NULL);
    SC_EACH (const sc_pass, pass, &facts->ref->ranks[0].passes) draws |= pass->host_state != 0;
    bool acts = other_data || (draws && facts->parted);
    const sc_carried *idle = NULL;
    for (int rank = 0; s->as_reference && rank < facts->test->world; rank++)
        SC_EACH (const sc_carried, ours, &sc_trace_step(facts->test, rank, 1)->carried) {
            if (!sc_equal(ours->what, "random")) continue;
            const sc_carried *theirs = like(facts->ref, rank, 1, ours),
                             *their_last = like(s->whole, rank, s->after, ours),
                             *their_next = like(facts->ref, rank, facts->steps, ours),
                             *our_last = like(s->before, rank, s->after - s->before->seam.after, ours);
            if (!theirs || !their_last || !our_last || their_last->value != our_last->value ||
                theirs->value == ours->value)
                continue;
            idle = idle ? idle : ours;
            if (!acts || !their_next || their_last->value == their_next->value) continue;
            sc_add_rank(
                s->out,
                report(s, SC_KIND_RESUME_RANDOM_STATE, NULL, 1, SC_PHASE_INPUT,
                       sc_format(facts->arena, "%s random state is not the reference's, so the steps %s",
                                 ours->name, other_data ? "read other data" : "draw other numbers")),
                rank);
            return false;
        }
    if (idle)
        SC_NOTE_THAT(
            s->out,
            "%s random state is not the reference's after the seam; these steps do not depend on it, "
            "but a later shuffle would",
            idle->name);
    return true;
}

static int64_t rows_of(const sc_slot *slot) {
    int64_t rows = 0;
    SC_EACH (const sc_entry *const, entry, &slot->entries)
        rows += (*entry)->tensor->shape.axes ? (*entry)->tensor->shape.size[0] : 1;
    return rows;
}

/* The reference's step that read what the test does here, or 0. */
static int step_with_batch(const seam *s, const sc_step_batch *batch) {
    for (int step = 1; step <= s->whole->steps; step++) {
        sc_batch theirs = sc_batch_of(s->facts->arena, s->whole, step, false);
        const sc_slot *input = sc_batch_slot(&theirs, batch->input);
        if (input && sc_same_data(&batch->test, input)) return step;
    }
    return 0;
}

/* Whether the test reads the batch of another step. */
static bool reads_out_of_turn(const seam *s) {
    int step = first_other_batch(s->facts), other = step ? step_with_batch(s, &s->facts->at[step].batch) : 0;
    if (other)
        report(s, SC_KIND_RESUME_BATCH, "input", step, SC_PHASE_INPUT,
               sc_format(s->facts->arena,
                         other < s->after + step ? "the batch of step %lld is repeated"
                                                 : "it skips to the batch of step %lld",
                         (long long)s->whole->lead_in + other));
    return other;
}

static void check_batch(const seam *s) {
    int step = first_other_batch(s->facts);
    const sc_step_batch *batch = &s->facts->at[step].batch;
    if (step && s->same_layout && rows_of(batch->input) == rows_of(batch->test_input))
        report(s, SC_KIND_RESUME_BATCH, "input", step, SC_PHASE_INPUT,
               "the batch is not the one that comes next in the reference");
}

static bool laid_out_alike(const sc_trace *a, const sc_trace *b) {
    return a->world == b->world && sc_micro_batches(a, 1) == sc_micro_batches(b, 1) &&
           a->ranks[0].parameters.count == b->ranks[0].parameters.count;
}

static void check_state(const seam *s) {
    const sc_facts *facts = s->facts;
    if (!find(facts->ref, 0, 1, "all", NULL, NULL)) {
        sc_find(s->out, SC_NOT_COMPARED, SC_KIND_SEAM_NOT_COMPARED, NULL, 1, SC_PHASE_INIT,
                "the test resumes here, and the reference's state was not recorded")
            ->next = "check, or record the reference, with `--seams 1`";
        return;
    }
    if (check_optimizer(s)) {
        check_tensors(s, "moment", facts->test->world);
        check_tensors(s, "master", facts->test->world);
    }
    check_loss_scale(s);
    if (laid_out_alike(s->before, s->whole)) check_tensors(s, "buffer", 1); /* checkpoints hold rank 0's */
}

sc_outcome sc_check_seam(const sc_facts *facts, sc_findings *out) {
    const sc_trace *test = facts->test;
    if (test->seam.awaited && !test->seam.next)
        sc_find(out, SC_NOT_COMPARED, SC_KIND_SEAM_NOT_COMPARED, NULL, facts->steps, SC_PHASE_UPDATE,
                "the test is meant to stop and resume, and did not within the compared steps");
    if (!test->seam.after || !facts->steps) return out->count ? SC_FAILED : SC_NOT_TESTED;
    seam s = {facts, out, test->seam.before, facts->ref->seam.before, test->seam.after};
    s.same_layout = laid_out_alike(s.before, test);
    s.as_reference = s.same_layout && laid_out_alike(test, facts->ref);
    check_weights(&s);
    check_state(&s);
    if (!s.before->pinned) { /* pins do not reach past a seam */
        check_schedule(&s);
        bool other_data = !reads_out_of_turn(&s) && first_other_batch(facts);
        if (check_random_state(&s, other_data) && other_data) check_batch(&s);
    }
    if (facts->at[1].update.wrong && facts->same_start && !s.same_layout)
        sc_find(out, SC_LIKELY_CAUSE, SC_KIND_RESUME_OPTIMIZER_STATE,
                sc_whole_at(facts, facts->at[1].update.first_wrong)->name, 1, SC_PHASE_UPDATE,
                "the same weights and gradient give another update, as when moments are resharded wrongly");
    return sc_outcome_of(out);
}
