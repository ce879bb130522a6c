/* A loss over a split vocabulary is put together by collectives, so every rank must get the same one for each
 * token. A mistake there can be far below the gradients' noise. */
#include "judge/checks/check.h"

/* Above the order of a sum in fp32. Values that differ by more than the second are terms, not copies. */
static const double SMALLEST_GAP = 1e-5, LARGEST_GAP = 0.1;

typedef struct {
    const sc_entry *logits, *losses;
} model_end;

/* The last two outputs that a rank computed in a step, less those that only pass another on. */
static model_end end_of(const sc_trace *trace, int rank, int step) {
    model_end end = {0};
    SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, step)->entries)
        if (entry->moment == SC_AT_FORWARD && entry->output && sc_tensor_count(entry->tensor) > 1 &&
            !(end.losses && sc_tensor_count(end.losses->tensor) == sc_tensor_count(entry->tensor)))
            end = (model_end){end.losses, entry};
    return end;
}

static bool reduces_a_shard(const model_end *test, const model_end *ref) {
    if (!test->logits || !ref->logits) return false;
    int64_t classes = sc_shape_last(&test->logits->tensor->shape);
    return test->losses->tensor->dtype == SC_F32 && classes < sc_shape_last(&ref->logits->tensor->shape) &&
           sc_tensor_count(test->losses->tensor) * classes == sc_tensor_count(test->logits->tensor);
}

static bool check_step(const sc_facts *facts, sc_findings *out, int step) {
    const uint64_t *keys = facts->at[step].batch.keys;

    const model_end ref = end_of(facts->ref, facts->ref->world - 1, step);
    for (int rank = 1; rank < facts->test->world; rank++) {
        const model_end a = end_of(facts->test, rank - 1, step), b = end_of(facts->test, rank, step);
        if (keys[rank] != keys[rank - 1] || !reduces_a_shard(&a, &ref) || !reduces_a_shard(&b, &ref) ||
            !sc_shape_equal(&a.losses->tensor->shape, &b.losses->tensor->shape))
            continue;
        sc_values first = sc_entry_values(a.losses), second = sc_entry_values(b.losses);
        sc_diff diff = sc_values_measure(&first, &second);
        double gap = sc_diff_error(&diff);
        if (!(gap > SMALLEST_GAP && gap < LARGEST_GAP)) continue;
        sc_finding *finding =
            sc_find(out, SC_COPIES_DIFFER, SC_KIND_VOCAB_LOSS_LOCAL, "loss", step, SC_PHASE_LOSS,
                    "ranks that split the vocabulary get different losses for the same tokens");
        finding->error = gap;
        finding->limit = SMALLEST_GAP;
        sc_add_rank(out, finding, rank - 1);
        sc_add_rank(out, finding, rank);
        return false;
    }
    return true;
}

sc_outcome sc_check_token_losses(const sc_facts *facts, sc_findings *out) {
    for (int step = 1; step <= facts->same_batch_steps; step++)
        if (facts->at[step].loss.test.ranks_disagree && !check_step(facts, out, step)) return SC_FAILED;
    return SC_PASSED;
}
