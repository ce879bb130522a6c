/* Which round comes next. Nothing here launches or writes. */
#include "align/weights/align.h"
#include "check/rounds.h"
#include "trace/sketches.h"
#include "trace/window.h"

typedef struct {
    sc_arena *arena;
    const sc_rounds *rounds;
    const sc_round *last, *unpinned;
    sc_results results;
} history;

/* The test again, against the baseline that counts. */
static sc_request again(const history *h, sc_purpose purpose, const char *suffix) {
    const sc_request *before = &h->unpinned->request;
    return (sc_request){purpose, .baseline = h->unpinned->baseline,
                        .name = sc_format(h->arena, "%s%s", before->name, suffix), .role = before->role};
}

static const char *in_series(const history *h, const char *suffix) {
    const char *series = h->rounds->first.ref_suffix;
    return sc_format(h->arena, "%s%s", series ? series : "", suffix);
}

static bool ask_twin(const history *h, sc_request *out) {
    *out = h->last->request;
    if (out->twin || out->purpose == SC_ROUND_WEIGHTS || !h->last->asks.test_twin) return false;
    out->why = out->ref_suffix = NULL;
    out->baseline = h->last->baseline;
    out->test = h->last->test;
    return out->twin = true;
}

static bool ask_longer(const history *h, sc_request *out) {
    const sc_round *round = h->unpinned;
    const sc_plan *plan = &round->baseline.plan;
    if (!plan->open_ended || plan->steps >= SC_LONGEST_WINDOW || round->verdict->answer == SC_BUG ||
        SC_MIN(round->baseline.trace->steps, round->test->steps) < plan->steps ||
        (round->request.purpose == SC_ROUND_LONGER && plan->steps < round->request.baseline.plan.steps) ||
        !sc_runs_are_warming_up(round->baseline.trace, round->test))
        return false;
    *out = again(h, SC_ROUND_LONGER, "-longer");
    int steps = (int)SC_MIN(3 * plan->steps, SC_LONGEST_WINDOW);
    out->baseline.plan.steps = steps;
    out->why = sc_format(h->arena, "these steps may be a CUDA graph's warm-up: again, for %d steps", steps);
    out->ref_suffix = in_series(h, sc_format(h->arena, "-%d-steps", steps));
    return true;
}

static bool ask_weights(const history *h, sc_request *out) {
    *out = again(h, SC_ROUND_WEIGHTS, "");
    out->why = "the starting weights are in question: recording the reference again, with them";
    out->ref_suffix = in_series(h, "-weights");
    out->baseline.plan.trace = SC_SKETCH_AND_WEIGHTS;
    out->test = h->unpinned->test;
    return h->unpinned->asks.start_values && out->baseline.command;
}

static bool ask_with_weights(const history *h, sc_request *out) {
    *out = again(h, SC_ROUND_WITH_WEIGHTS, "-weights");
    out->baseline = h->last->baseline;
    return h->last->request.purpose == SC_ROUND_WEIGHTS &&
           (!h->last->verdict || h->last->verdict->answer == SC_INCONCLUSIVE);
}

static bool ask_unstirred(const history *h, sc_request *out) {
    const sc_baseline *before = &h->unpinned->baseline;
    *out = again(h, SC_ROUND_UNSTIRRED, "-unstirred");
    out->why =
        "constant weights could not be moved apart alike in both runs: again, leaving them as they are";
    out->ref_suffix = in_series(h, "-unstirred");
    out->baseline = h->rounds->first.baseline;
    out->baseline.plan.steps = before->plan.steps;
    out->baseline.plan.stir = false;
    if (out->baseline.trace->outlined)
        out->baseline.plan.trace = SC_SKETCH_AND_WEIGHTS; /* placing has failed once */
    return h->unpinned->asks.unstirred && before->plan.stir && before->command;
}

static bool ask_following(const history *h, sc_request *out) {
    *out = again(h, SC_ROUND_FOLLOWING, "-following");
    out->why = "the generated texts part: again, with the test following the reference's tokens";
    out->baseline.plan.follow = true;
    if (h->unpinned->asks.twin_follows && out->baseline.command)
        out->ref_suffix = sc_format(h->arena, "-for-%s", out->name);
    return h->unpinned->asks.follow;
}

/* Makes `out` record the runs of `round` again, whole if there is room, and else where they part. */
static bool look_closer(const history *h, const sc_round *round, sc_request *out) {
    const sc_trace *ref = round->baseline.trace;
    if (!ref->sketched || !round->baseline.command) return false;
    double own = sc_trace_full_bytes(ref), theirs = sc_trace_full_bytes(round->test);
    bool whole =
        SC_MAX(own, theirs) <= SC_CLOSER_LOOK_ALLOWANCE * sc_full_trace_limit() &&
        own * (double)(1 + round->baseline.twins.count) + theirs < SC_USABLE_DISK * h->last->free_bytes;
    out->why = sc_format(h->arena, "the sketches differ: recording again, with %s in full",
                         whole ? "everything" : "that place");
    out->ref_suffix = sc_format(h->arena, "-for-%s", out->name);
    out->baseline.plan.trace = whole ? "full" : ref->outlined ? "sketch" : SC_SKETCH_AND_WEIGHTS;
    if (whole) return true;
    out->baseline.plan.focus = sc_strdup(h->arena, round->asks.ref_focus);
    out->baseline.plan.focus_step = round->asks.focus_step;
    out->focus = sc_strdup(h->arena, round->asks.test_focus ? round->asks.test_focus : "");
    return round->asks.ref_focus && (round->verdict->answer != SC_SETUP || round->asks.same_masks);
}

