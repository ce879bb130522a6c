#include "check/rounds.h"

sc_status sc_run_rounds(sc_rounds *rounds, sc_round_runner run, void *context, sc_verdict **out,
                        sc_error *err) {
    sc_status status = SC_OK;
    sc_error failure;
    for (sc_round round; status == SC_OK && (round = (sc_round){sc_next_request(rounds)}).request.purpose;) {
        status = run(context, rounds->command, &round, &failure);
        if (status == SC_OK) {
            if (round.request.twin) {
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
