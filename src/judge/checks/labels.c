/* Where the main input is the same, are the labels and masks the same too? */
#include "judge/checks/check.h"

enum { MOST_TARGETS = 64 }; /* wider floating labels are a teacher's output, which rounding moves */
enum { FURTHEST_AHEAD = 3, FEWEST_MATCHES = 8 }; /* fewer labels may be the tokens by chance */

/* Such as diffusion's time steps; a variable may still hold the last step's. Draws have their own check. */
static bool was_drawn(const sc_trace *trace, const sc_entry *given) {
    for (int step = SC_MAX(given->step - 1, 1); step <= given->step; step++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, given->rank, step)->entries)
            if (entry->moment == SC_AT_DRAW && entry->output && entry->hash == given->hash &&
                entry->pass >= 0 && sc_entry_counts(trace, entry, false))
                return true;
    return false;
}

static bool differs(const sc_facts *facts, int step, const sc_slot *ref) {
    const sc_step_batch *batch = &facts->at[step].batch;
    const sc_slot *test = sc_batch_slot(&batch->test, ref);
    if (ref == batch->input || !test || !sc_slot_varies(facts, step, ref) || sc_same_data(&batch->test, ref))
        return false;
    if (ref->local && !ref->integer) return false;
    const sc_entry *theirs = ref->entries.items[0];
    if (was_drawn(facts->ref, theirs) && was_drawn(facts->test, test->entries.items[0])) return false;
    if (test->entries.items[0]->classes < theirs->classes)
        return false; /* within one shard of the vocabulary */
    if (ref->moment != SC_AT_LABEL) return test->items.count == ref->items.count;
    return ref->integer ||
           (sc_shape_last(&theirs->tensor->shape) <= MOST_TARGETS && !sc_slot_is_computed(facts, step, ref));
}

static bool lie_ahead_by(const sc_tensor *labels, const sc_tensor *tokens, int ahead) {
    int64_t rows = tokens->shape.size[0], length = tokens->shape.size[1],
            width = sc_tensor_count(labels) / rows, same = 0;
    for (int64_t i = 0; i < rows * width; i++) {
        double label = sc_tensor_at(labels, i);
        if (label < 0 || i % width + ahead >= length) continue;
        if (label != sc_tensor_at(tokens, i / width * length + i % width + ahead)) return false;
        same++;
    }
    return same >= FEWEST_MATCHES;
}

/* How far each label of the first pass lies ahead of its place in the tokens; -1 unless one distance fits. */
static int distance_ahead(const sc_slot *labels, const sc_slot *input) {
    const sc_tensor *own = labels->entries.items[0]->tensor, *tokens = input->entries.items[0]->tensor;
    if (!labels->integer || !input->integer || !own->data || !tokens->data || tokens->shape.axes != 2 ||
        !sc_tensor_count(tokens) || sc_tensor_count(own) % tokens->shape.size[0] ||
        sc_tensor_count(own) > sc_tensor_count(tokens))
        return -1;
    int found = -1, fitting = 0;
    for (int ahead = 0; ahead <= FURTHEST_AHEAD; ahead++)
        if (lie_ahead_by(own, tokens, ahead)) {
            found = ahead;
            fitting++;
        }
    return fitting == 1 ? found : -1;
}

/* Only a loss function's own targets tell: an argument may rightly be shifted later. */
static bool are_shifted(const sc_facts *facts, int step, sc_findings *out) {
    const sc_step_batch *batch = &facts->at[step].batch;
    SC_EACH (const sc_slot, ref, &batch->ref) {
        if (ref->moment != SC_AT_LABEL || batch->sequence_split || !differs(facts, step, ref)) continue;
        int theirs = distance_ahead(ref, batch->input),
            ours = distance_ahead(sc_batch_slot(&batch->test, ref), batch->test_input);
        if (theirs < 0 || ours < 0 || theirs == ours) continue;
        sc_find(out, SC_LIKELY_CAUSE, SC_KIND_LABELS_SHIFTED, "loss", step, SC_PHASE_LOSS,
                "the tokens are the same, but the loss's targets lie %d token%s ahead in the test, and %d in "
                "the reference",
                ours, ours == 1 ? "" : "s", theirs);
        return true;
    }
    return false;
}

sc_outcome sc_check_labels(const sc_facts *facts, sc_findings *out) {
    for (int step = 1; step <= facts->same_batch_steps && facts->at[step].batch.same; step++)
        SC_EACH (const sc_slot, ref, &facts->at[step].batch.ref) {
            if (!differs(facts, step, ref)) continue;
            if (are_shifted(facts, step, out)) return SC_FAILED;
            if (facts->at[step].batch.sequence_split && ref->integer)
                sc_find(out, ref->local ? SC_LIKELY_CAUSE : SC_PROVES_BUG, SC_KIND_LABEL_SHIFT_AFTER_SPLIT,
                        "loss", step, SC_PHASE_LOSS,
                        "the tokens are the same, but the sequence shards' labels are not the reference's");
            else
                sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_DATA_ORDER,
                        ref->moment == SC_AT_LABEL ? "labels" : "input", step, SC_PHASE_INPUT,
                        "the inputs are the same, but %s`%s` differs",
                        ref->moment == SC_AT_INPUT && !ref->local ? "the argument " : "",
                        ref->moment == SC_AT_LABEL ? "labels"
                                                   : ref->name + (ref->local ? strlen("local:") : 0))
                    ->next = "give both runs the same labels and masks";
            return SC_FAILED;
        }
    return facts->at[1].batch.same ? SC_PASSED : SC_NOT_TESTED;
}
