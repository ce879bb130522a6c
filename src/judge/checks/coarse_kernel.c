/* A kernel may round fp32 operands with no setting to tell of it, as Triton's `tl.dot` does by default. Is
 * the mismatch only that? */
#include "judge/checks/check.h"
#include "judge/origin.h"

static const double LEAST_ROWS = 0.9, /* rounding spares no token */
    LEAST_SCATTER = 0.1;              /* of the error: what neither a factor nor a bias explains */

static bool is_scattered(const sc_relation *relation) {
    SC_EACH (const sc_overlay, overlay, &relation->overlays) {
        const sc_diff *diff = &overlay->diff;
        if (overlay->right || !overlay->row_map || overlay->wrong_rows < LEAST_ROWS) return false;
        sc_diff bias = sc_overlay_offset(&relation->ref, overlay);
        double along = diff->diff_ref - bias.diff_ref,
               left2 = diff->diff2 - bias.diff2 - along * along / (diff->ref2 - bias.ref2);
        if (!(left2 >= LEAST_SCATTER * LEAST_SCATTER * diff->diff2)) return false;
    }
    return relation->overlays.count > 0;
}

/* A module with one matrix and no other module inside computes one product, which leaves little else to be
 * slightly wrong. */
static bool is_product(const sc_origin *origin, const sc_site *site) {
    SC_EACH (const sc_module, module, &site->record->modules)
        if (module->parent == site->module->id) return false;
    return site->output != site->backward && site->whole >= 0 && !site->lookup &&
           sc_whole_at(origin->facts, site->whole)->start.tensor.shape.axes > 1;
}

sc_outcome sc_check_coarse_kernel(const sc_facts *facts, sc_findings *out) {
    const sc_origin *origin = facts->origin;
    if (origin->site < 0 || origin->by_sketches || facts->arithmetic->narrow) return SC_NOT_TESTED;
    const sc_site *site = &origin->sites.items[origin->site];
    double error = origin->seen[origin->site].error;
    const char *type = sc_type_of_product_error(error);
    if (!type || !is_scattered(&origin->relation)) return SC_PASSED;
    bool explains = is_product(origin, site);
    for (int whole = 0; facts->steps && whole < facts->wholes; whole++) {
        const sc_gradient *g = &origin->at->gradients[whole];
        explains &= !g->testable || g->error <= g->limit || sc_fits_growth(error, g->error / g->size);
    }
    if (!explains) {
        SC_NOTE_THAT(out, "an error of %.1e is also what %s gives: rule out a kernel that rounds to it",
                     error, type);
        return SC_PASSED;
    }
    sc_finding *finding = sc_find(
        out, SC_JOBS_DIFFER, SC_KIND_PRECISION_FLAGS, sc_site_maker(site), origin->step, origin->phase,
        "its product is off by %.1e, as when one run's kernel rounds fp32 operands to %s", error, type);
    finding->error = error;
    finding->next =
        "multiply in full fp32 in both runs (Triton: `input_precision=\"ieee\"`), and check again";
    return SC_FAILED;
}
