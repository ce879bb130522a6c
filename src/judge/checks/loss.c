/* Is each step's loss the reference's? */
#include "judge/checks/check.h"

sc_outcome sc_check_loss(const sc_facts *facts, sc_findings *out) {
    bool tested = false;
    for (int step = 1; step <= facts->compared_steps; step++) {
        const sc_step_facts *at = &facts->at[step];
        tested |= at->loss.known;
        if (!at->loss.known)
            SC_NOTE_THAT(out, "no loss was seen in one of the runs, so only the gradients were compared");
        else if (at->loss.wrong)
            sc_find(out, SC_MISMATCH, SC_KIND_UNEXPLAINED, NULL, step, SC_PHASE_LOSS, "the losses differ");
        else if (!at->loss.equal && !at->wrong_gradients && !at->wrong_factor)
            SC_NOTE_THAT(out, SC_OTHER_WEIGHTING);
    }
    return tested ? sc_outcome_of(out) : SC_NOT_TESTED;
}
