/* Is the mismatch only that a clip which we did not see has another threshold, or is missing? */
#include "judge/checks/check.h"
#include "verdict/advice.h"

sc_outcome sc_check_clip_threshold(const sc_facts *facts, sc_findings *out) {
    const sc_origin *origin = facts->origin;
    const sc_clipping *clipping = &origin->clipping;
    if (clipping->pattern != SC_CLIPS_NOT_AT_ALL && clipping->pattern != SC_CLIPS_AT_OTHER_THRESHOLD)
        return SC_PASSED;
    sc_finding *finding = sc_find(out, SC_JOBS_DIFFER, SC_KIND_HIDDEN_DEFAULT, "grad_norm", origin->step,
                                  SC_PHASE_NORM, "the reference clips its gradients, and the test does not");
    if (clipping->pattern == SC_CLIPS_AT_OTHER_THRESHOLD)
        finding->what = sc_format(out->arena, "the test clips at %.2g, and the reference's norm is %.3g",
                                  origin->at->factor * clipping->threshold, clipping->threshold);
    finding->next = SC_ONE_THRESHOLD;
    sc_add_factor(facts, out, finding);
    return SC_FAILED;
}
