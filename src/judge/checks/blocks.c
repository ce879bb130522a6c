/* With each repeated block run alone, and so far less noise, is every gradient still the reference's? */
#include "judge/blocks.h"
#include "judge/checks/check.h"

sc_outcome sc_check_blocks(const sc_facts *facts, sc_findings *out) {
    if (facts->blocks.why_not)
        SC_NOTE_THAT(out, "the blocks were not tested one by one, so small faults can pass: %s",
                     facts->blocks.why_not);
    if (!facts->blocks.step) return SC_NOT_TESTED;
    const sc_step_facts *at = &facts->at[facts->blocks.step];
    if (!at->wrong_gradients && !at->wrong_factor && !sc_wrong_hand_over(facts, -1)) return SC_PASSED;
    sc_find(out, SC_MISMATCH, SC_KIND_UNEXPLAINED, NULL, facts->blocks.step, SC_PHASE_GRAD,
            "the gradients differ");
    return SC_FAILED;
}
