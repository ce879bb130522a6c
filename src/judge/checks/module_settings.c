/* Are the modules and the loss function set up alike? */
#include "judge/checks/check.h"

static void report(sc_findings *out, sc_kind kind, const char *tensor, sc_phase phase, const char *owner,
                   const sc_json *theirs, const sc_json *ours) {
    sc_finding *finding = sc_find(out, SC_JOBS_DIFFER, kind, tensor, 1, phase, "%s %s", owner,
                                  sc_setting_difference(out->arena, theirs, ours));
    if (kind == SC_KIND_HIDDEN_DEFAULT)
        finding->next = sc_format(out->arena, "give `%s` the same value in both runs", theirs->key);
}

sc_outcome sc_check_module_settings(const sc_facts *facts, sc_findings *out) {
    SC_EACH (const sc_module_difference, d, &facts->module_differences) {
        bool dropout = strcasestr(d->ref->class_name, "drop") || strcasestr(d->theirs->key, "drop");
        if (!sc_is_buffer(d->theirs))
            report(out, dropout ? SC_KIND_DROPOUT_STREAMS : SC_KIND_HIDDEN_DEFAULT, sc_module_name(d->ref),
                   SC_PHASE_FORWARD, "its setting", d->theirs, d->ours);
    }
    SC_JSON_EACH (theirs, sc_loss_settings(facts->ref)) {
        const sc_json *ours = sc_json_get(sc_loss_settings(facts->test), theirs->key);
        /* Which index marks padding may differ: the labels themselves are compared. */
        if (ours && !sc_equal(theirs->key, "ignore_index") && !sc_settings_equal(theirs, ours))
            report(out, SC_KIND_HIDDEN_DEFAULT, "loss", SC_PHASE_LOSS, "the loss function's", theirs, ours);
    }
    return sc_outcome_of(out);
}
