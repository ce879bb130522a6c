/* Did the same gradient give the same update? */
#include "judge/changes.h"
#include "judge/checks/check.h"

static const double OTHER_LENGTH = 0.25; /* rounding does not make most changes this much longer or shorter */

static bool is_updated_blockwise(const sc_layout *layout, const sc_whole *whole, int step) {
    SC_EACH (sc_piece *const, piece, &layout->by_whole[whole->index]) {
        const sc_optimizer_group *group = sc_group_of(*piece, step);
        if (group && group->blockwise && sc_tensor_count(sc_piece_start(*piece)) != sc_whole_count(whole))
            return true;
    }
    return false;
}

static void excuse_blockwise(const sc_facts *facts, sc_findings *out, const sc_whole *whole, int step) {
    if (!is_updated_blockwise(&facts->layout, whole, step)) return;
    sc_finding *finding =
        sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_HIDDEN_DEFAULT, whole->name, step, SC_PHASE_UPDATE,
                "with `--muon-tp-mode blockwise` the optimizer works on each shard alone, so its update "
                "follows the layout");
    finding->scope = (sc_scope){SC_IN(UPDATE), step, step};
    finding->next = "give both runs `--muon-tp-mode duplicated`, or `distributed`";
}

static bool has_gradient(const sc_layout *layout, const sc_whole *whole, int step) {
    SC_SCRATCH(scratch);
    return sc_whole_parts(scratch, layout, whole->index, SC_AT_GRAD, step).count;
}

static void report(const sc_facts *facts, sc_findings *out, int step) {
    const sc_whole *whole = sc_whole_at(facts, facts->at[step].update.first_wrong);
    const sc_optimizer_group *group = sc_group_of(whole->first, step);
    sc_update update = sc_compare_update(facts->arena, facts, whole, step);
    bool stale = false;
    SC_EACH (const sc_part, part, &update.parts)
        stale |= sc_kept_old_values(facts->arena, facts, whole->index, step, part->piece->record->rank);
    sc_finding *finding = sc_find(out, SC_MISMATCH, SC_KIND_UNEXPLAINED, whole->name, step, SC_PHASE_UPDATE,
                                  "the same gradient gave another update");
    if (has_gradient(&facts->reference->layout, whole, step) != has_gradient(&facts->layout, whole, step)) {
        finding->what =
            "its gradient is `None` in one run and zero in the other, where the optimizer still moves it";
        finding->next = "clear the gradients alike in both runs: see `set_to_none` of `zero_grad`";
    } else if (stale) {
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
    if (!stale) excuse_blockwise(facts, out, whole, step);
}

static void report_change(const sc_facts *facts, sc_findings *out, int step, int whole) {
    const sc_change *changes = facts->at[step].changes, *change = &changes[whole];
    bool wrong = change->state == SC_CHANGE_WRONG;
    sc_finding *finding = sc_find(
        out, wrong ? SC_MISMATCH : SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, sc_whole_at(facts, whole)->name,
        step, SC_PHASE_UPDATE, "%s",
        step > 1 ? "the updates by hand have parted: a bug, or rounding that training has blown up"
        : !wrong ? "the update by hand changes it in another way, which may still be rounding"
        : facts->no_gradients ? "the update by hand changes it in another way; its gradient was not seen"
                              : "the gradients agree, but the update by hand changes it in another way");
    finding->next =
        wrong
            ? "compare the code from the gradient to the update, and its constants, such as the learning rate"
            : SC_USE_AN_OPTIMIZER;
    double size = change->size > 0 ? change->size : change->gap, along = (change->factor - 1) * change->size;
    finding->error = (wrong ? change->gap : change->error) / size;
    finding->limit = change->limit / size;
    if (fabs(along) > (1 - OTHER_LENGTH / 2) * change->gap) finding->factor = change->factor;
    finding->scope.phases = facts->no_gradients ? 0 : SC_IN(FORWARD) | SC_IN(UPDATE);
    for (int other = 0; other < facts->wholes; other++)
        finding->consequences += other != whole && changes[other].state;
    sc_add_holders(facts, out, finding, whole);
}

/* A change that is small beside its weight's rounding passes any limit, but its direction still shows. */
static void check_sharpness(const sc_facts *facts, sc_findings *out) {
    int moved = 0, testable = 0, recorded = 0, astray = 0;
    for (const sc_change *c = facts->at[1].changes; c < facts->at[1].changes + facts->wholes; c++) {
        recorded += c->recorded;
        moved += c->size > 0;
        testable += c->testable;
        astray += c->size > 0 && fabs(c->factor - 1) > OTHER_LENGTH;
    }
    if (2 * testable > moved) return;
    const char *why =
        !recorded            ? "the weights after this step were not recorded"
        : 2 * astray > moved ? "most weights change in another way, but by no more than their type may round"
        : facts->no_gradients
            ? "the gradients were not seen, and the changes of most weights are lost in rounding"
            : NULL;
    if (why)
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_UPDATE, "%s", why)->next =
            SC_USE_AN_OPTIMIZER;
    else
        SC_NOTE_THAT(out,
                     "the changes of most weights are lost in rounding, so a fault in the update could hide");
}

static sc_outcome check_by_hand(const sc_facts *facts, sc_findings *out) {
    if (facts->steered_alone)
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_UPDATE,
                "one run updates its weights by hand, and the other's optimizer was steered")
            ->next =
            "use a `torch.optim.Optimizer` in both, or `record` both without `--steer` and `compare` them";
    if (!facts->at[1].changes) return SC_NOT_TESTED;
    for (int step = 1; step <= facts->steps && facts->at[step].changes && !out->count; step++) {
        const sc_change *changes = facts->at[step].changes;
        int worst = 0;
        for (int whole = 0; whole < facts->wholes; whole++)
            if (changes[whole].state > changes[worst].state) worst = whole;
        if (facts->wholes && changes[worst].state) report_change(facts, out, step, worst);
    }
    if (!out->count) check_sharpness(facts, out);
    return sc_outcome_of(out);
}

sc_outcome sc_check_updates(const sc_facts *facts, sc_findings *out) {
    if (facts->by_hand) return check_by_hand(facts, out);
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
