/* Do the ranks that split a matrix between them get the same batch? */
#include "judge/checks/check.h"

/* A matrix that is split for computing, where the ranks with one batch hold only part of it. A rank that
 * is given no batch, as on a later stage of a pipeline, goes with any. */
static const sc_whole *split_over_batches(const sc_facts *facts, const uint64_t *keys) {
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        if (whole->constant || whole->start.tensor.shape.axes != 2 || !whole->used) continue;
        SC_SCRATCH(scratch);
        sc_parts all = sc_whole_parts(scratch, &facts->layout, whole->index, SC_AT_START, 0), group = {0};
        bool for_storage = false;
        uint64_t first = 0;
        SC_EACH (const sc_part, part, &all) {
            for_storage |= part->piece->parameter->gathered || part->values.tensor.shape.axes != 2;
            uint64_t key = keys[part->piece->record->rank];
            if (!first) first = key;
            if (!key || key == first) SC_PUSH(scratch, &group, *part);
        }
        if (for_storage || group.count == all.count || whole->index == 0)
            continue; /* big tables are split on purpose */
        int64_t held = sc_parts_cover(scratch, &group, whole, NULL);
        if (held < sc_whole_count(whole) && held < sc_parts_cover(scratch, &all, whole, NULL)) return whole;
    }
    return NULL;
}

sc_outcome sc_check_batch_groups(const sc_facts *facts, sc_findings *out) {
    for (int step = 1; step <= facts->same_batch_steps && facts->at[step].batch.test_input; step++) {
        const sc_step_batch *batch = &facts->at[step].batch;
        const sc_whole *torn = batch->sequence_split ? NULL : split_over_batches(facts, batch->keys);
        if (!torn) continue;
        bool sure = !batch->same && sc_slot_overlap(batch->input, batch->test_input) == SC_MORE_ITEMS;
        sc_finding *finding =
            sc_find(out, sure ? SC_PROVES_BUG : SC_LIKELY_CAUSE, SC_KIND_BATCH_WRONG_RANK, "input", step,
                    SC_PHASE_INPUT, "ranks that split `%s` between them got different batches", torn->name);
        sc_add_holders(facts, out, finding, torn->index);
        return SC_FAILED;
    }
    return facts->at[1].batch.test_input ? SC_PASSED : SC_NOT_TESTED;
}
