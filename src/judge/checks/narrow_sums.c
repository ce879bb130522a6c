/* Is the mismatch only that one run sums its gradients in a 16-bit type? */
#include "judge/checks/check.h"

enum { FEWEST_VALUES = 8, MOST_VALUES = 256 }; /* not zero; fewer could be that round by chance */

/* Values that a narrower type holds exactly came through it, whatever type they are stored in now. */
static bool came_through_narrow_type(const sc_origin *origin, const sc_layout *layout) {
    sc_parts parts = sc_whole_parts(origin->facts->arena, layout, origin->whole, SC_AT_GRAD, origin->step);
    int64_t seen = 0;
    for (int64_t i = 0;
         parts.count && i < sc_tensor_count(&parts.items[0].values.tensor) && seen < MOST_VALUES; i++) {
        int exponent = 0;
        double mantissa =
            frexp(sc_tensor_at(&parts.items[0].values.tensor, i), &exponent) / sc_dtypes[SC_F16].roundoff;
        if (mantissa != round(mantissa)) return false;
        seen += mantissa != 0;
    }
    return seen >= FEWEST_VALUES;
}

sc_outcome sc_check_narrow_sums(const sc_facts *facts, sc_findings *out) {
    const sc_origin *origin = facts->origin;
    if (origin->source != SC_FROM_GRADIENT) return SC_NOT_TESTED;
    for (const sc_gradient *g = origin->at->gradients; g < origin->at->gradients + facts->wholes; g++)
        if (g->testable && !sc_fits_narrow_sum(g->error / g->size)) return SC_PASSED;
    const char *name = sc_whole_at(facts, origin->whole)->name;
    if (!origin->by_sketches) {
        if (came_through_narrow_type(origin, &facts->layout) !=
            came_through_narrow_type(origin, &facts->reference->layout))
            sc_find(out, SC_JOBS_DIFFER, SC_KIND_PRECISION_FLAGS, name, origin->step, SC_PHASE_GRAD,
                    "one run sums its gradients in a 16-bit type")
                ->next = "reduce and accumulate gradients in the same type in both runs";
    } else if (!facts->arithmetic->narrow && facts->test->world > 1 && origin->at->wrong_gradients > 1) {
        sc_finding *doubt =
            sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, name, origin->step, SC_PHASE_GRAD,
                    "sketches cannot tell so small a difference from a reduction in a 16-bit type");
        doubt->scope.phases = SC_IN(GRAD);
        doubt->next = "use `shardcheck check` with both commands, which records this place again in full";
    }
    return sc_outcome_of(out);
}
