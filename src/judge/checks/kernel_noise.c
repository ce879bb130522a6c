/* Some kernels sum in the narrow type itself. Could one that only the test uses have caused the mismatch? */
#include "judge/checks/check.h"

sc_outcome sc_check_kernel_noise(const sc_facts *facts, sc_findings *out) {
    const sc_origin *origin = facts->origin;
    if (origin->phase != SC_PHASE_GRAD || origin->multiple > 0 || !sc_may_be_kernel_noise(origin))
        return SC_PASSED;
    sc_finding *doubt =
        sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, NULL, origin->step, SC_PHASE_GRAD,
                "a few gradients are off by an amount that noisier kernels in the test could cause");
    doubt->scope.phases = SC_IN(GRAD);
    doubt->next = "use `shardcheck check`, which then measures the test's own noise";
    return SC_FAILED;
}
