/* The checks on two logs. Each reads the facts and adds findings; sc_decide() alone gives the answer. */
#include <inttypes.h>
#include <string.h>

#include "logs/judge/facts.h"

static bool explains(const sc_log_difference *cause, const sc_log_difference *symptom) {
    return cause->onset <= symptom->onset && !(cause->redraw && symptom->unmistakable);
}

bool sc_is_explained(const sc_log_facts *facts, const sc_log_difference *symptom) {
    SC_EACH (const sc_log_difference, cause, &facts->causes)
        if (explains(cause, symptom)) return true;
    return false;
}

static void check_settings(const sc_log_facts *facts, sc_findings *out) {
    SC_EACH (const sc_log_difference, cause, &facts->causes) {
        bool acts = !cause->may_be_idle;
        SC_EACH (const sc_log_difference, symptom, &facts->symptoms) acts |= explains(cause, symptom);
        if (acts) SC_PUSH(out->arena, out, cause->finding);
    }
}

/* Why this symptom proves no bug, or NULL. */
static const char *reason_for_doubt(const sc_log_facts *facts, const sc_log_difference *symptom) {
    const sc_log *ref = facts->series.ref, *test = facts->series.test;
    if (symptom->unmistakable) return NULL;
    if (!symptom->needs_settings) return facts->doubt;
    bool own_loss = ref->ranks_differ || test->ranks_differ || ref->one_rank_loss || test->one_rank_loss;
    if (own_loss && symptom->finding.phase == SC_PHASE_LOSS)
        return "the logged loss is one rank's, not the whole batch's";
    return facts->start_doubt ? facts->start_doubt : facts->doubt;
}

static const char *next_step(const sc_log_facts *facts, const sc_finding *finding, bool needs_settings) {
    const sc_log_point *first = sc_first_loss(&facts->series);
    if (finding->effect == SC_PROVES_BUG) return "find the first wrong tensor: " SC_CHECK_COMMAND;
    if (facts->series.ages_unknown || (first && first->age > 1 && finding->step == first->step))
        return "log the step, the loss and the gradient norm at each of the first steps, or "
               "run " SC_CHECK_COMMAND;
    if (!needs_settings) return "give a healthy run with `--baseline LOG`, or run " SC_CHECK_COMMAND;
    return "other weights, data or dropout masks, or one rank's own loss, look the same as a bug "
           "here; " SC_CHECK_COMMAND " tells them apart";
}

static void check_values(const sc_log_facts *facts, sc_findings *out) {
    SC_EACH (const sc_log_difference, symptom, &facts->symptoms) {
        if (sc_is_explained(facts, symptom)) continue;
        sc_finding finding = symptom->finding;
        const char *doubt = reason_for_doubt(facts, symptom);
        if (doubt && (finding.effect == SC_PROVES_BUG || symptom->needs_settings)) {
            finding.effect = SC_NOT_COMPARED;
            finding.what = sc_format(out->arena, "%s, but %s", finding.what, doubt);
        }
        if (!finding.next) finding.next = next_step(facts, &finding, symptom->needs_settings);
        SC_PUSH(out->arena, out, finding);
        if (finding.effect != SC_PROVES_BUG) continue;
        if (!symptom->unmistakable && !(facts->series.ref->all_settings && facts->series.test->all_settings))
            SC_NOTE_THAT(
                out,
                "the logs do not give all settings, so this assumes that both runs were given the same ones");
        if (sc_equal(facts->limits.precision->name, "fp32") && finding.error < TF32_EXCESS * finding.limit)
            SC_NOTE_THAT(out, "this assumes that TF32 was off; if it was on, pass `--precision tf32`");
    }
}

static bool crashed_first(const sc_log_series *series, const sc_log *log) {
    int64_t ahead = sc_last_step(series->test) + series->shift - sc_last_step(series->ref);
    return log->crash && !log->stopped && (log == series->ref ? ahead > 0 : ahead < 0);
}

