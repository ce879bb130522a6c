/* The summary, evidence lines, notes and curve of a verdict from logs. */
#include <inttypes.h>

#include "logs/judge/facts.h"

static const char *precision_source(const sc_log_facts *logs) {
    if (logs->limits.given) return "as given";
    if (logs->limits.assumed) return "assumed";
    return sc_precision_of(logs->series.ref) || sc_precision_of(logs->series.test)
               ? "from the logs"
               : "since the values are bf16 numbers";
}

static void add_overview(sc_verdict *verdict, const sc_log_facts *logs) {
    const sc_log_series *series = &logs->series;
    const sc_log *ref = series->ref, *test = series->test;
    const char *formats = sc_equal(ref->format, test->format) && sc_equal(ref->loss_name, test->loss_name)
                              ? sc_format(&verdict->arena, "%s, `%s`", ref->format, ref->loss_name)
                              : sc_format(&verdict->arena, "%s, `%s` against %s, `%s`", ref->format,
                                          ref->loss_name, test->format, test->loss_name);
    sc_verdict_fact(verdict, "compared", "%zu step%s from %" PRId64 " to %" PRId64 " (%s); %s, %s",
                    series->count, series->count == 1 ? "" : "s", series->points[0].step,
                    series->points[series->count - 1].step, formats, logs->limits.precision->name,
                    precision_source(logs));
    sc_text others = {.arena = logs->arena};
    SC_EACH (const sc_log_series, other, &logs->others)
        sc_text_printf(&others, "%s`%s`", others.size ? ", " : "", sc_log_part_name(other->ref));
    if (others.size && series->norms) sc_text_printf(&others, ", `%s`", ref->norm_name);
    if (others.size) sc_verdict_fact(verdict, "and also", "%s", others.data);
    if (logs->limits.baselines)
        sc_verdict_fact(verdict, "baselines", "%zu healthy run%s, up to step %" PRId64,
                        logs->limits.baselines, logs->limits.baselines == 1 ? "" : "s",
                        logs->limits.baseline_age + series->points[0].step - series->points[0].age);
    if (logs->layout) sc_verdict_fact(verdict, "layout", "%s", logs->layout);
}

static void add_first_values(sc_verdict *verdict, const sc_log_facts *logs) {
    const sc_log_series *series = &logs->series;
    const sc_log_point *first = sc_first_loss(series);
    if (first) {
        sc_text line = {.arena = &verdict->arena};
        sc_text_printf(&line, "%.7g against the reference's %.7g at step %" PRId64 ": gap %+.1e",
                       first->loss.test, first->loss.ref, first->step, first->loss.test - first->loss.ref);
        if (first->age == 1)
            sc_text_printf(&line, ", limit %.1e", sc_loss_limit(&logs->limits, 1) + first->loss.slack);
        sc_verdict_fact(verdict, "first loss", "%s", line.data);
    }
    for (const sc_log_point *point = series->points; point < series->points + series->count; point++) {
        const sc_log_pair *norm = &point->norm;
        if (!sc_pair_finite(norm)) continue;
        sc_text line = {.arena = &verdict->arena};
        sc_text_printf(&line, "%.7g against the reference's %.7g at step %" PRId64, norm->test, norm->ref,
                       point->step);
        if (norm->ref > 0) sc_text_printf(&line, ": gap %+.3f%%", 100 * (norm->test / norm->ref - 1));
        if (norm->ref > 0 && point->age == 1)
            sc_text_printf(&line, ", limit %.2g%%",
                           100 * (sc_norm_limit(&logs->limits, 1) + norm->slack / norm->ref));
        sc_verdict_fact(verdict, "first norm", "%s", line.data);
        break;
    }
    if (!isnan(logs->padding_gap))
        sc_verdict_fact(verdict, "padding",
                        "the extra rows alone move the first loss by %+.6f, the logarithm of the ratio of "
                        "sizes; a larger embedding also shifts every random weight drawn after it",
                        logs->padding_gap);
}

static void add_course(sc_verdict *verdict, const sc_log_series *series) {
    const sc_log_point *widest = NULL, *first = sc_first_loss(series);
    size_t above = 0, below = 0;
    for (const sc_log_point *point = series->points; point < series->points + series->count; point++) {
        if (!sc_pair_finite(&point->loss)) continue;
        double gap = point->loss.test - point->loss.ref;
        if (!widest || fabs(gap) > fabs(widest->loss.test - widest->loss.ref)) widest = point;
        above += gap > point->loss.slack;
        below += -gap > point->loss.slack;
    }
    if (!first || !widest || series->losses < 2) return;
    double gap = widest->loss.test - widest->loss.ref;
    if (above + below == 0) {
        sc_verdict_fact(verdict, "course",
                        gap == 0 ? "every loss is equal as printed"
                                 : "every loss is equal but for its last digit");
        return;
    }
    const char *shape = "";
    bool grew = fabs(gap) > FLOAT_NOISE * fabs(widest->loss.ref) &&
                fabs(gap) > CLEARLY * (fabs(first->loss.test - first->loss.ref) + first->loss.slack);
    if (above + below >= RECENT && (double)SC_MAX(above, below) > ONE_WAY * (double)(above + below))
        shape = ": it leans one way";
    else if (above + below >= RECENT && grew && verdict->answer == SC_ROUNDING)
        shape = ": chaos, in which training amplifies rounding";
    sc_verdict_fact(verdict, "course",
                    "the widest loss gap is %+.2g, at step %" PRId64
                    "; the test is higher at %zu steps and lower at %zu%s",
                    gap, widest->step, above, below, shape);
}

