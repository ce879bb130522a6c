#include "check/rounds.h"

/* Whether the answer so far stands by itself. A twin of the test, for one, may still excuse a bug. */
static bool only_refines(const sc_rounds *rounds, const sc_request *next) {
    if (next->twin || next->purpose < SC_ROUND_CLOSER || next->fusions || next->purpose == SC_ROUND_SHAKEN ||
        next->purpose == SC_ROUND_ONE_PART)
        return false;
    if (next->purpose == SC_ROUND_PINNED_CLOSER) return true;
    if (next->purpose == SC_ROUND_SHARE)
        return rounds->items[rounds->count - 1].request.purpose != SC_ROUND_SHARE;
    sc_answer answer = sc_results_of(rounds).unpinned->verdict->answer;
    return answer == SC_BUG || (answer == SC_SETUP && next->purpose == SC_ROUND_PINNED);
}

/* Concluding changes verdicts, so this concludes copies. They last only as long as the rounds' own. */
static sc_verdict *conclude_so_far(const sc_rounds *rounds) {
    sc_rounds copy = *rounds;
    copy.items = SC_COPY(rounds->arena, rounds->items, rounds->count);
    copy.failure = "this is the answer so far: the launches that refine it have not finished";
    SC_EACH (sc_round, round, &copy) round->verdict = sc_verdict_borrow(round->verdict);
    sc_verdict *verdict = sc_conclude(&copy);
    SC_EACH (sc_round, round, &copy) sc_verdict_free(round->verdict);
    return verdict;
}

static sc_status run_series(sc_rounds *rounds, sc_round_runner run, void *context, sc_verdict **out,
                            sc_error *err) {
    sc_status status = SC_OK;
    sc_error failure;
    sc_verdict *so_far = NULL;
    SC_VEC(sc_verdict *) spent = {0};
    for (sc_round round; status == SC_OK && (round = (sc_round){sc_next_request(rounds)}).request.purpose;) {
        if (rounds->tell && only_refines(rounds, &round.request)) {
            sc_verdict_free(so_far);
            rounds->tell(context, so_far = conclude_so_far(rounds));
        }
        status = run(context, rounds->command, &round, &failure);
        if (status == SC_OK) {
            if (round.request.twin && rounds->count) {
                SC_PUSH(rounds->arena, &spent, rounds->items[rounds->count - 1].verdict);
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
    SC_EACH (sc_round, round, rounds) SC_PUSH(rounds->arena, &spent, round->verdict);
    if (status == SC_ERR_INTERRUPTED && so_far) {
        SC_EACH (sc_verdict *, verdict, &spent) sc_verdict_free_with(&so_far->arena, *verdict);
        *out = so_far;
        return SC_OK;
    }
    if (status != SC_OK && err) *err = failure;
    rounds->told = so_far;
    sc_verdict_free(so_far);
    SC_EACH (sc_verdict *, verdict, &spent) sc_verdict_free(*verdict);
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
        if (status == SC_ERR_INTERRUPTED ? rounds->told : status != SC_ERR_MEMORY) return SC_OK;
    }
    if (status != SC_OK && err) *err = failure;
    return status;
}
