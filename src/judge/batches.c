/* What data each step saw, and how the test dealt it to its ranks. */
#include "judge/gather.h"
#include "judge/parts.h"

bool sc_slot_varies(const sc_facts *facts, int step, const sc_slot *slot) {
    const sc_slot *other =
        facts->steps > 1 ? sc_batch_slot(&facts->at[step > 1 ? step - 1 : 2].batch.ref, slot) : NULL;
    return !other || other->hash != slot->hash;
}

static const sc_slot *main_input(const sc_facts *facts, int step) {
    const sc_slot *first = NULL;
    SC_EACH (const sc_slot, slot, &facts->at[step].batch.ref) {
        if (slot->moment != SC_AT_INPUT || slot->local) continue;
        if (sc_slot_varies(facts, step, slot)) return slot;
        first = first ? first : slot;
    }
    return first;
}

bool sc_rounds_apart(const sc_facts *facts, const sc_entry *ref, const sc_entry *twin) {
    if (ref->hash == twin->hash || !sc_is_float(ref->tensor->dtype) || !ref->tensor->data ||
        !twin->tensor->data || !sc_shape_equal(&ref->tensor->shape, &twin->tensor->shape))
        return false;
    sc_values theirs = sc_entry_values(ref), ours = sc_entry_values(twin);
    sc_diff diff = sc_values_measure(&theirs, &ours);
    return sc_diff_error(&diff) <= sc_twin_limit(facts->arithmetic, sc_dtypes[ref->tensor->dtype].roundoff);
}

bool sc_slot_is_computed(const sc_facts *facts, int step, const sc_slot *slot) {
    if (slot->integer || !facts->at[step].twin) return false;
    SC_SCRATCH(scratch);
    sc_batch batch = sc_batch_of(scratch, facts->at[step].twin->trace, step, false);
    const sc_slot *twin = sc_batch_slot(&batch, slot);
    for (size_t i = 0; twin && i < SC_MIN(slot->entries.count, twin->entries.count); i++)
        if (sc_rounds_apart(facts, slot->entries.items[i], twin->entries.items[i])) return true;
    return false;
}

const sc_slot *sc_same_data(const sc_batch *batch, const sc_slot *wanted) {
    const sc_slot *namesake = sc_batch_slot(batch, wanted);
    if (namesake && sc_slot_overlap(wanted, namesake) == SC_SAME_ITEMS) return namesake;
    SC_EACH (const sc_slot, slot, batch)
        if (slot->integer == wanted->integer && sc_slot_overlap(wanted, slot) == SC_SAME_ITEMS) return slot;
    return NULL;
}

static const sc_slot *nearest_input(const sc_batch *batch, const sc_slot *like) {
    const sc_slot *found = sc_batch_slot(batch, like);
    SC_EACH (const sc_slot, slot, batch)
        if (!found && slot->moment == SC_AT_INPUT && !slot->local && slot->integer == like->integer)
            found = slot;
    return found;
}

static bool is_cut_along_rows(const sc_slot *ref, const sc_slot *test) {
    const sc_shape *theirs = &ref->entries.items[0]->tensor->shape,
                   *ours = &test->entries.items[0]->tensor->shape;
    return ours->axes > 1 && theirs->axes > 1 && ours->size[1] < theirs->size[1] &&
           test->items.count == ref->items.count;
}

static double unmasked_labels(const sc_batch *batch) {
    double count = 0;
    SC_EACH (const sc_slot, slot, batch) {
        double masked = 0;
        SC_EACH (const sc_entry *const, entry, &slot->entries)
            for (int64_t i = 0; slot->integer && i < sc_tensor_count((*entry)->tensor); i++)
                masked += sc_tensor_at((*entry)->tensor, i) < 0;
        if (masked > 0 && (count == 0 || slot->moment == SC_AT_LABEL))
            count = (double)slot->items.count - masked;
    }
    return count;
}

static double stale_count(const sc_facts *facts, int step) {
    if (!facts->unpinned) return 1;
    sc_batch unpinned = sc_batch_of(facts->arena, facts->unpinned, step, false);
    double before = unmasked_labels(&unpinned), after = unmasked_labels(&facts->at[step].batch.test);
    return before > 0 && after > 0 ? after / before : 1;
}

void sc_gather_batch(sc_facts *facts, int step) {
    sc_step_batch *batch = &facts->at[step].batch;
    batch->test = sc_batch_of(facts->arena, facts->test, step, false);
    batch->stale_count = stale_count(facts, step);
    batch->keys = SC_NEW(facts->arena, uint64_t, facts->test->world);
    batch->input = main_input(facts, step);
    if (!batch->input) return;
    const sc_slot *same = sc_same_data(&batch->test, batch->input);
    batch->same = same;
    batch->test_input = same ? same : nearest_input(&batch->test, batch->input);
    if (!batch->test_input) return;
    batch->sequence_split = is_cut_along_rows(batch->input, batch->test_input);
    batch->keys = batch->test_input->rank_hashes;
    sc_table seen = {0};
    for (int rank = 0; rank < facts->test->world; rank++)
        if (batch->keys[rank]) sc_table_put(facts->arena, &seen, batch->keys[rank], batch);
    batch->groups = (int)seen.count;
}

void sc_gather_batches(sc_facts *facts) {
    int steps = facts->same_batch_steps = SC_MAX(facts->steps, 1);
    for (int step = steps; step >= 1; step--) {
        facts->at[step].batch.ref = sc_batch_of(facts->arena, facts->ref, step, false);
        /* A step that is skipped for an overflow in fp16 uses up a batch. */
        for (int rank = 0; rank < facts->test->world; rank++)
            if (sc_trace_step(facts->test, rank, step)->overflows !=
                sc_trace_step(facts->ref, 0, step)->overflows)
                facts->same_batch_steps = step - 1;
    }
    for (int step = 1; step <= steps; step++) sc_gather_batch(facts, step);
}
