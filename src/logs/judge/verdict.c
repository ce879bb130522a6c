/* Weighs what two logs show against what their settings explain. */
#include "logs/judge/verdict.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "logs/judge/facts.h"

static const char check_command[] = "`shardcheck check --ref \"REF COMMAND\" --test \"TEST COMMAND\"`";

static bool explains(const sc_log_cause *cause, const sc_log_sign *sign) {
    return cause->moment <= sign->moment && !(cause->redraw && sign->unmistakable);
}

static bool is_explained(const sc_log_setup *setup, const sc_log_sign *sign) {
    SC_EACH (const sc_log_cause, cause, &setup->causes)
        if (explains(cause, sign)) return true;
    return false;
}

static bool has_effect(const sc_log_cause *cause, const sc_log_signs *signs) {
    SC_EACH (const sc_log_sign, sign, signs)
        if (explains(cause, sign)) return true;
    return !cause->if_parted;
}

/* Why this sign cannot convict, or NULL. */
static const char *reason_for_doubt(const sc_log_case *logs, const sc_log_sign *sign) {
    const sc_log *ref = logs->series.ref, *test = logs->series.test;
    if (sign->unmistakable) return NULL;
    bool own_loss = ref->ranks_differ || test->ranks_differ || ref->one_rank_loss || test->one_rank_loss;
    if (own_loss && sign->finding.phase == SC_PHASE_LOSS && !isnan(sign->finding.error) &&
        sign->needs_settings)
        return "the logged loss is one rank's, not the whole batch's";
    return sign->needs_settings && logs->setup.start_doubt ? logs->setup.start_doubt : logs->setup.doubt;
}

static const char *next_step(sc_arena *arena, const sc_log_case *logs, const sc_log_sign *sign) {
    const sc_log_point *first = sc_first_loss(&logs->series);
    if (sign->finding.answer == SC_BUG)
        return sc_format(arena, "find the first wrong tensor: %s", check_command);
    if (logs->series.ages_unknown || (first && first->age > 1 && sign->finding.step == first->step))
        return sc_format(arena,
                         "log the step, the loss and the gradient norm at each of the first steps, or run %s",
                         check_command);
    if (sign->needs_settings)
        return sc_format(arena,
                         "other weights, data or dropout masks, or one rank's own loss, look the same as a "
                         "bug here; %s tells them apart",
                         check_command);
    return sc_format(arena, "give a healthy run as a yardstick with `--baseline LOG`, or run %s",
                     check_command);
}

static void add_sign(sc_verdict *verdict, const sc_log_case *logs, sc_log_sign sign) {
    const char *doubt = reason_for_doubt(logs, &sign);
    if (doubt && (sign.finding.answer == SC_BUG || sign.needs_settings)) {
        sign.finding.answer = SC_INCONCLUSIVE;
        sign.finding.what = sc_format(&verdict->arena, "%s, but %s", sign.finding.what, doubt);
    }
    if (!sign.finding.next) sign.finding.next = next_step(&verdict->arena, logs, &sign);
    SC_PUSH(&verdict->arena, &verdict->findings, sign.finding);
    if (sign.finding.answer == SC_BUG && !sign.unmistakable &&
        !(logs->series.ref->all_settings && logs->series.test->all_settings))
        sc_verdict_note(
            verdict,
            "the logs do not give all settings, so this assumes that both runs were given the same ones");
    if (sign.finding.answer == SC_BUG && sc_equal(logs->limits.precision->name, "fp32") &&
        sign.finding.error < 100 * sign.finding.limit)
        sc_verdict_note(verdict, "this assumes that TF32 was off; if it was on, pass `--precision tf32`");
}

/* Programs that check for NaN stop before they log it. */
static void add_crash(sc_verdict *verdict, const sc_log_case *logs, const sc_log *log, const sc_log *other) {
    if (!log->crash) return;
    const char *side = log == logs->series.ref ? "reference" : "test";
    const sc_log_point *last = &logs->series.points[logs->series.count - 1];
    int shift = log == logs->series.ref ? -logs->series.shift : logs->series.shift;
    bool ended_first =
        log->steps.items[log->steps.count - 1].step + shift < other->steps.items[other->steps.count - 1].step;
    if (log->stopped || !ended_first) {
        sc_verdict_note(verdict, "the %s ends with: %s", side, log->crash);
        return;
    }
    bool nan = strstr(log->crash, "NaN") || strstr(log->crash, " nan") || strstr(log->crash, " Inf ");
    sc_log_sign sign = sc_log_sign_at(
        &verdict->arena, nan && !logs->setup.causes.count ? SC_BUG : SC_INCONCLUSIVE, SC_KIND_UNEXPLAINED,
        last, SC_PHASE_UPDATE, "the %s crashed after step %" PRId64 ": %s", side, last->step, log->crash);
    sign.finding.next =
        nan ? next_step(&verdict->arena, logs, &sign) : "fix that error, and run the job again";
    SC_PUSH(&verdict->arena, &verdict->findings, sign.finding);
}

static void add_too_little(sc_verdict *verdict, const sc_log_series *series) {
    if (series->losses > 1 || verdict->findings.count) return;
    const char *what = series->losses ? "only one loss could be compared, so no update was tested"
                       : series->means_apart
                           ? "the logged losses are means over different steps, so none could be compared"
                           : "no step has a loss in both logs: the steps were skipped";
    sc_find(&verdict->findings, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, series->points[0].step,
            SC_PHASE_LOSS, "%s", what)
        ->next = "log every step of both runs, for at least three steps that are not skipped";
}

