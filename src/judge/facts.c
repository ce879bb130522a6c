#include <inttypes.h>

#include "align/weights/align.h"
#include "align/weights/sketch.h"
#include "judge/gather.h"
#include "judge/outputs.h"
#include "judge/tokens.h"

static sc_status refuse(sc_error *err, const sc_trace *trace, const char *why, const char *hint) {
    return sc_fail(err, SC_ERR_USAGE, (&(sc_diag){.file = trace->folder, .hint = hint}), "%s", why);
}

static sc_status refuse_misuse(sc_arena *arena, const sc_runs *runs, sc_error *err) {
    if (runs->ref->steer != runs->test->steer)
        return refuse(err, runs->ref->steer ? runs->test : runs->ref,
                      "this run was only watched, and the other was steered",
                      "record both runs with `--steer`, or neither");
    for (size_t i = 0; i <= runs->twin_count; i++) {
        const sc_trace *other = i ? runs->twins[i - 1] : runs->test;
        if (i && (!other->twin || other->of_test))
            return refuse(err, other, "this trace is not a twin of the reference",
                          "record the reference's command with `--steer --twin 1`");
        if (other->lead_in != runs->ref->lead_in)
            return refuse(
                err, other,
                sc_format(arena, "this trace begins at step %" PRId64 ", and the reference at step %" PRId64,
                          other->lead_in + 1, runs->ref->lead_in + 1),
                "record all runs with the same `--from-step`");
    }
    return SC_OK;
}

static sc_status align_runs(sc_facts *facts, const sc_runs *runs, sc_error *err) {
    const sc_trace *test = runs->test;
    const sc_reference *reference = facts->reference = sc_reference_build(facts->arena, runs->ref);
    facts->wholes = (int)reference->wholes.count;
    if (test->sketched && (test->against ? test->against != sc_reference_key(reference) : test->twin != 0))
        return refuse(err, test, "this trace holds sketches that were not made for this reference",
                      "record the test with `--steer --ref` and this reference");
    facts->layout = sc_align(facts->arena, reference, test, 0);
    for (size_t i = 0; i < runs->twin_count; i++) {
        sc_layout twin;
        if (!sc_layout_copy(facts->arena, reference, &reference->layout, runs->twins[i], &twin))
            return refuse(err, runs->twins[i], "this twin has other parameters than the reference",
                          "record the twin with the reference's own command");
        SC_PUSH(facts->arena, &facts->twins, twin);
    }
    sc_layout *test_twin = SC_NEW(facts->arena, sc_layout, 1);
    if (runs->test_twin &&
        sc_layout_copy(facts->arena, reference, &facts->layout, runs->test_twin, test_twin))
        facts->test_twin = test_twin;
    return SC_OK;
}

static void gather_precision(sc_facts *facts, bool across) {
    sc_arithmetic theirs = sc_trace_arithmetic(facts->ref), ours = sc_trace_arithmetic(facts->test);
    facts->coarsest = sc_arithmetic_join(theirs, ours);
    facts->arithmetic = sc_arithmetic_precision(facts->coarsest);
    facts->twin_scale = sc_least_noise(facts->arithmetic) / sc_least_noise(sc_arithmetic_precision(theirs));
    facts->across_precisions = across && sc_arithmetic_differs(theirs, ours) && facts->twins.count &&
                               (facts->twin_scale == 1 || facts->test_twin);
    if (!facts->across_precisions) return;
    sc_precision *widened = SC_NEW(facts->arena, sc_precision, 1);
    *widened = sc_across_precisions(facts->arithmetic);
    facts->arithmetic = widened;
}

static void gather_optimizer(sc_facts *facts, const sc_trace *trace) {
    for (int rank = 0; trace->steps && rank < trace->world; rank++) {
        const sc_step *step = sc_trace_step(trace, rank, 1);
        bool late = false;
        SC_EACH (const sc_optimizer_group, group, &step->groups)
            late |= group->reduces && sc_rule_of(group) == SC_RULE_ELEMENT_WISE;
        SC_EACH (const sc_entry, entry, &step->entries) late |= entry->early;
        facts->steered &= step->groups.count > 0 || !trace->ranks[rank].parameters.count || rank > 0;
        facts->reduces_late |= late && trace->world > 1;
    }
}

static bool updates_by_hand(sc_facts *facts, const sc_trace *trace) {
    bool has_gradients = false;
    for (int rank = 0; rank < trace->world; rank++) {
        const sc_step *step = sc_trace_step(trace, rank, 1);
        if (step->groups.count) return false;
        SC_EACH (const sc_entry, entry, &step->entries) has_gradients |= entry->moment == SC_AT_GRAD;
    }
    facts->no_gradients |= !has_gradients;
    return true;
}

/* Stirring waits for a pass with gradients. */
static bool is_stirred(const sc_trace *trace) {
    SC_EACH (const sc_parameter, parameter, &trace->ranks[0].parameters)
        if (parameter->stirred) return true;
    return false;
}

