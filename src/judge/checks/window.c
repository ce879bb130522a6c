/* Did every optimizer step while the runs were compared? */
#include "trace/window.h"
#include "judge/checks/check.h"

sc_outcome sc_check_window(const sc_facts *facts, sc_findings *out) {
    sc_rarest_optimizer rarest = sc_trace_rarest_optimizer(facts->ref);
    if (!rarest.weight || rarest.steps > 1) return SC_PASSED;
    if (rarest.steps)
        SC_NOTE_THAT(out,
                     "the %s of `%s` stepped only once, so what it keeps from step to step was not tested",
                     rarest.class_name, rarest.weight);
    else
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, rarest.weight, facts->steps, SC_PHASE_UPDATE,
                "its %s never stepped while the runs were compared", rarest.class_name)
            ->next = "reach its first steps with more `--steps`, or with `--from-step`";
    return sc_outcome_of(out);
}
