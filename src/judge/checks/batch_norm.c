/* Does the mismatch begin in a batch norm that sees other rows together than the reference's does? */
#include "judge/checks/check.h"

sc_outcome sc_check_batch_norm(const sc_facts *facts, sc_findings *out) {
    const sc_origin *origin = facts->origin;
    if (origin->source != SC_FROM_FORWARD || origin->by_sketches) return SC_NOT_TESTED;
    const sc_site *site = &origin->sites.items[origin->site];
    if (!strstr(site->module->class_name, "BatchNorm") || !site->output ||
        !sc_batch_is_recut(facts, origin->step))
        return SC_PASSED;
    sc_find(out, SC_JOBS_DIFFER, SC_KIND_BATCH_STATISTICS, sc_module_name(site->module), origin->step,
            SC_PHASE_FORWARD, "it normalises each rank's or micro-batch's rows by their own statistics")
        ->next =
        "use `SyncBatchNorm` and one micro-batch, or put the batch norms in evaluation mode in both runs";
    return SC_FAILED;
}
