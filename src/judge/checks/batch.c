/* Did each step see the same data? */
#include "judge/checks/check.h"

/* Two ranks that hold the same weights and got the same batch; -1 if there are none. */
static int rank_repeating_another(const sc_facts *facts, const sc_step_batch *batch) {
    sc_table seen = {0};
    for (int rank = 0; rank < facts->test->world; rank++) {
        uint64_t key = batch->keys[rank];
        SC_EACH (sc_piece *const, piece, &facts->layout.ranks[rank]) {
            if (!(*piece)->map.count || !(*piece)->used) continue;
            int whole = (*piece)->map.items[0].whole;
            bool joined_before_use = (*piece)->parameter->gathered && batch->groups == 1;
            key +=
                sc_hash_pair((uint64_t)whole, joined_before_use ? 0 : sc_map_region(&(*piece)->map, whole));
        }
        if (!sc_table_add(facts->arena, &seen, key) && batch->keys[rank]) return rank;
    }
    return -1;
}

static int64_t rows_in(const sc_slot *slot) {
    int64_t rows = 0;
    SC_EACH (const sc_entry *const, entry, &slot->entries)
        rows += (*entry)->tensor->shape.axes == 2 ? (*entry)->tensor->shape.size[0] : 0;
    return rows;
}

/* Where each batch is padded to its longest row, the tokens' count says nothing of the batch's size. */
static bool only_padding_may_differ(const sc_facts *facts, const sc_slot *ref, const sc_slot *test) {
    bool varies = false;
    for (int step = 1; step <= facts->steps; step++) {
        const sc_slot *other = facts->at[step].batch.input;
        varies |= other && rows_in(other) == rows_in(ref) && other->items.count != ref->items.count;
    }
    return varies && ref->integer && rows_in(ref) && rows_in(ref) == rows_in(test);
}

static void report_other_data(const sc_facts *facts, sc_findings *out, int step) {
    const sc_step_batch *batch = &facts->at[step].batch;
    const sc_slot *ref = batch->input, *test = batch->test_input;
    size_t theirs = ref->items.count, ours = test->items.count;
    int repeating =
        ours < theirs && theirs % SC_MAX(ours, 1) == 0 ? rank_repeating_another(facts, batch) : -1;
    if (repeating >= 0) {
        sc_finding *finding =
            sc_find(out, SC_PROVES_BUG, SC_KIND_BATCH_WRONG_RANK, "input", step, SC_PHASE_INPUT,
                    "data-parallel ranks got the same batch, so the step saw 1/%zu of its data",
                    theirs / SC_MAX(ours, 1));
        sc_add_rank(out, finding, repeating);
        return;
    }
    /* Else the test may only pass its data in another form, or round differently. */
    bool plainly = test->key == ref->key && ours == theirs && !sc_slot_is_computed(facts, step, ref);
    sc_effect effect = plainly ? SC_JOBS_DIFFER : SC_JOBS_MAY_DIFFER;
    if (ours == theirs || only_padding_may_differ(facts, ref, test)) {
        sc_find(out, effect, SC_KIND_DATA_ORDER, "input", step, SC_PHASE_INPUT,
                "the runs read different samples");
        return;
    }
    sc_finding *finding = sc_find(out, effect, SC_KIND_GLOBAL_BATCH, "input", step, SC_PHASE_INPUT,
                                  "the step has %zu input %s in the test and %zu in the reference", ours,
                                  ref->integer ? "tokens" : "rows", theirs);
    finding->factor = (double)ours / (double)theirs;
}

/* The runs read the same data, but some passes got no backward, or their gradients were cleared. */
static bool dropped_passes(const sc_facts *facts, int step) {
    const sc_slot *input = facts->at[step].batch.input;
    sc_batch theirs = sc_batch_of(facts->arena, facts->ref, step, true),
             ours = sc_batch_of(facts->arena, facts->test, step, true);
    return !sc_trace_step(facts->test, 0, step)->overflows &&
           (sc_same_data(&ours, input) || sc_same_data(&ours, sc_batch_slot(&theirs, input)));
}

static void report_dropped(const sc_facts *facts, sc_findings *out, int step) {
    bool cleared = false;
    for (int rank = 0; rank < facts->test->world; rank++)
        cleared |= sc_trace_step(facts->test, rank, step)->first_kept &&
                   !sc_trace_step(facts->ref, 0, step)->first_kept;
    if (cleared) /* no proof: the program may have kept them elsewhere */
        sc_find(out, SC_LIKELY_CAUSE, SC_KIND_ACCUMULATION_LOST,
                facts->wholes ? sc_whole_at(facts, 0)->name : NULL, step, SC_PHASE_GRAD,
                "the gradients were cleared between micro-batches, so the optimizer got only the last ones'");
}

sc_outcome sc_check_batch(const sc_facts *facts, sc_findings *out) {
    int step = 1;
    while (step <= facts->same_batch_steps && facts->at[step].batch.same) step++;
    if (step > facts->same_batch_steps) return step > 1 ? SC_PASSED : SC_NOT_TESTED;
    if (!facts->at[step].batch.test_input) {
        SC_NOTE_THAT(out, "the batch was not seen in both runs, so it was not compared");
        if (facts->at[step].batch.input)
            sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, "input", step, SC_PHASE_INPUT,
                    "the test's batch was not seen, so the runs may have read other data")
                ->next = "pass the batch to a module as an argument";
        return SC_NOT_TESTED;
    }
    (dropped_passes(facts, step) ? report_dropped : report_other_data)(facts, out, step);
    return sc_outcome_of(out);
}
