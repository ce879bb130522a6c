/* Is what backward computes again the same as what the forward gave? */
#include "judge/checks/check.h"

static double nearest_forward(const sc_step *step, const sc_entry *again) {
    double nearest = INFINITY;
    sc_values values = sc_entry_values(again);
    bool any = false;
    SC_EACH (const sc_entry, entry, &step->entries) {
        if (entry->moment != SC_AT_FORWARD || !entry->output || entry->module != again->module ||
            !sc_shape_equal(&entry->tensor->shape, &again->tensor->shape))
            continue;
        sc_values first = sc_entry_values(entry);
        sc_diff diff = sc_values_measure(&first, &values);
        nearest = fmin(nearest, sc_diff_error(&diff));
        any = true;
    }
    return any ? nearest : 0;
}

sc_outcome sc_check_recomputation(const sc_facts *facts, sc_findings *out) {
    double limit = sc_activation_limit(facts->arithmetic, NAN);
    for (const sc_record *record = facts->test->ranks; record < facts->test->ranks + facts->test->world;
         record++)
        SC_EACH (const sc_entry, entry, &record->steps.items[0].entries) {
            double error =
                entry->moment == SC_AT_RECOMPUTE ? nearest_forward(&record->steps.items[0], entry) : 0;
            if (error <= limit) continue;
            sc_finding *finding =
                sc_find(out, SC_PROVES_BUG, SC_KIND_RECOMPUTE_MISMATCH,
                        sc_module_name(&record->modules.items[entry->module]), 1, SC_PHASE_BACKWARD,
                        "computed again for backward, its output is not what the forward gave");
            finding->error = error;
            finding->limit = limit;
            sc_add_rank(out, finding, record->rank);
            return SC_FAILED;
        }
    return SC_PASSED;
}