static bool ask_closer(const history *h, sc_request *out) {
    const sc_round *round = h->unpinned;
    if (round->verdict->answer == SC_ROUNDING || round->asks.too_wide) return false;
    if (round->asks.other_precision && round->verdict->answer == SC_SETUP)
        return false; /* nothing to place yet */
    *out = again(h, SC_ROUND_CLOSER, "-closer");
    return look_closer(h, round, out);
}

static sc_request pinned(const history *h, sc_purpose purpose, const char *suffix, unsigned wanted,
                         unsigned fusions) {
    sc_request request = again(h, purpose, suffix);
    request.role =
        sc_format(h->arena, "%s, pinned%s", request.role, fusions ? " with another fused layout" : "");
    if (h->unpinned->asks.same_prompts) wanted &= ~(unsigned)SC_PIN_BATCHES;
    request.baseline.plan.follow |= h->unpinned->asks.other_choices;
    request.pins = sc_pin_test(h->arena, request.baseline.trace, h->unpinned->test, wanted, fusions);
    request.wanted = wanted;
    request.fusions = fusions;
    return request;
}

static bool pin_all(const history *h, const sc_follow_up *asks, const char *suffix, sc_request *out) {
    *out = pinned(h, SC_ROUND_PINNED, suffix, SC_PIN_ALL & ~(asks->sampled ? SC_PIN_BATCHES : 0U), 0);
    out->trusts_replay = asks->sampled || (asks->noise && asks->replayable);
    out->baseline.plan.replay_draws = asks->sampled || asks->noise;
    if (out->pins.pinned & SC_PIN_BATCHES) out->baseline.unpinned = h->unpinned->test;
    out->baseline.across_precisions = asks->other_precision;
    if (!sc_pins_need_the_reference(asks, &out->pins)) {
        if (out->pins.pinned || out->trusts_replay || asks->other_choices) return true;
        /* The same traces are judged again. */
        out->test = h->unpinned->test;
        out->name = h->unpinned->request.name;
        out->role = h->unpinned->request.role;
        out->focus = h->unpinned->request.focus;
        out->pins = (sc_pinning){0};
        return asks->other_precision;
    }
    /* Without dropout, a generator that also draws the data would draw other data. */
    sc_pinning own = sc_pin_reference(h->arena, out->baseline.trace, h->unpinned->test,
                                      asks->unseeded || out->baseline.unpinned);
    out->ref_suffix =
        sc_format(h->arena, "-for-%s", h->results.first_pinned ? out->name : h->unpinned->request.name);
    out->ref_pins = own.pinned ? own.text : NULL;
    out->baseline.plan.dropout_off = asks->noise && !asks->replayable;
    out->baseline.plan.norms_frozen = asks->norms_frozen;
    out->baseline.plan.host_seeded = asks->host_seeded;
    out->pins.labels_unseen |= own.labels_unseen;
    return out->baseline.command;
}

static bool ask_pinned(const history *h, sc_request *out) {
    const sc_follow_up *asks = &h->unpinned->asks;
    return h->rounds->may_pin && asks->pinned && !asks->other_start && !h->results.came_and_went &&
           pin_all(h, asks, "-pinned", out);
}

static bool ask_without_replay(const history *h, sc_request *out) {
    sc_follow_up asks = h->unpinned->asks;
    asks.replayable = asks.sampled = false;
    if (!h->last->request.trusts_replay || !h->last->asks.pinned || !pin_all(h, &asks, "-quiet", out))
        return false;
    out->why = "the random draws could not all be replayed: again, with the noise switched off";
    return out->replaces_replay = true;
}

static bool ask_other_layout(const history *h, sc_request *out) {
    const sc_round *first = h->results.first_pinned;
    if (!first || !(first->request.pins.ambiguous & SC_AMBIGUOUS_FUSION) ||
        !sc_layout_may_be_wrong(h->results.best_pinned->verdict))
        return false;
    for (unsigned fusions = h->last->request.fusions + 1; fusions < SC_FUSION_CHOICES; fusions++) {
        *out = pinned(h, SC_ROUND_PINNED, sc_format(h->arena, "-pinned%u", fusions), first->request.wanted,
                      fusions);
        out->baseline = first->baseline;
        bool tried = false;
        SC_EACH (const sc_round, round, h->rounds)
            tried |= sc_equal(round->request.pins.text, out->pins.text);
        if (!tried) return true;
    }
    return false;
}

