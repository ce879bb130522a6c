#include "judge/late.h"

#include <inttypes.h>

sc_status sc_check_lead_ins(const sc_runs *runs, sc_error *err) {
    for (size_t i = 0; i <= runs->twin_count; i++) {
        const sc_trace *other = i ? runs->twins[i - 1] : runs->test;
        if (other->lead_in != runs->ref->lead_in)
            return sc_fail(
                err, SC_ERR_USAGE,
                (&(sc_diag){.file = other->folder, .hint = "record all runs with the same `--from-step`"}),
                "this trace begins at step %" PRId64 ", and the reference at step %" PRId64,
                other->lead_in + 1, runs->ref->lead_in + 1);
    }
    return SC_OK;
}

static void withdraw(sc_verdict *verdict, const char *what, const char *next) {
    verdict->answer = SC_INCONCLUSIVE;
    verdict->findings.count = 0;
    verdict->heat_map = NULL;
    sc_find(&verdict->findings, SC_VOIDS, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_INIT, "%s", what)->next =
        next;
}

/* Weights that have moved differ by rounding at least, and their values no longer say where a piece lies. */
static bool drifted_apart(const sc_trial *trial) {
    bool differ = !trial->same_start;
    SC_EACH (const sc_finding, finding, &trial->verdict->findings) differ |= finding->phase == SC_PHASE_INIT;
    return differ && (trial->ref->moved || trial->test->moved);
}

void sc_allow_for_lead_in(sc_trial *trial) {
    sc_verdict *verdict = trial->verdict;
    int64_t lead_in = trial->ref->lead_in;
    if (!lead_in) return;
    if (!trial->steps) {
        withdraw(verdict, "a program took no optimizer step from there on",
                 "lower `--from-step`, or let both programs train longer");
        trial->follow_up = (sc_follow_up){0};
    } else if (drifted_apart(trial) && trial->ref->steer) {
        withdraw(verdict,
                 "a program changed its weights before the recorded steps, outside its optimizer, and they "
                 "now differ",
                 "lower `--from-step` to the step at which it does so");
    } else if (drifted_apart(trial)) {
        withdraw(verdict,
                 "the runs trained freely before the recorded steps, so their weights differ, by rounding at "
                 "least",
                 "use `shardcheck check --from-step`, or record both runs with `--steer`");
    }
    SC_EACH (sc_finding, finding, &verdict->findings) finding->step += lead_in;
    SC_EACH (sc_reading, reading, &verdict->readings) reading->step += lead_in;
    SC_EACH (sc_curve_point, point, &verdict->curve) point->step += lead_in;
    if (verdict->findings.count) verdict->summary = sc_summary_of(&verdict->arena, verdict->findings.items);
    sc_verdict_note(verdict, "nothing before step %" PRId64 " was compared%s", lead_in + 1,
                    trial->ref->steer ? "; until then the weights were held at their starting values" : "");
}
