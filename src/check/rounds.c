#include "check/rounds.h"

static sc_status run_series(sc_rounds *rounds, sc_round_runner run, void *context, sc_verdict **out,
                            sc_error *err) {
    sc_status status = SC_OK;
    sc_error failure;
    for (sc_round round; status == SC_OK && (round = (sc_round){sc_next_request(rounds)}).request.purpose;) {
        status = run(context, rounds->command, &round, &failure);
        if (status == SC_OK) {
            if (round.request.twin && rounds->count) {
                sc_verdict_free(rounds->items[rounds->count - 1].verdict);
                rounds->items[rounds->count - 1].verdict = NULL;
            }
            SC_PUSH(rounds->arena, rounds, round);
        } else if (rounds->count && status != SC_ERR_INTERRUPTED && status != SC_ERR_MEMORY) {
            rounds->failure =
                sc_format(rounds->arena, "%s did not finish: %s",
                          round.request.pins.text ? "a pinned run" : "a further launch", failure.message);
            status = SC_OK;
        }
    }
    if (status == SC_OK) *out = sc_conclude(rounds);
    if (status != SC_OK && err) *err = failure;
    SC_EACH (sc_round, round, rounds) sc_verdict_free(round->verdict);
    return status;
}

sc_status sc_run_rounds(sc_rounds *rounds, sc_round_runner run, void *context, sc_verdict **out,
                        sc_error *err) {
    sc_error failure;
    sc_rounds second = {rounds->arena, rounds->command, rounds->may_pin, sc_request_in_other_type(rounds)};
    bool lifted = rounds->first.baseline.plan.in_fp32;
    sc_status status = run_series(rounds, run, context, out, &failure);
    if (status == SC_ERR_COMMAND && lifted && second.first.purpose) {
        SC_TRY(run_series(&second, run, context, out, err));
        sc_note_failed_lift(*out, &failure);
        return SC_OK;
    }
    if (status == SC_OK && !lifted && second.first.purpose && rounds->too_wide && !rounds->cannot_lift) {
        sc_verdict *sharper = NULL;
        status = run_series(&second, run, context, &sharper, &failure);
        if (status == SC_OK) *out = sc_conclude_lifted(*out, sharper);
        if (status != SC_OK) sc_note_failed_lift(*out, &failure);
        if (status != SC_ERR_INTERRUPTED && status != SC_ERR_MEMORY) return SC_OK;
    }
    if (status != SC_OK && err) *err = failure;
    return status;
}
