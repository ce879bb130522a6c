/* Were the gradients complete when they were read? */
#include "judge/checks/check.h"

sc_outcome sc_check_late_sums(const sc_facts *facts, sc_findings *out) {
    if (!facts->reduces_late) return SC_PASSED;
    sc_finding *doubt = sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_GRAD,
                                "the gradients may be reduced after they were read, inside the update");
    doubt->scope.phases = SC_IN(GRAD);
    doubt->next = "reduce the gradients before the step of a `torch.optim` optimizer";
    return SC_FAILED;
}
