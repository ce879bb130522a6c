/* Is every gradient the reference's, and is the factor that they share 1? */
#include "judge/checks/check.h"

sc_outcome sc_check_gradients(const sc_facts *facts, sc_findings *out) {
    int step = facts->compared_steps; /* the comparison ends where the runs part */
    if (!step || facts->no_gradients) return SC_NOT_TESTED;
    const sc_step_facts *at = &facts->at[step];
    if (!at->wrong_gradients && !at->wrong_factor) return SC_PASSED;
    sc_find(out, SC_MISMATCH, SC_KIND_UNEXPLAINED, NULL, step, SC_PHASE_GRAD, "the gradients differ");
    double worst = 0;
    for (const sc_gradient *g = at->gradients; g < at->gradients + facts->wholes; g++)
        if (g->limit > 0) worst = fmax(worst, g->error / g->limit);
    if (facts->has_twin || !(worst > 1 && worst < facts->arithmetic->assumed_doubt)) return SC_FAILED;
    sc_finding *doubt = sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, NULL, step, SC_PHASE_GRAD,
                                "with no twin, a difference of this size may still be rounding");
    doubt->scope.phases = SC_WHERE_NOISE_ACTS;
    doubt->next = "use `shardcheck check`, or record a twin (`--steer --twin 1`) and pass it with `--twin`";
    return SC_FAILED;
}
