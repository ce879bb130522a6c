/* A step that is skipped for an overflow in fp16 uses up a batch. Do all ranks and both runs skip together?
 */
#include "judge/checks/check.h"

sc_outcome sc_check_skips(const sc_facts *facts, sc_findings *out) {
    for (int step = 1; step <= facts->steps; step++) {
        int ours = sc_trace_step(facts->test, 0, step)->overflows,
            theirs = sc_trace_step(facts->ref, 0, step)->overflows;
        for (int rank = 1; rank < facts->test->world; rank++) {
            if (sc_trace_step(facts->test, rank, step)->overflows == ours) continue;
            sc_finding *finding =
                sc_find(out, SC_PROVES_BUG, SC_KIND_OVERFLOW_SKIP_NOT_SHARED, "loss", step, SC_PHASE_UPDATE,
                        "some ranks skipped the step for an overflow, and others took it");
            sc_add_rank(out, finding, 0);
            sc_add_rank(out, finding, rank);
            return SC_FAILED;
        }
        if (ours == theirs) continue;
        sc_find(out, SC_NOT_COMPARED, SC_KIND_LOSS_SCALE_SKIP, "loss", step, SC_PHASE_UPDATE,
                "the test skipped %d steps for overflow here and the reference %d, so they went on with "
                "different batches",
                ours, theirs)
            ->next = "start both runs from a loss scale that does not overflow";
        return SC_FAILED;
    }
    return SC_PASSED;
}
