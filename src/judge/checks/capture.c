/* Did the capture see and steer what it should? */
#include "judge/checks/check.h"

sc_outcome sc_check_capture(const sc_facts *facts, sc_findings *out) {
    const sc_trace *const traces[] = {facts->ref, facts->test};
    for (size_t i = 0; i < SC_COUNT(traces); i++) {
        SC_EACH (const char *, note, &traces[i]->notes) SC_NOTE_THAT(out, "%s", *note);
        SC_EACH (const char *, doubt, &traces[i]->doubts)
            sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_GRAD, "%s", *doubt)->next =
                "see docs/support.md for what can be captured";
    }
    return sc_outcome_of(out);
}
