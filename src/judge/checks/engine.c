/* Is there anything about an engine other than PyTorch that keeps it from being compared? */
#include "judge/checks/check.h"

static void check_run(const sc_trace *trace, const char *role, const sc_trace *other, sc_findings *out) {
    if (trace->quantised && !sc_equal(trace->quantised, other->quantised))
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_PRECISION_FLAGS, NULL, 1, SC_PHASE_FORWARD,
                "the %s is quantised (%s), which moves its outputs by more than rounding does", role,
                trace->quantised)
            ->next = "check the same conversion without quantising first";
    if (trace->unrecorded && !trace->steps)
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_FORWARD,
                "part of the %s was not recorded: %s", role, trace->unrecorded)
            ->next = "see docs/onnx.md for what can be recorded";
}

sc_outcome sc_check_engine(const sc_facts *facts, sc_findings *out) {
    check_run(facts->ref, "reference", facts->test, out);
    check_run(facts->test, "test", facts->ref, out);
    if (facts->stirred_apart)
        sc_find(out, SC_VOIDS, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_INIT,
                "only one run infers with gradients on, so only its constant weights were moved apart")
            ->next = "use `torch.no_grad()` in both, or record all runs with `--no-thorough`";
    return sc_outcome_of(out);
}
