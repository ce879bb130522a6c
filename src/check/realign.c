/* Looks behind a set-up difference: runs the test again as the reference's job. */
#include <math.h>

#include "align/weights/align.h"
#include "check/aligned_verdict.h"
#include "check/check.h"
#include "judge/loss.h"

typedef struct {
    sc_launcher *launcher;
    const sc_baseline *first_baseline;
    sc_baseline baseline; /* for the rerun */
    sc_test_run *test;
    sc_pinning pins;
    sc_verdict *best;
    double runner_up;
} realignment;

static sc_status save_pins(const realignment *r, const char *name, const sc_pinning *pins, const char **path,
                           sc_error *err) {
    sc_arena *arena = r->launcher->arena;
    *path = sc_path_join(arena, r->launcher->workspace->own, sc_format(arena, "%s.pins.json", name));
    return sc_file_write(*path, pins->text, strlen(pins->text), 0666, err);
}

static bool needs_new_baseline(const realignment *r) {
    return r->test->follow_up.dropout_off || r->test->follow_up.unseeded || r->pins.source_padding;
}

static sc_status record_baseline(realignment *r, sc_error *err) {
    const sc_baseline *first = r->first_baseline;
    const char *suffix = sc_format(r->launcher->arena, "-for-%s", r->test->name);
    /* Without dropout, a generator that also draws the data would draw other data. */
    bool repeat = r->test->follow_up.unseeded || r->pins.pinned & SC_PIN_BATCHES;
    sc_pinning pins = sc_pin_reference(r->launcher->arena, first->trace, r->test->trace, repeat);
    sc_plan plan = first->plan;
    plan.dropout_off = r->test->follow_up.dropout_off;
    r->pins.labels_unseen |= pins.labels_unseen;
    if (pins.pinned) SC_TRY(save_pins(r, suffix + 1, &pins, &plan.pins, err));
    r->launcher->planned += 1 + (int)first->twins.count;
    return sc_baseline_record(r->launcher, suffix, first->command, plan, (int)first->twins.count,
                              &r->baseline, err);
}

static sc_status rerun(realignment *r, const sc_pinning *pins, unsigned fusions, sc_error *err) {
    sc_arena *arena = r->launcher->arena;
    sc_test_run again = {
        .name = sc_format(arena, "%s-pinned%.0u", r->test->name, fusions),
        .command = r->test->command,
        .role = sc_format(arena, "%s, pinned%s", r->test->role, fusions ? " with another fused layout" : "")};
    SC_TRY(save_pins(r, again.name, pins, &again.pins, err));
    r->launcher->planned++;
    SC_TRY(sc_test_launch(r->launcher, &r->baseline, &again, err));
    sc_verdict *worse = again.verdict;
    if (!r->best || sc_came_nearer(again.verdict, r->best)) {
        worse = r->best;
        r->best = again.verdict;
    }
    /* A layout that differs only further on fails in the same way, and is no rival. */
    if (worse && worse->answer == SC_BUG && sc_layout_may_be_wrong(r->best) &&
        worse->findings.items[0].error != r->best->findings.items[0].error)
        r->runner_up = fmin(r->runner_up, worse->findings.items[0].error);
    sc_verdict_free(worse);
    return SC_OK;
}

static sc_status try_layouts(realignment *r, sc_error *err) {
    if (needs_new_baseline(r)) SC_TRY(record_baseline(r, err));
    if (r->pins.pinned & SC_PIN_BATCHES) r->baseline.unpinned = r->test->trace;
    SC_TRY(rerun(r, &r->pins, 0, err));
    const char *tried[SC_FUSION_CHOICES] = {r->pins.text};
    for (unsigned fusions = 1; fusions < SC_FUSION_CHOICES && r->pins.ambiguous & SC_AMBIGUOUS_FUSION &&
                               sc_layout_may_be_wrong(r->best);
         fusions++) {
        sc_pinning pins =
            sc_pin_test(r->launcher->arena, r->first_baseline->trace, r->test->trace, SC_PIN_ALL, fusions);
        bool known = false;
        for (unsigned earlier = 0; earlier < fusions; earlier++) known |= sc_equal(tried[earlier], pins.text);
        tried[fusions] = pins.text;
        if (!known) SC_TRY(rerun(r, &pins, fusions, err));
    }
    return SC_OK;
}

static double first_gap(const sc_verdict *verdict) {
    return verdict->curve.count ? verdict->curve.items[0].test_loss - verdict->curve.items[0].ref_loss : NAN;
}