/* Programs that check for NaN stop before they log it. */
static void check_crashes(const sc_log_facts *facts, sc_findings *out) {
    const sc_log *logs[] = {facts->series.test, facts->series.ref};
    int64_t last = facts->series.points[facts->series.count - 1].step;
    for (size_t i = 0; i < SC_COUNT(logs); i++) {
        const char *side = i ? "reference" : "test", *crash = logs[i]->crash;
        if (crash && !crashed_first(&facts->series, logs[i]))
            SC_NOTE_THAT(out, "the %s ends with: %s", side, crash);
        if (!crash || !crashed_first(&facts->series, logs[i])) continue;
        bool nan = strstr(crash, "NaN") || strstr(crash, " nan") || strstr(crash, " Inf ");
        sc_finding *found = sc_find(out, nan && !facts->causes.count ? SC_PROVES_BUG : SC_NOT_COMPARED,
                                    SC_KIND_UNEXPLAINED, NULL, last, SC_PHASE_UPDATE,
                                    "the %s crashed after step %" PRId64 ": %s", side, last, crash);
        found->next = nan ? next_step(facts, found, false) : "fix that error, and run the job again";
    }
}

static bool nothing_differs(const sc_log_facts *facts) {
    SC_EACH (const sc_log_difference, cause, &facts->causes)
        if (!cause->may_be_idle) return false;
    const sc_log_series *series = &facts->series;
    return !facts->symptoms.count && !crashed_first(series, series->ref) &&
           !crashed_first(series, series->test);
}

static void check_enough_values(const sc_log_facts *facts, sc_findings *out) {
    const sc_log_series *series = &facts->series;
    if (series->losses > 1 || (series->zero_losses && series->norms > 1) || !nothing_differs(facts)) return;
    const char *what = "no step has a loss in both logs: the steps were skipped";
    if (series->means_apart)
        what = "the logged losses are means over different steps, so none could be compared";
    if (series->losses) what = "only one loss could be compared, so no update was tested";
    if (series->zero_losses)
        what = "the losses are 0 or -1 in both runs and the gradient norms could not be compared, so nothing "
               "was tested";
    sc_finding *found = sc_find(out, SC_NOT_COMPARED, SC_KIND_TOO_LITTLE_COMPARED, NULL,
                                series->points[0].step, SC_PHASE_LOSS, "%s", what);
    if (series->zero_losses) found->next = "log the gradient norm in both runs, or run " SC_CHECK_COMMAND;
}

static void check_two_columns(const sc_log_facts *facts, sc_findings *out) {
    const sc_log *log = facts->series.ref;
    if (!facts->series.one_run || !sc_equal(log->loss_name, facts->series.test->loss_name)) return;
    sc_text others = {.arena = out->arena};
    SC_EACH (sc_log *, other, &log->others)
        if ((*other)->part != SC_LOG_OTHER_NORM)
            sc_text_printf(&others, "%s`%s`", others.size ? ", " : "; it also has ", (*other)->loss_name);
    sc_find(out, SC_VOIDS, SC_KIND_TOO_LITTLE_COMPARED, NULL, facts->series.points[0].step, SC_PHASE_LOSS,
            "both logs are the same file, so `%s` would be compared with itself%s", log->loss_name,
            sc_text_string(&others))
        ->next = "give the other run's log, or name each run's column: `--loss-key REF --loss-key TEST`";
}

static bool has_value_at(const sc_log *log, int64_t step, int flag) {
    SC_EACH (const sc_log_step, each, &log->steps)
        if (each->step >= step) return each->step == step && (each->flags & flag);
    return false;
}

/* A blank counts where the other run has a value, or where the lead's loss never comes back. A killed job's
 * last line may lack its norm. */
