#include "logs/judge/limits.h"

#include <string.h>
#include <strings.h>

enum { FP64, FP32, TF32, FP16, BF16, FP8 };

static const sc_log_precision precisions[] = {
    [FP64] = {"fp64", FP64_ROUNDOFF, FP64_NORM, false}, [FP32] = {"fp32", FP32_ROUNDOFF, FP32_NORM, false},
    [TF32] = {"tf32", FP16_ROUNDOFF, FP16_NORM, true},  [FP16] = {"fp16", FP16_ROUNDOFF, FP16_NORM, true},
    [BF16] = {"bf16", BF16_ROUNDOFF, BF16_NORM, true},  [FP8] = {"fp8", FP8_ROUNDOFF, FP8_NORM, true},
};

const sc_log_precision *sc_precision_named(const char *name) {
    static const char *const long_names[] = {"float64", "float32",  "tfloat32",
                                             "float16", "bfloat16", "float8"};
    for (size_t i = 0; i < SC_COUNT(precisions); i++)
        if (strcasecmp(name, precisions[i].name) == 0 || strcasecmp(name, long_names[i]) == 0)
            return &precisions[i];
    return NULL;
}

static bool is_on(const sc_log *log, const char *name) { return sc_log_setting_number(log, name, 0) != 0; }

const sc_log_precision *sc_precision_of(const sc_log *log) {
    const char *fp8 = sc_log_setting_text(log, "fp8"), *type = sc_log_setting_text(log, "params_dtype");
    if (fp8 && (is_on(log, "fp8") || sc_equal(fp8, "e4m3") || sc_equal(fp8, "hybrid")))
        return &precisions[FP8];
    /* A bare `dtype` may be that of the weights alone, under autocast: believe it only if it is narrow. */
    const char *weights = sc_log_setting_text(log, "dtype");
    if (!type && weights && strstr(weights, "16")) type = weights;
    if (is_on(log, "bf16") || (type && (strstr(type, "bf16") || strstr(type, "bfloat16"))))
        return &precisions[BF16];
    if (is_on(log, "fp16") || (type && (strstr(type, "16") || strstr(type, "half"))))
        return &precisions[FP16];
    SC_EACH (sc_log_setting *, setting, &log->settings)
        if (sc_equal((*setting)->name, "params_dtype") && (*setting)->doubtful && !(*setting)->certain)
            return NULL;
    if (!type || is_on(log, "autocast")) return NULL;
    if (strstr(type, "64")) return &precisions[FP64];
    if (!strstr(type, "32")) return NULL;
    return &precisions[is_on(log, "tf32") || strstr(type, "tf32") ? TF32 : FP32];
}

/* Each token's loss is off by some roundoffs times the spread of its logits, and the mean of T tokens by
 * 1/sqrt(T) of that. From random weights the spread shows in the loss itself, which is ln(vocabulary) +
 * spread^2 / 2. */
static double first_loss_limit(const sc_log_precision *precision, const sc_log *ref, double loss) {
    double roundoff = precision->roundoff;
    if (!precision->narrow) return ROUNDOFFS * roundoff * fmax(loss, sqrt(loss));
    double tokens =
        sc_log_setting_number(ref, "global_batch_size", 0) * sc_log_setting_number(ref, "seq_length", 0);
    double excess = loss - log(sc_log_setting_number(ref, "padded_vocab_size", NAN));
    if (tokens >= 1 && excess > -UNTRAINED_BELOW && excess < UNTRAINED_ABOVE) {
        double spread = fmax(sqrt(fmax(2 * excess, 0)), LEAST_SPREAD);
        return roundoff * fmax(fmax(spread, 1) * SHARED_ERROR, ROUNDOFFS * spread / sqrt(tokens));
    }
    if (loss < TRAINED_LOSS) return TRAINED_ROUNDOFFS * roundoff * fmin(sqrt(loss), 1);
    return loss < HIGHEST_ENTROPY ? roundoff : roundoff * loss * SHARED_ERROR;
}

/* A policy's loss is a sum that nearly cancels, and may start at 0: its next values show the size of its
 * terms. */
static double size_of_loss(const sc_log_series *series, const sc_log_point *first) {
    double largest = 0;
    bool cancels = fabs(first->loss.ref) <= first->loss.slack;
    for (const sc_log_point *p = first; p < series->points + series->count && p < first + FIRST_FEW; p++) {
        if (!sc_pair_finite(&p->loss)) continue;
        largest = fmax(largest, fabs(p->loss.ref));
        cancels |= p->loss.ref * first->loss.ref < 0;
    }
    return cancels ? largest : fabs(first->loss.ref);
}

