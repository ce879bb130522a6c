/* With `--from-step`: did the runs reach the recorded steps, and with the same weights? */
#include "judge/checks/check.h"

static sc_outcome give_up(sc_findings *out, const char *what, const char *next) {
    sc_find(out, SC_VOIDS, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_INIT, "%s", what)->next = next;
    return SC_FAILED;
}

sc_outcome sc_check_lead_in(const sc_facts *facts, sc_findings *out) {
    if (!facts->ref->lead_in) return SC_NOT_TESTED;
    if (!facts->steps)
        return give_up(out, "a program took no optimizer step from there on",
                       "lower `--from-step`, or let both programs train longer");
    /* Weights that have moved differ by rounding at least, and their values no longer say where a piece lies.
     */
    bool same_weights = facts->same_start && !(facts->coverage < 1) && !facts->steering_failed;
    if (same_weights || !(facts->ref->moved || facts->test->moved)) return SC_PASSED;
    if (facts->ref->steer)
        return give_up(out,
                       "a program changed its weights before the recorded steps, outside its optimizer, and "
                       "they now differ",
                       "lower `--from-step` to the step at which it does so");
    return give_up(
        out,
        "the runs trained freely before the recorded steps, so their weights differ, by rounding at least",
        "use `shardcheck check --from-step`, or record both runs with `--steer`");
}