static bool report_blanks(const sc_log_series *series, bool in_test, bool norms, sc_findings *out) {
    const sc_log *log = in_test ? series->test : series->ref, *other = in_test ? series->ref : series->test;
    sc_log_blanks blanks = norms ? log->blank_norms : log->blank_losses;
    if (!blanks.count || (norms && blanks.count == 1 && blanks.to_the_end)) return false;
    int64_t there = blanks.first + (in_test ? series->shift : -series->shift);
    bool ends = !norms && !series->part && blanks.to_the_end && blanks.count > 1;
    if (!ends && !has_value_at(other, there, norms ? SC_STEP_HAS_NORM : SC_STEP_HAS_LOSS)) return false;
    int64_t step = (in_test ? there : blanks.first) + series->origin.from_one;
    sc_find(out, SC_NOT_COMPARED, SC_KIND_VALUE_MISSING, NULL, step, norms ? SC_PHASE_GRAD : SC_PHASE_LOSS,
            "the %s's `%s` is blank or missing at %zu step%s from step %" PRId64
            ", while its log goes on: that may be a NaN",
            in_test ? "test" : "reference", norms ? log->norm_name : log->loss_name, blanks.count,
            blanks.count == 1 ? "" : "s", step);
    return true;
}

static bool report_any_blanks(const sc_log_series *series, sc_findings *out) {
    return report_blanks(series, true, false, out) || report_blanks(series, false, false, out) ||
           report_blanks(series, true, true, out) || report_blanks(series, false, true, out);
}

static void check_blanks(const sc_log_facts *facts, sc_findings *out) {
    if (report_any_blanks(&facts->series, out)) return;
    SC_EACH (const sc_log_series, other, &facts->others)
        if (report_any_blanks(other, out)) return;
    SC_EACH (const char *, name, &facts->left_out)
        if (sc_strings_hold(&facts->series.test->always_blank, *name) !=
            sc_strings_hold(&facts->series.ref->always_blank, *name))
            sc_find(out, SC_NOT_COMPARED, SC_KIND_VALUE_MISSING, NULL, facts->series.points[0].step,
                    SC_PHASE_LOSS, "`%s` is blank at every step of one run, and has values in the other",
                    *name);
}

static void check_steps_were_read(const sc_log_facts *facts, sc_findings *out) {
    const sc_log *log = facts->series.test->steps_doubtful ? facts->series.test : facts->series.ref;
    if (!log->steps_doubtful) return;
    sc_find(out, SC_VOIDS, SC_KIND_TOO_LITTLE_COMPARED, NULL, facts->series.points[0].step, SC_PHASE_LOSS,
            "%zu records of the %s fall on steps that come again, and only %zu were kept: its step may have "
            "been misread",
            log->overwritten, log == facts->series.test ? "test" : "reference", log->steps.count)
        ->next = "name the step with `--step-key NAME`, or cut the log down to one run";
}

/* Where the precision is a guess, say what the other guess would give. */
static void check_assumed_precision(const sc_log_facts *facts, sc_findings *out) {
    if (!facts->limits.assumed || facts->limits.baselines || facts->series.losses < 2 ||
        !nothing_differs(facts))
        return;
    sc_log_facts strict = *facts;
    strict.limits = sc_log_limits_for(&facts->series, sc_precision_named("fp32"));
    sc_find_log_symptoms(&strict);
    const sc_log_pair *norm = &sc_first_loss(&facts->series)->norm;
    if (!strict.symptoms.count) {
        SC_NOTE_THAT(out, "the logs do not give the precision, but they agree within the limits of fp32 too");
    } else if (sc_pair_finite(norm) &&
               fabs(norm->test - norm->ref) + norm->slack < NORMS_OF_FP32 * norm->ref) {
        sc_finding finding = strict.symptoms.items[0].finding;
        finding.effect = SC_NOT_COMPARED;
        finding.what = sc_format(
            out->arena, "%s: too much for fp32 but not for bf16, and the logs do not say which this is",
            finding.what);
        finding.next = "pass `--precision fp32` or `--precision bf16`";
        SC_PUSH(out->arena, out, finding);
    } else {
        SC_NOTE_THAT(out, "the logs do not give the precision, and in fp32 these gaps would be too wide: if "
                          "the runs were fp32, pass `--precision fp32`");
    }
}

void sc_run_log_checks(const sc_log_facts *facts, sc_findings *out) {
    static void (*const checks[])(const sc_log_facts *, sc_findings *) = {
        check_two_columns, check_steps_were_read, check_settings,      check_values,
        check_crashes,     check_blanks,          check_enough_values, check_assumed_precision};
    for (size_t i = 0; i < SC_COUNT(checks); i++) checks[i](facts, out);
}
