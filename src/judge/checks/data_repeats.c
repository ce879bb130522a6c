/* Does the test read again what it has read, where the reference goes on? Pinning its batches would hide
 * that. */
#include "judge/checks/check.h"

static const double BY_CHANCE = 1e-4; /* at most, for two shuffles to begin alike */

typedef enum { UNKNOWN, NEW_ORDER, SAME_ORDER } order_change;

/* Of samplers that say they shuffle, from the last epoch to this step's. */
static order_change change_at(const sc_trace *trace, int step) {
    double chance = 1;
    sc_table seen = {0}; /* ranks that share a batch add no evidence */
    SC_SCRATCH(scratch);
    for (int rank = 0; rank < trace->world; rank++) {
        const sc_epoch *epoch = &sc_trace_step(trace, rank, step)->course.epoch;
        for (size_t i = 0; epoch->shuffles && i < SC_MIN(epoch->order.count, epoch->before.count); i++) {
            if (epoch->order.items[i] != epoch->before.items[i]) return NEW_ORDER;
            double left = (double)epoch->samples - (double)seen.count;
            if (sc_table_add(scratch, &seen, sc_mix((uint64_t)epoch->order.items[i] + 1)))
                chance /= fmax(left, 1);
        }
    }
    return chance <= BY_CHANCE ? SAME_ORDER : UNKNOWN;
}

static bool check_order(const sc_facts *facts, sc_findings *out) {
    int step = 1;
    while (step <= facts->steps && change_at(facts->test, step) != SAME_ORDER) step++;
    bool ref_shuffles = false, ref_repeats = false;
    for (int other = 1; other <= facts->steps; other++) {
        ref_shuffles |= change_at(facts->ref, other) == NEW_ORDER;
        ref_repeats |= change_at(facts->ref, other) == SAME_ORDER;
    }
    bool repeats = step <= facts->steps;
    if (repeats && ref_shuffles)
        sc_find(
            out, SC_PROVES_BUG, SC_KIND_DATA_REPEATS, "input", step, SC_PHASE_INPUT,
            "its sampler shuffles, but this epoch has the last one's order; the reference's has a new one");
    else if (repeats || ref_repeats)
        SC_NOTE_THAT(out,
                     "in %s the sampler shuffles, but repeats the last epoch's order: is `set_epoch` called?",
                     !repeats      ? "the reference"
                     : ref_repeats ? "both runs"
                                   : "the test");
    return repeats && ref_shuffles;
}

static bool same_items(const sc_slot *a, const sc_slot *b) { return a && b && a->hash == b->hash; }

sc_outcome sc_check_data_repeats(const sc_facts *facts, sc_findings *out) {
    if (check_order(facts, out)) return SC_FAILED;
    /* A loader that does not shuffle may be meant, and so may one batch that is learnt by heart. */
    for (int step = 2; step <= facts->same_batch_steps; step++)
        for (int earlier = 1; earlier < step; earlier++) {
            const sc_step_batch *now = &facts->at[step].batch, *then = &facts->at[earlier].batch;
            if (now->same || !same_items(now->test_input, then->test_input) ||
                same_items(now->input, then->input))
                continue;
            sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_DATA_REPEATS, "input", step, SC_PHASE_INPUT,
                    "the test reads the batch of step %lld again, and the reference does not",
                    (long long)facts->ref->lead_in + earlier)
                ->next = "unless that is meant, shuffle each epoch anew, and copy each batch into a CUDA "
                         "graph's inputs";
            return SC_FAILED;
        }
    return facts->steps > 1 ? SC_PASSED : SC_NOT_TESTED;
}