static void gather_inference(sc_facts *facts) {
    SC_EACH (const sc_layout, twin, &facts->twins)
        if (!facts->at[1].twin && sc_twin_holds(facts, twin, 1)) facts->at[1].twin = twin;
    facts->has_twin = facts->at[1].twin;
    facts->stirred_apart = is_stirred(facts->ref) != is_stirred(facts->test);
    const sc_token_facts *tokens = facts->tokens = sc_compare_tokens(facts);
    bool of_layout = tokens && tokens->proof && facts->test->world > 1;
    if (facts->opaque || (sc_judged_by_tokens(facts) && !tokens->other_outputs && !of_layout)) return;
    facts->inference = sc_compare_activations(facts, 1);
    facts->outputs = sc_compare_outputs(facts, facts->inference);
}

sc_status sc_facts_gather(sc_arena *arena, const sc_runs *runs, sc_facts *facts, sc_error *err) {
    const sc_trace *ref = runs->ref, *test = runs->test;
    SC_TRY(refuse_misuse(arena, runs, err));
    *facts = (sc_facts){.arena = arena,
                        .ref = ref,
                        .test = test,
                        .unpinned = runs->unpinned,
                        .seam_drift = runs->seam_drift,
                        .wanted_resolution = runs->wanted_resolution,
                        .sketched = ref->sketched || test->sketched,
                        .opaque = ref->opaque || test->opaque,
                        .steered = ref->steer,
                        .steps = SC_MIN(ref->steps, test->steps)};
    facts->at = SC_NEW(arena, sc_step_facts, facts->steps + 3);
    SC_TRY(align_runs(facts, runs, err));
    gather_precision(facts, runs->across_precisions);
    facts->module_differences = sc_differing_modules(arena, facts->reference, &facts->layout);
    gather_optimizer(facts, ref);
    gather_optimizer(facts, test);
    sc_gather_start(facts);
    if (facts->opaque) facts->coverage = NAN;
    sc_gather_batches(facts);
    facts->draws = sc_compare_draws(ref, test, SC_MIN(facts->steps, facts->same_batch_steps));
    if (!ref->steps && !test->steps) gather_inference(facts);
    if (!facts->steps) return SC_OK;
    int by_hand = updates_by_hand(facts, ref) + updates_by_hand(facts, test);
    facts->by_hand = by_hand;
    facts->steered_alone = by_hand == 1 && ref->steer;
    SC_TRY(sc_gather_gradients(facts, err));
    SC_TRY(sc_gather_steps(facts, err));
    SC_TRY(sc_gather_changes(facts, err));
    return sc_gather_blocks(facts, err);
}

bool sc_layout_explains(const sc_facts *facts, double factor, double tolerance) {
    int64_t product = (int64_t)facts->test->world * sc_micro_batches(facts->test, 1) * facts->ref->world *
                      sc_micro_batches(facts->ref, 1);
    double large = factor < 1 ? 1 / factor : factor, whole = round(large);
    return factor > 0 && whole >= 2 && whole <= (double)product && product % (int64_t)whole == 0 &&
           fabs(large / whole - 1) <= tolerance;
}

bool sc_is_tied_across_stages(const sc_facts *facts, int whole) {
    const sc_pieces *pieces = &facts->layout.by_whole[whole];
    SC_EACH (sc_piece *const, piece, pieces)
        if (!(*piece)->constant &&
            (!sc_equal((*piece)->parameter->name, pieces->items[0]->parameter->name) ||
             (*piece)->record->parameters.count != pieces->items[0]->record->parameters.count))
            return true;
    return false;
}

const sc_pass *sc_first_random_pass(const sc_trace *trace, const sc_record **record) {
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_pass, pass, &trace->ranks[rank].passes) {
            if (record) *record = &trace->ranks[rank];
            if (pass->random_modules.count && (pass->training || !trace->steps)) return pass;
        }
    return NULL;
}

const sc_entry *sc_module_tensor(const sc_record *record, sc_moment moment, const char *name, bool output) {
    SC_EACH (const sc_entry, entry, &record->steps.items[0].entries)
        if (entry->moment == moment && entry->output == output &&
            (moment == SC_AT_HEAD || record->passes.items[entry->pass].has_gradient) &&
            sc_equal(record->modules.items[entry->module].name, name))
            return entry;
    return NULL;
}

double sc_round_near(double value, double tolerance) {
    static const double digits[] = {1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9, 10};
    double power = pow(10, floor(log10(value))), nearest = 1;
    for (size_t i = 0; i < SC_COUNT(digits); i++)
        if (fabs(value / power / digits[i] - 1) < fabs(value / power / nearest - 1)) nearest = digits[i];
    return fabs(value / power / nearest - 1) <= tolerance ? nearest * power : 0;
}

void sc_add_holders(const sc_facts *facts, const sc_findings *list, sc_finding *finding, int whole) {
    SC_EACH (sc_piece *const, piece, &facts->layout.by_whole[whole])
        sc_add_rank(list, finding, (*piece)->record->rank);
}

void sc_add_factor(const sc_facts *facts, const sc_findings *list, sc_finding *finding) {
    const sc_step_facts *at = &facts->at[finding->step];
    finding->factor = at->factor;
    finding->error = fmax(fabs(at->factor - 1), at->factor_limit);
    finding->limit = at->factor_limit;
    for (int rank = 0; rank < facts->test->world; rank++) sc_add_rank(list, finding, rank);
}
