/* Are the limits tight enough for agreement to mean something, and as tight as the user asked? */
#include "judge/resolution.h"
#include "judge/checks/check.h"

sc_outcome sc_check_resolution(const sc_facts *facts, sc_findings *out) {
    sc_resolution resolution = sc_resolution_of(facts);
    if (!resolution.tensor || facts->parted) return SC_NOT_TESTED;
    sc_finding *finding = sc_require_resolution(resolution, facts->wanted_resolution, out);
    bool may_lift = facts->arithmetic->narrow && !facts->ref->in_fp32;
    if (finding && may_lift) finding->next = sc_kind_advice(finding->kind);
    if (sc_is_too_wide(resolution.median)) {
        finding = sc_find(out, SC_NOT_COMPARED, SC_KIND_WIDE_LIMITS, NULL, 1,
                          facts->steps ? SC_PHASE_GRAD : SC_PHASE_FORWARD,
                          "rounding moves this model so far that an error of %s would pass",
                          sc_percent(out->arena, resolution.median));
        finding->limit = resolution.median;
        if (!may_lift)
            finding->next = "compute in a wider type, or check with fewer layers or smaller starting weights";
    }
    return sc_outcome_of(out);
}
