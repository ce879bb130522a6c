/* Did the same gradient give the same update? */
#include "judge/checks/check.h"

static void report(const sc_facts *facts, sc_findings *out, int step) {
    const sc_whole *whole = sc_whole_at(facts, facts->at[step].update.first_wrong);
    const sc_optimizer_group *group = sc_group_of(whole->first, step);
    sc_update update = sc_compare_update(facts->arena, facts, whole, step);
    bool stale = false;
    SC_EACH (const sc_part, part, &update.parts)
        stale |= sc_kept_old_values(facts->arena, facts, whole->index, step, part->piece->record->rank);
    sc_finding *finding = sc_find(out, SC_MISMATCH, SC_KIND_UNEXPLAINED, whole->name, step, SC_PHASE_UPDATE,
                                  "the same gradient gave another update");
    if (stale) {
        finding->kind = SC_KIND_STALE_PARAMS;
        finding->what = "some of it still has the values from before the step";
        finding->next = sc_kind_advice(finding->kind);
    } else if (group && group->draws && !update.diff.non_finite_mismatch) {
        finding->effect = SC_NOT_COMPARED;
        finding->what = "the optimizer draws random numbers, so its other update proves nothing";
        finding->next = "switch the optimizer's noise off for the check";
    } else if (group && sc_rule_of(group) != SC_RULE_ELEMENT_WISE) {
        finding->kind = SC_KIND_OPTIMIZER_SEES_SHARD;
        finding->next = sc_kind_advice(finding->kind);
    } else {
        finding->next = "compare the optimizers, and any code that changes this weight between steps";
    }
    double size = update.size > 0 ? update.size : sqrt(update.diff.ref2);
    finding->error = sc_distance(&update.diff) / size;
    finding->limit = update.limit / size;
    finding->consequences = facts->at[step].update.wrong - 1;
    finding->scope.phases |= SC_IN(FORWARD); /* a forward may change weights too */
    sc_add_holders(facts, out, finding, whole->index);
}

sc_outcome sc_check_updates(const sc_facts *facts, sc_findings *out) {
    for (int step = 1; step <= facts->steps && facts->at[step].update.compared; step++) {
        if (facts->at[step].update.wrong) report(facts, out, step);
        if (facts->at[step].update.recorded) continue;
        if (step > 1)
            SC_NOTE_THAT(out, "the update of step %d was not compared; the earlier ones were", step);
        else
            sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, step, SC_PHASE_UPDATE,
                    "the weights after this step were not recorded")
                ->next = "let the program run for one more step";
    }
    return facts->at[1].update.compared ? sc_outcome_of(out) : SC_NOT_TESTED;
}