static void put_gravest_first(sc_verdict *verdict) {
    static const sc_answer order[] = {SC_BUG, SC_SETUP, SC_INCONCLUSIVE};
    sc_finding *sorted = SC_NEW(&verdict->arena, sc_finding, verdict->findings.capacity);
    size_t count = 0;
    for (size_t i = 0; i < SC_COUNT(order); i++)
        SC_EACH (const sc_finding, finding, &verdict->findings)
            if (finding->answer == order[i]) sorted[count++] = *finding;
    verdict->findings.items = sorted;
}

static void conclude(sc_verdict *verdict, const sc_log_case *logs) {
    sc_arena *arena = &verdict->arena;
    if (verdict->findings.count) {
        put_gravest_first(verdict);
        verdict->answer = verdict->findings.items[0].answer;
        verdict->summary = verdict->findings.items[0].what;
        return;
    }
    const sc_log_limits *limits = &logs->limits;
    verdict->answer = SC_ROUNDING;
    const char *yardstick = limits->baselines
                                ? "the baselines do"
                                : sc_format(arena, "%s rounding explains%s", limits->precision->name,
                                            limits->assumed ? " (the precision is assumed)" : "");
    verdict->summary = sc_format(arena, "the logged %s of %zu steps differ by no more than %s",
                                 logs->series.norms ? "losses and gradient norms" : "losses",
                                 logs->series.losses, yardstick);
    verdict->next = sc_format(
        arena, "most silent bugs do not show in a loss; to compare every gradient, run %s", check_command);
}

static sc_status add_baselines(sc_verdict *verdict, sc_log_case *logs, const sc_log_judging *how,
                               sc_error *err) {
    for (size_t i = 0; i < how->baseline_count; i++) {
        sc_log_series healthy;
        size_t before = logs->limits.baselines;
        SC_TRY(sc_log_align(&verdict->arena, logs->series.ref, how->baselines[i], &healthy, err));
        sc_log_limits_add_baseline(&logs->limits, &healthy);
        if (logs->limits.baselines == before)
            sc_verdict_note(verdict,
                            "the baseline `%s` equals the reference, so it measures no noise: give a healthy "
                            "run in another layout",
                            how->baselines[i]->path);
    }
    return SC_OK;
}

/* Two layouts in a narrow type give gradient norms that differ from the fourth digit on. */
static bool starts_like_fp32(const sc_log_series *series) {
    const sc_log_point *first = sc_first_loss(series);
    if (!first || !sc_pair_finite(&first->norm)) return false;
    return fabs(first->norm.test - first->norm.ref) + first->norm.slack < 3e-6 * first->norm.ref;
}

/* Where the precision is a guess, say what the other guess would give. */
static void weigh_assumed_precision(sc_verdict *verdict, const sc_log_case *logs) {
    if (!logs->limits.assumed || verdict->findings.count || logs->limits.baselines) return;
    sc_log_limits strict = sc_log_limits_for(&logs->series, sc_precision_named("fp32"));
    sc_log_signs signs = sc_find_log_signs(&verdict->arena, &logs->series, &strict);
    if (!signs.count) {
        sc_verdict_note(verdict,
                        "the logs do not give the precision, but they agree within the limits of fp32 too");
    } else if (starts_like_fp32(&logs->series)) {
        sc_finding finding = signs.items[0].finding;
        finding.answer = SC_INCONCLUSIVE;
        finding.what = sc_format(
            &verdict->arena, "%s: too much for fp32 but not for bf16, and the logs do not say which this is",
            finding.what);
        finding.next = "pass `--precision fp32` or `--precision bf16`";
        SC_PUSH(&verdict->arena, &verdict->findings, finding);
    } else {
        sc_verdict_note(verdict, "the logs do not give the precision, and in fp32 these gaps would be too "
                                 "wide: if the runs were fp32, pass `--precision fp32`");
    }
}

sc_status sc_judge_logs(const sc_log *ref, const sc_log *test, const sc_log_judging *how, sc_verdict *verdict,
                        sc_error *err) {
    sc_arena *arena = &verdict->arena;
    const sc_log_judging defaults = {0};
    if (!how) how = &defaults;
    const sc_log_precision *given = NULL;
    SC_TRY(sc_precision_option(how->precision, &given, err));
    sc_log_case logs = {.precision_given = given != NULL};
    SC_TRY(sc_log_align(arena, ref, test, &logs.series, err));
    logs.limits = sc_log_limits_for(&logs.series, given);
    logs.setup = sc_compare_log_settings(arena, &logs.series, &logs.limits);
    SC_TRY(add_baselines(verdict, &logs, how, err));
    verdict->ref = sc_strdup(arena, ref->path);
    verdict->test = sc_strdup(arena, test->path);

    sc_log_signs signs = sc_find_log_signs(arena, &logs.series, &logs.limits);
    SC_EACH (const sc_log_cause, cause, &logs.setup.causes)
        if (has_effect(cause, &signs)) SC_PUSH(arena, &verdict->findings, cause->finding);
    SC_EACH (const sc_log_sign, sign, &signs) {
        if (!is_explained(&logs.setup, sign))
            add_sign(verdict, &logs, *sign);
        else if (sign->moment > sc_moment(1, false) || isnan(sign->finding.error))
            sc_verdict_fact(verdict, "effect", "%s", sign->finding.what);
    }
    add_crash(verdict, &logs, test, ref);
    add_crash(verdict, &logs, ref, test);
    add_too_little(verdict, &logs.series);
    weigh_assumed_precision(verdict, &logs);
    conclude(verdict, &logs);
    sc_add_log_facts(verdict, &logs);
    return SC_OK;
}
