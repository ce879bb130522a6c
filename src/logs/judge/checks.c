/* The checks on two logs. Each reads the facts and adds findings; sc_decide() alone gives the answer. */
#include <inttypes.h>
#include <string.h>

#include "base/text.h"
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
    if (!needs_settings)
        return "give a healthy run as a yardstick with `--baseline LOG`, or run " SC_CHECK_COMMAND;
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

static void check_enough_losses(const sc_log_facts *facts, sc_findings *out) {
    const sc_log_series *series = &facts->series;
    if (series->losses > 1 || !nothing_differs(facts)) return;
    const char *what = "no step has a loss in both logs: the steps were skipped";
    if (series->means_apart)
        what = "the logged losses are means over different steps, so none could be compared";
    if (series->losses) what = "only one loss could be compared, so no update was tested";
    sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, series->points[0].step, SC_PHASE_LOSS, "%s",
            what)
        ->next = "log every step of both runs, for at least three steps that are not skipped";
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
    } else if (sc_pair_finite(norm) && fabs(norm->test - norm->ref) + norm->slack < FP32_NORM * norm->ref) {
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
        check_settings, check_values, check_crashes, check_enough_losses, check_assumed_precision};
    for (size_t i = 0; i < SC_COUNT(checks); i++) checks[i](facts, out);
}
