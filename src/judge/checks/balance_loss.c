/* Does a balance loss read other statistics of the batch than the reference's, though the tokens are the
 * same? */
#include "judge/checks/check.h"
#include "judge/draws.h"

sc_outcome sc_check_balance_loss(const sc_facts *facts, sc_findings *out) {
    if (facts->test->norms_frozen) return SC_NOT_TESTED;
    for (int step = 1; step <= facts->compared_steps && facts->same_start && facts->at[step].batch.same;
         step++) {
        const sc_record *record = NULL;
        const sc_load_shares *load = sc_other_load(facts, step, &record);
        if (!load) continue;
        sc_finding *finding = sc_find(
            out, SC_JOBS_MAY_DIFFER, SC_KIND_BATCH_STATISTICS,
            sc_strdup(out->arena, sc_module_name(&record->modules.items[load->module])), step, SC_PHASE_LOSS,
            "the balance loss takes the experts' loads over each rank's or micro-batch's own tokens");
        finding->scope = (sc_scope){SC_IN(LOSS) | SC_IN(BACKWARD) | SC_IN(GRAD) | SC_IN(NORM), step};
        finding->next = "sum the loads over all ranks and use one micro-batch, or switch the balance loss "
                        "off in both runs";
        return SC_FAILED;
    }
    return facts->compared_steps ? SC_PASSED : SC_NOT_TESTED;
}