static void add_notes(sc_verdict *verdict, const sc_log_facts *logs) {
    const sc_log_series *series = &logs->series;
    const sc_log_point *first = sc_first_loss(series);
    double ratio = sc_norm_ratio(series);
    if (verdict->answer == SC_SETUP && (ratio > REDRAWN_NORM || ratio < 1 / REDRAWN_NORM))
        sc_verdict_note(verdict,
                        "the gradient norm is about %.3g times the reference's, which is more than other "
                        "random weights explain: a bug may hide behind the set-up",
                        ratio);
    else if (verdict->answer == SC_SETUP)
        sc_verdict_note(verdict, "a set-up difference can hide a bug: compare again without it, or let "
                                 "`shardcheck check` look behind it");
    sc_text left_out = {.arena = logs->arena};
    SC_EACH (const char *, name, &logs->left_out)
        sc_text_printf(&left_out, "%s`%s`", left_out.size ? ", " : "", *name);
    if (left_out.size)
        sc_verdict_note(verdict, "not compared, being in one log only, at other steps or always 0: %s",
                        left_out.data);
    const char *unread = verdict->answer == SC_ROUNDING ? sc_unread_that_differ(logs) : NULL;
    if (unread)
        sc_verdict_note(verdict, "not compared, being no loss or norm, but over %g%% apart: %s",
                        100 * UNREAD_GAP, unread);
    if (series->zero_losses)
        sc_verdict_note(verdict, "the losses are 0 or -1 in both runs, which shows nothing");
    if (series->ref_norm_zero || series->test_norm_zero)
        sc_verdict_note(verdict, "the %s's gradient norm is always 0, so it was not compared",
                        series->test_norm_zero ? "test" : "reference");
    else if (!series->norms && first)
        sc_verdict_note(
            verdict,
            "no gradient norm was compared; a factor on all gradients hardly moves the loss under Adam");
    if (first && first->age > 1)
        sc_verdict_note(verdict, "the first step is not in both logs, and it carries the most evidence");
    if (first && first->loss.slack > logs->limits.loss)
        sc_verdict_note(verdict, "the losses are logged only to %.1e, so smaller gaps cannot be seen",
                        (double)first->loss.slack);
    if (series->means_apart)
        sc_verdict_note(verdict,
                        "%zu losses are means over different steps in each log, and were not compared",
                        series->means_apart);
    if (series->shift)
        sc_verdict_note(verdict, "the %s counts its steps from 0 and the other from 1%s",
                        series->shift > 0 ? "test" : "reference",
                        series->shift_guessed ? ", to judge by the values" : "");
    if (series->ref_skips || series->test_skips)
        sc_verdict_note(verdict, "the reference skipped %" PRId64 " steps and the test %" PRId64,
                        series->ref_skips, series->test_skips);
    if (logs->unknown_differences && verdict->answer != SC_INCONCLUSIVE)
        sc_verdict_note(
            verdict,
            "settings that differ and that shardcheck does not know: %zu (not shown: they can hold secrets)",
            logs->unknown_differences);
    if (series->count < series->ref->steps.count || series->count < series->test->steps.count)
        sc_verdict_note(verdict,
                        "the reference has %zu steps and the test %zu; only those in both were compared",
                        series->ref->steps.count, series->test->steps.count);
    SC_EACH (const char *, note, &series->ref->notes) sc_verdict_note(verdict, "reference: %s", *note);
    SC_EACH (const char *, note, &series->test->notes) sc_verdict_note(verdict, "test: %s", *note);
}

static void add_curve(sc_verdict *verdict, const sc_log_series *series) {
    verdict->curve.items = SC_NEW(&verdict->arena, sc_curve_point, verdict->curve.capacity = series->count);
    for (const sc_log_point *p = series->points; p < series->points + series->count; p++)
        verdict->curve.items[verdict->curve.count++] =
            (sc_curve_point){p->step, p->loss.ref, p->loss.test, p->norm.ref, p->norm.test};
}

static void sum_up_rounding(sc_verdict *verdict, const sc_log_facts *logs) {
    const sc_log_limits *limits = &logs->limits;
    const char *what = logs->series.zero_losses ? "gradient norms"
                       : logs->series.norms     ? "losses and gradient norms"
                                                : "losses";
    const char *assumed = limits->assumed ? " (the precision is assumed)" : "";
    const char *rounding = sc_format(logs->arena, "%s rounding explains%s", limits->precision->name, assumed);
    verdict->summary = sc_format(logs->arena, "the logged %s of %zu steps differ by no more than %s", what,
                                 logs->series.zero_losses ? logs->series.norms : logs->series.losses,
                                 limits->baselines ? "the baselines do" : rounding);
    verdict->next =
        "most silent bugs do not show in a loss; to compare every gradient, run " SC_CHECK_COMMAND;
}

void sc_add_log_evidence(sc_verdict *verdict, const sc_log_facts *logs) {
    if (verdict->findings.count) verdict->summary = verdict->findings.items[0].what;
    if (verdict->answer == SC_ROUNDING) sum_up_rounding(verdict, logs);
    SC_EACH (const sc_log_difference, symptom, &logs->symptoms)
        if (sc_is_explained(logs, symptom) &&
            (symptom->onset > sc_onset(1, false) || isnan(symptom->finding.error)))
            sc_verdict_fact(verdict, "effect", "%s", symptom->finding.what);
    add_first_values(verdict, logs);
    add_course(verdict, &logs->series);
    add_overview(verdict, logs);
    add_notes(verdict, logs);
    add_curve(verdict, &logs->series);
}
