/* Where both runs clip with a known function, do they give it the same bound? */
#include "judge/checks/check.h"
#include "verdict/advice.h"

static const double SAME_BOUND = 1e-6; /* one of the two may have been an fp32 */

static bool differ(double theirs, double ours) {
    return isfinite(theirs) && isfinite(ours) && fabs(ours - theirs) > SAME_BOUND * theirs;
}

sc_outcome sc_check_clip_settings(const sc_facts *facts, sc_findings *out) {
    const sc_step *theirs = sc_trace_step(facts->ref, 0, 1), *ours = sc_trace_step(facts->test, 0, 1);
    if (theirs->max_value > 0 && ours->max_value > 0 && differ(theirs->max_value, ours->max_value))
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_HIDDEN_DEFAULT, NULL, 1, SC_PHASE_NORM,
                "gradients are clipped by value at %g in the test and at %g in the reference",
                ours->max_value, theirs->max_value)
            ->next = "use one bound in both runs";
    if (differ(theirs->max_norm, ours->max_norm))
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_HIDDEN_DEFAULT, NULL, 1, SC_PHASE_NORM,
                "gradients are clipped at %g in the test and at %g in the reference", ours->max_norm,
                theirs->max_norm)
            ->next = SC_ONE_THRESHOLD;
    return sc_outcome_of(out);
}