sc_log_limits sc_log_limits_for(const sc_log_series *series, const sc_log_precision *given) {
    const sc_log_precision *ref = sc_precision_of(series->ref), *test = sc_precision_of(series->test);
    sc_log_limits limits = {.precision = ref && (!test || ref->roundoff > test->roundoff) ? ref : test};
    if (given) limits = (sc_log_limits){given, .given = true};
    limits.assumed = !limits.precision && !series->coarse_values;
    if (!limits.precision) limits.precision = &precisions[BF16];
    const sc_log_point *first = sc_first_loss(series);
    limits.first_loss = first ? size_of_loss(series, first) : 1;
    if (series->ref->is_term) limits.first_loss = fmax(limits.first_loss, LEAST_TERM);
    bool experts = sc_log_setting_number(series->ref, "num_experts", 0) > 1;
    limits.loss = first_loss_limit(limits.precision, series->ref, fmax(limits.first_loss, 1e-30)) *
                  (experts ? EXPERT_LOSS : 1);
    limits.norm = limits.precision->norm_limit * (experts ? EXPERT_NORM : 1);
    /* Another loss need be no mean over many tokens, so it is held no tighter than a norm. */
    if (series->part == SC_LOG_OTHER_LOSS || series->part == SC_LOG_VALIDATION)
        limits.loss = fmax(limits.loss, limits.norm * limits.first_loss);
    return limits;
}

static int age_group(int64_t age) { return 63 - __builtin_clzll((uint64_t)age); }

void sc_log_limits_add_baseline(sc_log_limits *limits, const sc_log_series *healthy) {
    bool differs = false;
    for (const sc_log_point *point = healthy->points; point < healthy->points + healthy->count; point++) {
        double *loss = &limits->healthy_loss[age_group(point->age)],
               *norm = &limits->healthy_norm[age_group(point->age)];
        if (sc_pair_finite(&point->loss)) *loss = fmax(*loss, fabs(point->loss.test - point->loss.ref));
        if (sc_pair_finite(&point->norm)) *norm = fmax(*norm, sc_pair_relative_gap(&point->norm));
        differs |= *loss > 0;
    }
    limits->baselines += differs;
    limits->baseline_age =
        SC_MAX(limits->baseline_age, differs ? healthy->points[healthy->count - 1].age : 0);
}

static double around(const double *groups, int64_t age) {
    int group = age_group(age);
    return fmax(groups[group],
                fmax(groups[SC_MAX(group - 1, 0)], groups[SC_MIN(group + 1, SC_AGE_GROUPS - 1)]));
}

double sc_healthy_gap(const sc_log_limits *limits, int64_t age) { return around(limits->healthy_loss, age); }

/* Each update adds its own rounding. In the wide types that starts so low that it has long to compound. */
static double growth(const sc_log_limits *limits, int64_t age) {
    return limits->precision->narrow ? (double)age : (double)age * sqrt((double)age);
}

static double limit_at(const sc_log_limits *limits, double first, const double *healthy, int64_t age) {
    if (age > limits->baseline_age) return first * growth(limits, age);
    double least =
        first * (limits->precision->narrow ? BASELINE_FLOOR : 1) * fmin(growth(limits, age), FLOOR_GROWTH);
    return fmax(BASELINE_MARGIN * around(healthy, age), least);
}

double sc_loss_limit(const sc_log_limits *limits, int64_t age) {
    return limit_at(limits, limits->loss, limits->healthy_loss, age);
}

double sc_norm_limit(const sc_log_limits *limits, int64_t age) {
    return limit_at(limits, limits->norm, limits->healthy_norm, age);
}

double sc_chaos_limit(const sc_log_limits *limits, double loss, double roughness) {
    return CHAOS_OF_LOSS * fabs(loss) + CHAOS_OF_FIRST * limits->first_loss + CHAOS_OF_CHANGE * roughness;
}

double sc_drift_limit(const sc_log_limits *limits, double loss, int64_t age) {
    return fmin(DRIFT_OF_LOSS * fabs(loss) + DRIFT_OF_FIRST * limits->first_loss,
                FAR * sc_loss_limit(limits, age));
}

sc_status sc_precision_option(const char *name, const sc_log_precision **out, sc_error *err) {
    *out = name ? sc_precision_named(name) : NULL;
    if (!name || *out) return SC_OK;
    return sc_refuse(err, "use fp64, fp32, tf32, fp16, bf16 or fp8", "there is no precision `%s`", name);
}
