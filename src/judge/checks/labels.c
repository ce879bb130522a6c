/* Where the main input is the same, are the labels and masks the same too? */
#include "judge/checks/check.h"

enum { MOST_TARGETS = 64 }; /* wider floating labels are a teacher's output, which rounding moves */

static bool differs(const sc_facts *facts, int step, const sc_slot *ref) {
    const sc_step_batch *batch = &facts->at[step].batch;
    const sc_slot *test = sc_batch_slot(&batch->test, ref);
    if (ref == batch->input || !test || !sc_slot_varies(facts, step, ref) || sc_same_data(&batch->test, ref))
        return false;
    if (ref->local && !ref->integer) return false;
    const sc_entry *theirs = ref->entries.items[0];
    if (test->entries.items[0]->classes < theirs->classes)
        return false; /* within one shard of the vocabulary */
    if (ref->moment != SC_AT_LABEL) return test->items.count == ref->items.count;
    return ref->integer || sc_shape_last(&theirs->tensor.shape) <= MOST_TARGETS;
}

sc_outcome sc_check_labels(const sc_facts *facts, sc_findings *out) {
    for (int step = 1; step <= facts->same_batch_steps && facts->at[step].batch.same; step++)
        SC_EACH (const sc_slot, ref, &facts->at[step].batch.ref) {
            if (!differs(facts, step, ref)) continue;
            if (facts->at[step].batch.sequence_split && ref->integer)
                sc_find(out, ref->local ? SC_LIKELY_CAUSE : SC_PROVES_BUG, SC_KIND_LABEL_SHIFT_AFTER_SPLIT,
                        "loss", step, SC_PHASE_LOSS,
                        "the tokens are the same, but the sequence shards' labels are not the reference's");
            else
                sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_DATA_ORDER,
                        ref->moment == SC_AT_LABEL ? "labels" : "input", step, SC_PHASE_INPUT,
                        "the inputs are the same, but `%s` differs",
                        ref->moment == SC_AT_LABEL ? "labels"
                                                   : ref->name + (ref->local ? strlen("local:") : 0))
                    ->next = "give both runs the same labels and masks";
            return SC_FAILED;
        }
    return facts->at[1].batch.same ? SC_PASSED : SC_NOT_TESTED;
}