static bool ask_pinned_closer(const history *h, sc_request *out) {
    const sc_round *round = h->results.best_pinned;
    if (!round || round->verdict->answer != SC_BUG) return false;
    *out = (sc_request){SC_ROUND_PINNED_CLOSER,
                        .baseline = round->baseline,
                        .ref_pins = h->results.first_pinned->request.ref_pins,
                        .name = sc_format(h->arena, "%s-closer", round->request.name),
                        .role = round->request.role,
                        .pins = round->request.pins};
    return look_closer(h, round, out);
}

static bool ask_shaken(const history *h, sc_request *out) {
    const sc_round *round = sc_deciding_round(&h->results);
    *out = again(h, SC_ROUND_SHAKEN, "-shaken");
    out->role = "one step of the reference, to see whether it reads its batch's rows together";
    out->baseline = round->baseline;
    out->baseline.plan.shaken = true;
    out->baseline.plan.steps = 1;
    out->baseline.plan.no_bypass = "only its activations are wanted";
    out->pins.text = round->request.ref_pins;
    return h->rounds->may_pin && round->asks.parts && round->baseline.command;
}

static bool ask_one_part(const history *h, sc_request *out) {
    if (!h->last->mixes_rows) return false;
    const sc_follow_up *asks = &h->unpinned->asks;
    *out = again(h, SC_ROUND_ONE_PART, "-part");
    out->why = "it does: again, with one part of each batch for the reference, and for each part of the test";
    out->ref_suffix = sc_format(h->arena, "-for-%s", out->name);
    out->baseline.plan.parts = sc_deciding_round(&h->results)->asks.parts;
    out->baseline.plan.dropout_off = out->baseline.plan.replay_draws = asks->noise;
    out->baseline.plan.host_seeded = asks->host_seeded;
    out->baseline.unpinned = out->to_pin = h->unpinned->test;
    return true;
}

/* Pins one more cause each time. The last needs no launch of its own: the pinned rerun removed them all. */
static bool ask_share(const history *h, sc_request *out) {
    unsigned left = h->results.causes;
    SC_EACH (const sc_round, round, h->rounds)
        if (round->request.purpose == SC_ROUND_SHARE) left &= left - 1;
    left &= left - 1;
    if (!left) return false;
    unsigned wanted = h->results.causes & ~left;
    *out = pinned(h, SC_ROUND_SHARE, sc_format(h->arena, "-share%u", wanted), wanted, 0);
    out->role = "one step, for a cause's share";
    out->baseline.plan.steps = 1;
    out->baseline.plan.no_bypass = "only its loss is wanted";
    return true;
}

sc_request sc_request_in_other_type(const sc_rounds *rounds) {
    sc_request request = rounds->first;
    bool lift = request.baseline.plan.in_fp32 = !request.baseline.plan.in_fp32;
    const char *suffix = lift ? SC_LIFTED : "-narrow";
    request.name = sc_format(rounds->arena, "%s%s", request.name, suffix);
    request.why = lift ? "the limits are too wide: again, with both programs lifted to fp32"
                       : "the test breaks in fp32: again, with both programs in their own types";
    if (request.baseline.command)
        request.ref_suffix = suffix;
    else if (lift && rounds->stored_lifted)
        request.baseline = *rounds->stored_lifted;
    else
        request.purpose = SC_ROUND_NONE;
    return request;
}

sc_request sc_next_request(const sc_rounds *rounds) {
    static const struct {
        bool (*ask)(const history *h, sc_request *out);
        sc_purpose latest; /* the last kind of round that it may follow */
    } reruns[] = {{ask_twin, SC_ROUND_PINNED_CLOSER},     {ask_longer, SC_ROUND_LONGER},
                  {ask_weights, SC_ROUND_LONGER},         {ask_with_weights, SC_ROUND_WEIGHTS},
                  {ask_unstirred, SC_ROUND_WITH_WEIGHTS}, {ask_following, SC_ROUND_UNSTIRRED},
                  {ask_closer, SC_ROUND_FOLLOWING},       {ask_pinned, SC_ROUND_CLOSER},
                  {ask_without_replay, SC_ROUND_PINNED},  {ask_other_layout, SC_ROUND_PINNED},
                  {ask_pinned_closer, SC_ROUND_PINNED},   {ask_shaken, SC_ROUND_PINNED_CLOSER},
                  {ask_one_part, SC_ROUND_SHAKEN},        {ask_share, SC_ROUND_SHARE}};
    if (!rounds->count) return rounds->first;
    sc_results results = sc_results_of(rounds);
    const history h = {rounds->arena, rounds, &rounds->items[rounds->count - 1], results.unpinned, results};
    sc_request request;
    for (size_t i = 0; i < SC_COUNT(reruns) && !rounds->failure; i++)
        if (h.last->request.purpose <= reruns[i].latest && reruns[i].ask(&h, &request)) return request;
    return (sc_request){SC_ROUND_NONE};
}
