/* A module or a loss may read all rows of its batch together, as a Dice loss or in-batch negatives do. A test
 * that cuts the batch another way is then another job, and can only be held against the reference on one
 * part. */
#include "align/activations/relate.h"
#include "check/rounds.h"
#include "judge/origin.h"

int64_t sc_parts_to_try(const sc_facts *facts, const sc_verdict *verdict) {
    const sc_origin *origin = facts->origin;
    const sc_step_batch *batch = &facts->at[1].batch;
    if (verdict->answer != SC_BUG || !origin || !facts->steps || origin->step > 1 ||
        verdict->findings.items[0].kind != SC_KIND_UNEXPLAINED || !batch->same || batch->sequence_split)
        return 0;
    /* Sketches and compiled code may show it only in the weights' gradients. */
    if (origin->phase > SC_PHASE_LOSS && (!facts->ref->pools_rows || origin->at->loss.equal)) return 0;
    /* Equal parts would hide a sum that is missing. */
    for (const sc_gradient *g = origin->at->gradients; g < origin->at->gradients + facts->wholes; g++)
        if (g->copies_gap > g->copies_limit) return 0;
    int64_t theirs = sc_entry_rows(batch->input->entries.items[0]),
            ours = sc_entry_rows(batch->test_input->entries.items[0]);
    return sc_batch_is_recut(facts, 1) && ours && theirs > ours && theirs % ours == 0 ? theirs / ours : 0;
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
