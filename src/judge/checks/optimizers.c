/* Do the same optimizers train the same weights, with the same settings? */
#include "judge/checks/check.h"

static sc_kind kind_of(const sc_facts *facts, const sc_json *theirs, const sc_json *ours,
                       const sc_piece *piece, const sc_whole *whole) {
    if (sc_equal(theirs->key, "weight_decay") && (theirs->number == 0 || ours->number == 0))
        return SC_KIND_WEIGHT_DECAY_GROUPS;
    if (!sc_equal(theirs->key, "lr") || facts->steps < 2 || facts->test->world == facts->ref->world)
        return SC_KIND_HIDDEN_DEFAULT;
    const sc_optimizer_group *first = sc_group_of(piece, 1),
                             *their_first = sc_group_of_whole(&facts->reference->layout, whole->index, 1);
    bool start_alike =
        first && their_first &&
        sc_settings_equal(sc_json_get(first->settings, "lr"), sc_json_get(their_first->settings, "lr"));
    return start_alike ? SC_KIND_LR_SCHEDULE_BY_WORLD : SC_KIND_HIDDEN_DEFAULT;
}

static bool check_group(const sc_facts *facts, sc_findings *out, const sc_whole *whole, const sc_piece *piece,
                        int step, const sc_optimizer_group *theirs) {
    const sc_optimizer_group *ours = sc_group_of(piece, step);
    if (!ours) return true;
    const char *our_family = sc_element_wise_family(ours), *their_family = sc_element_wise_family(theirs);
    if (our_family && their_family && our_family != their_family) {
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_HIDDEN_DEFAULT, whole->name, step, SC_PHASE_UPDATE,
                "the optimizer is %s in the test and %s in the reference", ours->class_name,
                theirs->class_name)
            ->next = "use the same optimizer in both runs";
        return false;
    }
    if (ours->dtype != theirs->dtype && sc_piece_start(piece)->dtype == whole->start.tensor.dtype) {
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_MASTER_PRECISION, whole->name, step, SC_PHASE_UPDATE,
                "the optimizer updates %s weights in the test and %s in the reference",
                sc_dtypes[ours->dtype].label, sc_dtypes[theirs->dtype].label);
        return false;
    }
    SC_JSON_EACH (setting, theirs->settings) {
        const sc_json *own = sc_json_get(ours->settings, setting->key);
        bool moot = sc_equal(setting->key, "decoupled_weight_decay") &&
                    sc_json_number(sc_json_get(ours->settings, "weight_decay"), 0) == 0;
        if (!own || moot || !sc_is_optimizer_setting(setting) || sc_settings_equal(setting, own)) continue;
        sc_finding *finding =
            sc_find(out, SC_JOBS_DIFFER, kind_of(facts, setting, own, piece, whole), whole->name, step,
                    SC_PHASE_UPDATE, "the optimizer's %s", sc_setting_difference(facts->arena, setting, own));
        if (finding->kind == SC_KIND_HIDDEN_DEFAULT)
            finding->next = sc_format(out->arena, "give `%s` the same value in both runs", setting->key);
        return false;
    }
    if (!sc_equal(ours->class_name, theirs->class_name) && (!our_family || !their_family) && step == 1)
        SC_NOTE_THAT(out, "the optimizers are %s and %s: they were taken to follow one rule",
                     theirs->class_name, ours->class_name);
    return true;
}

static bool check_trained(const sc_facts *facts, sc_findings *out, const sc_whole *whole,
                          const sc_optimizer_group *theirs) {
    const sc_pieces *pieces = &facts->layout.by_whole[whole->index];
    bool in_ref = theirs && whole->first->parameter->trainable,
         in_test =
             sc_group_of_whole(&facts->layout, whole->index, 1) && pieces->items[0]->parameter->trainable;
    bool seen =
        sc_trace_step(facts->ref, 0, 1)->groups.count && sc_trace_step(facts->test, 0, 1)->groups.count;
    if (in_ref == in_test || !pieces->count || !seen || facts->test->doubts.count || facts->ref->doubts.count)
        return true;
    sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_HIDDEN_DEFAULT, whole->name, 1, SC_PHASE_UPDATE,
            "only the %s trains it", in_ref ? "reference" : "test")
        ->next = "freeze the same weights in both runs, and give all others to the optimizer";
    return false;
}

sc_outcome sc_check_optimizers(const sc_facts *facts, sc_findings *out) {
    for (int step = 1; step <= facts->steps; step++) {
        SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
            const sc_optimizer_group *theirs =
                sc_group_of_whole(&facts->reference->layout, whole->index, step);
            if (step == 1 && whole->used && !check_trained(facts, out, whole, theirs)) return SC_FAILED;
            SC_EACH (sc_piece *const, piece, &facts->layout.by_whole[whole->index])
                if (theirs && !check_group(facts, out, whole, *piece, step, theirs)) return SC_FAILED;
        }
    }
    return SC_PASSED;
}
