/* A wide program may round coarsely inside a module. A last bit then now and again sends one value the other
 * way, which a twin that met no such value cannot show. Does the mismatch look like that? */
#include "judge/checks/check.h"

static const double MOST_ROWS = 0.05, /* as a share: edges are rare */
    LARGEST_ERROR = 0.02;             /* in those rows: a token that is mishandled is far more wrong */

static double share_of_wrong_rows(const sc_relation *relation) {
    SC_EACH (const sc_overlay, overlay, &relation->overlays)
        if (!overlay->right && overlay->row_map) return overlay->wrong_rows;
    return 0;
}

sc_outcome sc_check_rounding_edge(const sc_facts *facts, sc_findings *out) {
    const sc_origin *origin = facts->origin;
    if (origin->source != SC_FROM_FORWARD || origin->by_sketches || facts->arithmetic->narrow)
        return SC_NOT_TESTED;
    const sc_site *site = &origin->sites.items[origin->site];
    double rows = share_of_wrong_rows(&origin->relation);
    if (site->lookup || rows > MOST_ROWS || !(origin->seen[origin->site].error < LARGEST_ERROR * sqrt(rows)))
        return SC_PASSED;
    sc_finding *doubt =
        sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, sc_site_maker(site), origin->step, SC_PHASE_FORWARD,
                "a few rows are slightly off, as when a value lies on an edge of a coarser rounding");
    doubt->scope.phases = SC_WHERE_NOISE_ACTS;
    doubt->next = "if this module casts to fp8 or quantises, turn that off in both runs, or check in bf16";
    return SC_FAILED;
}
