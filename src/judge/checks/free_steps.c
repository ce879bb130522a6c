/* Free runs drift apart, so their later steps prove no bug. But a gross difference is not `rounding`. */
#include "judge/checks/check.h"

sc_outcome sc_check_free_steps(const sc_facts *facts, sc_findings *out) {
    if (facts->steered) return SC_NOT_TESTED;
    double *errors = SC_NEW(facts->arena, double, facts->wholes);
    for (int step = 2; step <= facts->same_batch_steps; step++) {
        size_t count = 0;
        for (int whole = 0; whole < facts->wholes; whole++) {
            const sc_gradient *gradient = &facts->at[step].gradients[whole];
            if (gradient->testable) errors[count++] = gradient->error / gradient->size;
        }
        double typical = sc_median(errors, count), limit = facts->arithmetic->free_drift;
        if (typical <= limit) continue;
        sc_finding *finding = sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, step, SC_PHASE_GRAD,
                                      "the runs were only watched, and have parted by step %d: a bug, or "
                                      "rounding that training has blown up",
                                      step);
        finding->error = typical;
        finding->limit = limit;
        finding->next = facts->by_hand || facts->ref->steer
                            ? SC_USE_AN_OPTIMIZER
                            : "use `shardcheck check`, which keeps the runs in lock step";
        return SC_FAILED;
    }
    return SC_PASSED;
}
