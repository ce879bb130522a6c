/* Did steering keep the runs together, for as many steps in each? */
#include "judge/checks/check.h"

sc_outcome sc_check_lock_step(const sc_facts *facts, sc_findings *out) {
    if (facts->steering_failed)
        sc_find(
            out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, facts->misplaced, 1, SC_PHASE_INIT,
            "while the test ran it could not tell where this weight lies, so the runs were not in lock step")
            ->next = facts->test->stir ? "record all runs again with `--no-thorough`"
                                       : "give this weight starting values that are not all equal";
    SC_EACH (const sc_whole, whole,
             &facts->reference->wholes) /* from other weights, the pinned rerun's may fit */
        if (facts->same_start && !facts->starts[whole->index].sketches_fit)
            sc_find(
                out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, whole->name, 1, SC_PHASE_INIT,
                "the test's pieces do not make up exactly this weight, so their sketches cannot be compared")
                ->next = "record all runs with `--trace full`";
    bool first_is_enough = facts->steps && !facts->steered;
    if (facts->ref->steps != facts->test->steps && !first_is_enough)
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, facts->steps + 1, SC_PHASE_UPDATE,
                "the reference took %d optimizer steps and the test %d", facts->ref->steps,
                facts->test->steps)
            ->next = "let both programs take as many steps as `--steps` asks for";
    return sc_outcome_of(out);
}
