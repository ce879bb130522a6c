/* Each gradient is within its limit. Is their mean factor off, in a way that rounding could also cause? */
#include "judge/checks/check.h"

sc_outcome sc_check_unsure_factor(const sc_facts *facts, sc_findings *out) {
    for (int step = 1; step <= facts->compared_steps; step++) {
        if (!facts->at[step].unsure_factor) continue;
        sc_add_factor(facts, out,
                      sc_find(out, SC_NOT_COMPARED, SC_KIND_WIDE_LIMITS, NULL, step, SC_PHASE_GRAD,
                              "the gradients are on average %.3g times the reference's, which in this type a "
                              "fault or rounding could cause",
                              facts->at[step].factor));
        return SC_FAILED;
    }
    return SC_PASSED;
}
