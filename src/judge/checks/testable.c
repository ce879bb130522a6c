/* A gradient that is zero throughout, or mostly noise, tests nothing. Are enough of them left? */
#include "judge/checks/check.h"

enum { NAMES_SHOWN = 3 };

/* Gradients that ignore the scale of a loss that we made tiny may be nothing but a term that the program adds
 * to them, such as weight decay. */
static bool may_be_swamped(const sc_facts *facts, int step) {
    return sc_trace_step(facts->ref, 0, step)->loss_factor < 1 && step < facts->steps &&
           facts->at[step].clip_acts;
}

/* Of the weights that have a gradient in the last step, which may be that of another optimizer. */
static int count_testable(const sc_facts *facts, int step) {
    int testable = 0;
    for (int whole = 0; whole < facts->wholes; whole++)
        testable +=
            facts->at[step].gradients[whole].testable && facts->at[facts->steps].gradients[whole].diff.count;
    return testable;
}

/* Code that bends large gradients, such as a clamp, acts otherwise on the twin's smaller loss. */
static void check_last_step(const sc_facts *facts, sc_findings *out) {
    int last = facts->steps;
    if (facts->steered && last > 1 && facts->compared_steps == last &&
        2 * count_testable(facts, last) < count_testable(facts, 1))
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, last, SC_PHASE_NORM,
                "once the gradients have their true size, the twin's differ too much to measure rounding; "
                "the earlier steps agree")
            ->next =
            "if the program clamps its gradients, use `torch.nn.utils.clip_grad_value_` or turn that off";
}

sc_outcome sc_check_testable(const sc_facts *facts, sc_findings *out) {
    if (facts->no_gradients) return SC_NOT_TESTED;
    int trained = 0, silent = 0;
    sc_text names = {.arena = facts->arena};
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        if (!whole->used || !whole->first->parameter->trainable) continue;
        bool testable = false;
        for (int step = 1; step <= facts->compared_steps; step++)
            testable |= facts->at[step].gradients[whole->index].testable && !may_be_swamped(facts, step);
        if (facts->blocks.step)
            testable |=
                facts->at[facts->blocks.step].gradients[whole->index].testable && !may_be_swamped(facts, 1);
        trained++;
        if (!testable && silent++ < NAMES_SHOWN)
            sc_text_printf(&names, "%s`%s`", names.size ? ", " : "", whole->name);
    }
    if (silent)
        SC_NOTE_THAT(out, "%d of %d gradients are zero or mostly noise, and test nothing: %s%s", silent,
                     trained, names.data, silent > NAMES_SHOWN ? ", ..." : "");
    if (2 * silent >= trained)
        sc_find(out, SC_NOT_COMPARED, SC_KIND_ZERO_GRADIENT, NULL, 1, SC_PHASE_GRAD,
                "most gradients are zero or mostly noise, so their agreement shows nothing");
    else
        check_last_step(facts, out);
    return sc_outcome_of(out);
}
