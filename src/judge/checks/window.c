/* Did every optimizer step while the runs were compared, and did an epoch end? */
#include "trace/window.h"
#include "judge/checks/check.h"

sc_outcome sc_check_window(const sc_facts *facts, sc_findings *out) {
    if (facts->ref->steer && sc_trace_has_epochs(facts->ref) && !sc_trace_reaches_epoch_end(facts->ref))
        SC_NOTE_THAT(
            out, "no epoch ended in these steps, so a short last batch and the next epoch's order were not "
                 "tested; `--from-step epoch-end` goes there");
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