/* The first loss gap with only some causes pinned, from a launch of one step. */
static sc_status measure_gap(const realignment *r, unsigned pinned, double *gap, sc_error *err) {
    sc_arena *arena = r->launcher->arena;
    const sc_curve_point *before = r->test->verdict->curve.items;
    const char *name = sc_format(arena, "%s-share%u", r->test->name, pinned);
    sc_pinning pins = sc_pin_test(arena, r->first_baseline->trace, r->test->trace, pinned, 0);
    sc_plan plan = r->first_baseline->plan;
    sc_trace *trace = NULL;
    plan.steps = 1;
    SC_TRY(save_pins(r, name, &pins, &plan.pins, err));
    r->launcher->planned++;
    SC_TRY(
        sc_launch(r->launcher, name, "one step, for a cause's share", r->test->command, plan, &trace, err));
    *gap = sc_loss_of(trace, 1, NULL).mean * before->test_loss / sc_loss_of(r->test->trace, 1, NULL).mean -
           before->ref_loss;
    return SC_OK;
}

/* Removes one cause at a time. The last needs no launch of its own: the rerun removed them all. */
static sc_status share_out(realignment *r, sc_error *err) {
    static const char *const causes[] = {"init_by_layout", "data_order", "hidden_default", "vocab_padding",
                                         "dropout_streams"};
    unsigned left = r->pins.pinned | (r->pins.source_padding ? SC_PIN_PADDING : 0) |
                    (r->test->follow_up.dropout_off ? SC_PIN_ALL + 1 : 0),
             pinned = 0;
    if (!r->pins.loss_settings) left &= ~(unsigned)SC_PIN_SETTINGS;
    double gap = first_gap(r->test->verdict), last = first_gap(r->best);
    if (!isfinite(gap) || !isfinite(last)) return SC_OK;
    for (unsigned bit = 0; left; bit++) {
        if (!(left >> bit & 1)) continue;
        double after = last;
        left &= ~(1U << bit);
        pinned |= 1U << bit;
        if (left) SC_TRY(measure_gap(r, pinned, &after, err));
        SC_PUSH(&r->best->arena, &r->best->shares, (sc_share){causes[bit], gap - after});
        gap = after;
    }
    SC_PUSH(&r->best->arena, &r->best->shares,
            (sc_share){r->best->answer == SC_ROUNDING ? "reduction_order" : "unexplained", gap});
    return SC_OK;
}

sc_status sc_realign(sc_launcher *launcher, const sc_baseline *baseline, sc_test_run *test, sc_error *err) {
    realignment r = {launcher,
                     baseline,
                     *baseline,
                     test,
                     sc_pin_test(launcher->arena, baseline->trace, test->trace, SC_PIN_ALL, 0),
                     .runner_up = NAN};
    const char *evidence = test->verdict->evidence;
    if (test->follow_up.other_start) {
        test->verdict->after_alignment = sc_verdict_unaligned(
            evidence, "pinning needs the reference's starting weights, and its trace has only their outlines",
            "give `--ref` the reference's command, or record it with `--trace sketch+weights`");
        return SC_OK;
    }
    if (!r.pins.pinned && !needs_new_baseline(&r)) {
        test->verdict->after_alignment =
            sc_verdict_unaligned(evidence, "this difference cannot be pinned, so a bug could hide behind it",
                                 "remove it in the programs themselves, and check again");
        return SC_OK;
    }
    if (needs_new_baseline(&r) && !baseline->command) {
        test->verdict->after_alignment =
            sc_verdict_unaligned(evidence, "pinning must run the reference again, and it is a stored trace",
                                 "give `--ref` the reference's command");
        return SC_OK;
    }
    sc_error failure;
    sc_status status = try_layouts(&r, &failure);
    if (status == SC_OK) status = share_out(&r, &failure);
    if (r.best) sc_verdict_attach(test->verdict, r.best, &r.pins, test->follow_up.dropout_off, r.runner_up);
    if (status == SC_ERR_COMMAND) { /* the first verdict stands */
        const char *why = sc_format(launcher->arena, "a pinned run did not finish: %s", failure.message);
        if (r.best)
            sc_verdict_note(r.best, "%s", why);
        else
            test->verdict->after_alignment = sc_verdict_unaligned(
                evidence, why, "remove the set-up difference in the programs themselves, and check again");
        return SC_OK;
    }
    if (status != SC_OK && err) *err = failure;
    return status;
}
