/* Do the buffers start alike? A rank may rightly hold its own, so this counts only if the forward differs. */
#include "align/activations/sites.h"
#include "judge/checks/check.h"

static const double ROUNDOFFS = 4; /* a buffer may be computed in another order */

sc_outcome sc_check_buffers(const sc_facts *facts, sc_findings *out) {
    if (facts->ref->lead_in) return SC_NOT_TESTED; /* they may only have drifted */
    SC_EACH (const sc_module_difference, d, &facts->module_differences) {
        if (!sc_is_buffer(d->theirs) || !(fabs(d->ours->number - d->theirs->number) >
                                          ROUNDOFFS * facts->arithmetic->roundoff * d->theirs->number))
            continue;
        sc_finding *finding =
            sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_HIDDEN_DEFAULT, sc_module_name(d->ref), 1,
                    SC_PHASE_FORWARD, "its `%s` has other values", d->theirs->key + strlen("buffer "));
        finding->scope.phases = SC_IN(FORWARD);
        finding->next = "build this buffer from the same settings and seed in both runs";
    }
    return sc_outcome_of(out);
}
