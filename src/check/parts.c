/* A module or a loss may read all rows of its batch together, as a Dice loss or in-batch negatives do. A test
 * that cuts the batch another way is then another job, and can only be held against the reference on one
 * part. */
#include "align/activations/relate.h"
#include "check/rounds.h"
#include "judge/origin.h"

/* A twin runs compiled code eagerly, so its graph may show more than the reference's. */
static const sc_trace *twin_of(const sc_facts *facts) {
    return facts->at[1].twin ? facts->at[1].twin->trace : NULL;
}

static bool loss_pools(const sc_facts *facts) {
    return facts->ref->pools_rows || (twin_of(facts) && twin_of(facts)->pools_rows);
}

/* The first axis need not be the batch's. It is if the test takes a statistic of so many times fewer rows. */
static bool is_cut(const sc_trace *test, const sc_statistic *statistic, int64_t parts) {
    for (const sc_record *record = test->ranks; record < test->ranks + test->world; record++) {
        SC_EACH (const sc_statistic, own, &record->statistics)
            if (own->rows * parts == statistic->rows) return true;
        SC_EACH (const sc_pass, pass, &record->passes)
            if (pass->compiled) return true;
    }
    return statistic->rows == parts; /* one row has no statistic */
}

static bool comes_after(const sc_record *record, const sc_entry *entry, const sc_statistic *statistic) {
    int up = entry->output ? statistic->module : -1;
    while (up >= 0 && up != entry->module) up = record->modules.items[up].parent;
    return up >= 0 || entry->call > statistic->call;
}

/* `first_wrong` is NULL if all of the forward comes before the origin. */
static bool model_pools(const sc_facts *facts, const sc_trace *trace, const sc_entries *first_wrong,
                        int64_t parts) {
    if (!trace || (first_wrong && !first_wrong->count)) return false;
    const sc_entry *entry = first_wrong ? first_wrong->items[0] : NULL;
    const sc_record *record = &trace->ranks[entry ? entry->rank : 0];
    SC_EACH (const sc_statistic, statistic, &record->statistics)
        if (is_cut(facts->test, statistic, parts) && (!entry || comes_after(record, entry, statistic)))
            return true;
    return false;
}

bool sc_graph_pools(const sc_facts *facts, int64_t parts) {
    const sc_origin *origin = facts->origin;
    const sc_site *site = origin->source == SC_FROM_FORWARD ? &origin->sites.items[origin->site] : NULL;
    return (!site && loss_pools(facts)) || model_pools(facts, facts->ref, site ? &site->ref : NULL, parts) ||
           model_pools(facts, twin_of(facts), site ? &site->twin : NULL, parts);
}

int64_t sc_parts_to_try(const sc_facts *facts, const sc_verdict *verdict) {
    const sc_origin *origin = facts->origin;
    const sc_step_batch *batch = &facts->at[1].batch;
    if (verdict->answer != SC_BUG || !origin || !facts->steps || origin->step > 1 ||
        verdict->findings.items[0].kind != SC_KIND_UNEXPLAINED || !batch->same || batch->sequence_split)
        return 0;
    /* Equal parts would hide a sum that is missing. */
    for (const sc_gradient *g = origin->at->gradients; g < origin->at->gradients + facts->wholes; g++)
        if (g->copies_gap > g->copies_limit) return 0;
    int64_t theirs = sc_entry_rows(batch->input->entries.items[0]),
            ours = sc_entry_rows(batch->test_input->entries.items[0]);
    if (!sc_batch_is_recut(facts, 1) || !ours || theirs <= ours || theirs % ours) return 0;
    /* Sketches and compiled code may show it only in the weights' gradients. */
    bool shows =
        origin->phase <= SC_PHASE_LOSS || (!origin->at->loss.equal && sc_graph_pools(facts, theirs / ours));
    return shows ? theirs / ours : 0;
}

/* These values are the first sample's, whatever the order of the other axes. */
static sc_values first_vector(const sc_trace *trace, const sc_entry *entry) {
    sc_values values = {*entry->tensor, sc_activation_scale(trace, entry), true};
    sc_shape *shape = &values.tensor.shape;
    for (int axis = 0; axis < SC_MAX(shape->axes - 1, 1); axis++) shape->size[axis] = 1;
    return values;
}

static bool is_gradient(const sc_trace *trace, const sc_entry *entry) {
    return entry->moment == SC_AT_BACKWARD && entry->output && !entry->absent && sc_entry_rows(entry) > 1 &&
           sc_tensor_count(entry->tensor) && sc_entry_counts(trace, entry, false);
}

/* In the median over the modules, since an expert's first row may rightly be another token. But a loss that
 * pools rows may pass the change to only one of two towers. */
static double first_samples_error(const sc_trace *ref, const sc_trace *other) {
    SC_SCRATCH(scratch);
    sc_table by_call = {0};
    SC_VEC(double) errors = {0};
    SC_EACH (const sc_entry, entry, &sc_trace_step(ref, 0, 1)->entries)
        if (is_gradient(ref, entry))
            sc_table_put(scratch, &by_call, sc_mix((uint64_t)entry->call), (void *)entry);
    SC_EACH (const sc_entry, entry, &sc_trace_step(other, 0, 1)->entries) {
        const sc_entry *own =
            is_gradient(other, entry) ? sc_table_get(&by_call, sc_mix((uint64_t)entry->call)) : NULL;
        if (!own || !sc_shape_equal(&own->tensor->shape, &entry->tensor->shape)) continue;
        sc_values theirs = first_vector(ref, own), ours = first_vector(other, entry);
        sc_diff diff = sc_values_measure(&theirs, &ours);
        if (diff.ref2 > 0) SC_PUSH(scratch, &errors, sc_diff_error(&diff));
    }
    double median = sc_median(errors.items, errors.count);
    return ref->pools_rows && errors.count ? errors.items[errors.count - 1] : median;
}

bool sc_mixes_rows(const sc_baseline *baseline, const sc_trace *shaken) {
    const sc_trace *ref = baseline->trace;
    double noise = baseline->twins.count ? first_samples_error(ref, baseline->twins.items[0]) : NAN;
    return shaken->steps && first_samples_error(ref, shaken) >
                                sc_activation_limit(sc_arithmetic_precision(sc_trace_arithmetic(ref)), noise);
}

bool sc_parts_stay_apart(const sc_trace *test) {
    SC_EACH (const sc_call_site, call, &test->ranks[0].code.calls) {
        if (sc_equal(call->what, "backward")) break;
        if (call->collective) return false;
    }
    return true;
}
