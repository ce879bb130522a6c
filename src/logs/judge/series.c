#include <inttypes.h>
#include <stdlib.h>

#include "logs/judge/limits.h"

static double digit_worth(double value, int decimals) {
    return decimals == SC_ALL_DECIMALS ? fabs(value) * FP32_ROUNDOFF : pow(10, -decimals);
}

/* A log that starts at 0, or at 9 and goes on by tens, counts from 0. */
static int first_step_of(const sc_log *log) {
    const sc_log_step *steps = log->steps.items;
    if (steps[0].step == 0) return 0;
    if (log->first_step >= 0) return log->first_step;
    int64_t interval = log->steps.count > 1 ? steps[1].step - steps[0].step : 1;
    return !(interval > 2 && (steps[0].step + 1) % interval == 0);
}

typedef struct {
    const sc_log *ref, *test;
    int shift;
    size_t in_ref, in_test;
} walk;

/* Moves to the next step that both logs have. */
static bool meet(walk *at) {
    while (at->in_ref < at->ref->steps.count && at->in_test < at->test->steps.count) {
        int64_t ahead =
            at->test->steps.items[at->in_test].step + at->shift - at->ref->steps.items[at->in_ref].step;
        if (ahead == 0) return true;
        at->in_ref += ahead > 0;
        at->in_test += ahead < 0;
    }
    return false;
}

/* The mean relative loss gap over the first few common steps; infinite if there are too few. */
static double early_gap(const sc_log *ref, const sc_log *test, int shift, size_t fewest, bool but_widest) {
    double sum = 0, widest = 0;
    size_t count = 0;
    for (walk at = {ref, test, shift}; count < FIRST_FEW && meet(&at); at.in_ref++, at.in_test++) {
        double a = ref->steps.items[at.in_ref].loss, b = test->steps.items[at.in_test].loss;
        if (!isfinite(a) || !isfinite(b)) continue;
        double gap = fabs(a - b) / (fabs(a) + 1e-300);
        sum += gap;
        widest = fmax(widest, gap);
        count++;
    }
    if (but_widest && count > 1) return (sum - widest) / (double)(count - 1);
    return count >= fewest ? sum / (double)count : INFINITY;
}

/* Where a format does not say whether it counts from 0 or 1, clearly equal losses do. A shift must do more
 * than leave out one odd step. */
static void choose_shift(sc_log_series *series) {
    const sc_log *ref = series->ref, *test = series->test;
    series->shift = first_step_of(ref) - first_step_of(test);
    if (ref->first_step >= 0 && test->first_step >= 0) return;
    double best = fmin(early_gap(ref, test, series->shift, 1, true) / CLEARLY, SHIFT_AGREES);
    for (int shift = -1; shift <= 1; shift++) {
        double gap = early_gap(ref, test, shift, FEWEST_ALIKE, false);
        if (!(gap < best)) continue;
        best = gap;
        series->shift = shift;
    }
    series->shift_guessed = series->shift != 0;
}

/* The spacing of bf16 values around `value`. */
static double bf16_spacing(double value) {
    int exponent = 0;
    (void)frexp(value, &exponent);
    return ldexp(1, exponent - 8);
}

/* Values that were rounded to bf16 move in coarse jumps, however many digits are printed. */
static bool is_on_bf16_grid(const sc_log *log, bool norms) {
    double chance = 1, previous = NAN;
    for (size_t i = 0; i < SC_MIN(log->steps.count, GRID_SAMPLE); i++) {
        const sc_log_step *step = &log->steps.items[i];
        double value = norms ? step->grad_norm : step->loss;
        if (!isfinite(value) || value == 0 || value == previous) continue;
        double digit = digit_worth(value, norms ? step->norm_decimals : step->loss_decimals),
               spacing = bf16_spacing(value);
        if (fabs(remainder(value, spacing)) > digit * HALF_DIGIT) return false;
        chance *= fmin(digit / spacing, 1);
        previous = value;
    }
    return chance < GRID_CHANCE;
}

static bool norm_is_placeholder(const sc_log *log) {
    size_t zeros = 0;
    for (size_t i = 0; i < log->steps.count; i++) {
        if (!(log->steps.items[i].flags & SC_STEP_HAS_NORM)) continue;
        if (log->steps.items[i].grad_norm != 0) return false;
        zeros++;
    }
    return zeros > 0;
}

typedef struct {
    double value, digit;
    bool found;
} mean;

static mean own_loss(const sc_log *log, const sc_log_step *step) {
    return (mean){step->loss + (log->ranks_differ ? step->to_mean : 0),
                  digit_worth(step->loss, step->loss_decimals),
                  step->flags & (SC_STEP_HAS_LOSS | SC_STEP_HIDDEN_NAN)};
}

/* The mean over the `span` steps that end at `index`, if the log's lines cover exactly those. */
static mean loss_over(const sc_log *log, size_t index, int64_t span) {
    mean sum = {0};
    double ran = 0;
    for (int64_t end = log->steps.items[index].step, start = end - span; end > start; index--) {
        if (index == SIZE_MAX) return (mean){0};
        const sc_log_step *step = &log->steps.items[index];
        if (step->step != end || end - step->span < start) return (mean){0};
        mean part = own_loss(log, step);
        double weight = SC_MAX(step->span - step->skipped, 0);
        if (!part.found && weight > 0) return (mean){0};
        if (weight > 0) sum = (mean){sum.value + part.value * weight, fmax(sum.digit, part.digit), true};
        ran += weight;
        end -= step->span;
    }
    sum.value /= ran;
    return sum;
}

static sc_log_pair pair_of(mean ref, mean test) {
    float slack = (float)((ref.digit + test.digit) * HALF_DIGIT);
    return (sc_log_pair){ref.value, test.value, slack, ref.found, test.found};
}

/* A line that passes for one step's may be the mean of two. Believe that only where it fits far better. */
static sc_log_pair as_mean_of_two(const walk *at, sc_log_pair direct) {
    const sc_log_step *a = &at->ref->steps.items[at->in_ref], *b = &at->test->steps.items[at->in_test];
    sc_log_pair ref_is = pair_of(own_loss(at->ref, a), loss_over(at->test, at->in_test, 2));
    sc_log_pair test_is = pair_of(loss_over(at->ref, at->in_ref, 2), own_loss(at->test, b));
    double bar = sc_pair_gap(&direct) / CLEARLY;
    if ((a->flags & SC_STEP_SPAN_UNSURE) && sc_pair_finite(&ref_is) && sc_pair_gap(&ref_is) < bar)
        return ref_is;
    if ((b->flags & SC_STEP_SPAN_UNSURE) && sc_pair_finite(&test_is) && sc_pair_gap(&test_is) < bar)
        return test_is;
    return direct;
}

/* A mean and a single step are different quantities: compare them only over the same steps. */
static sc_log_pair pair_losses(sc_log_series *series, const walk *at) {
    const sc_log_step *a = &at->ref->steps.items[at->in_ref], *b = &at->test->steps.items[at->in_test];
    sc_log_pair direct = pair_of(own_loss(at->ref, a), own_loss(at->test, b));
    if (!direct.in_ref || !direct.in_test) return direct;
    if (a->span == b->span)
        return a->span == 1 && ((a->flags | b->flags) & SC_STEP_SPAN_UNSURE) ? as_mean_of_two(at, direct)
                                                                             : direct;
    int64_t span = SC_MAX(a->span, b->span);
    sc_log_pair joined =
        pair_of(loss_over(at->ref, at->in_ref, span), loss_over(at->test, at->in_test, span));
    bool whole = joined.in_ref && joined.in_test;
    bool may_be_single = (a->span == 1 || (a->flags & SC_STEP_SPAN_UNSURE)) &&
                         (b->span == 1 || (b->flags & SC_STEP_SPAN_UNSURE));
    bool may_be_equal = may_be_single || ((a->flags | b->flags) & SC_STEP_SPAN_UNSURE &&
                                          llabs((long long)a->span - b->span) == 1);
    if (whole && !(may_be_equal && sc_pair_gap(&direct) <= sc_pair_gap(&joined))) return joined;
    if (may_be_equal || !sc_pair_finite(&direct)) return direct;
    series->means_apart++;
    return (sc_log_pair){.ref = NAN, .test = NAN};
}

static mean norm_of(const sc_log_step *step) {
    return (mean){step->grad_norm, digit_worth(step->grad_norm, step->norm_decimals),
                  step->flags & SC_STEP_HAS_NORM};
}

static bool rates_agree(const sc_log_step *a, const sc_log_step *b) {
    double slack = digit_worth(a->rate, a->rate_decimals) + digit_worth(b->rate, b->rate_decimals) +
                   FLOAT_NOISE * fabsf(a->rate);
    return !(fabsf(a->rate - b->rate) > slack);
}

/* Programs log the rate before or after the schedule's step, so a neighbour's rate counts as well. */
static void compare_rates(sc_log_series *series, const walk *at, const sc_log_point *point) {
    const sc_log_step *a = &at->ref->steps.items[at->in_ref], *b = &at->test->steps.items[at->in_test];
    if (series->rate.at || series->skips_part != SIZE_MAX || !(a->flags & b->flags & SC_STEP_HAS_RATE))
        return;
    series->rate.compared = true;
    if (rates_agree(a, b)) return;
    if (!sc_equal(at->ref->format, at->test->format) || series->shift) {
        if (!at->in_ref || !at->in_test || rates_agree(a - 1, b) || rates_agree(a, b - 1)) return;
        bool neighbours = a[-1].step == a->step - 1 || b[-1].step == b->step - 1;
        if (!neighbours && fabsf(a->rate - b->rate) <=
                               fabsf(a->rate - a[-1].rate) * HEADROOM / (double)(a->step - a[-1].step))
            return;
    }
    series->rate.at = point;
    series->rate.ref = a->rate;
    series->rate.test = b->rate;
}

static int64_t add_skips(const sc_log *log, size_t *next, size_t last) {
    int64_t skips = 0;
    for (; *next <= last; ++*next) skips += log->steps.items[*next].skipped;
    return skips;
}

static int64_t start_of(const sc_log *log) { return log->steps.items[0].step - log->steps.items[0].span; }

static void fill_points(sc_log_series *series) {
    const sc_log *ref = series->ref, *test = series->test;
    int64_t from_one = series->origin.from_one, began = series->origin.began;
    bool one_column = series->one_run && sc_equal(ref->norm_name, test->norm_name);
    bool has_norms = !series->ref_norm_zero && !series->test_norm_zero && !one_column;
    size_t ref_counted = 0, test_counted = 0;
    for (walk at = {ref, test, series->shift}; meet(&at); at.in_ref++, at.in_test++) {
        const sc_log_step *a = &ref->steps.items[at.in_ref], *b = &test->steps.items[at.in_test];
        series->ref_skips += add_skips(ref, &ref_counted, at.in_ref);
        series->test_skips += add_skips(test, &test_counted, at.in_test);
        bool ref_skipped = a->skipped >= a->span, test_skipped = b->skipped >= b->span;
        int64_t idle = SC_MIN(series->ref_skips - ref_skipped, series->test_skips - test_skipped);
        sc_log_point *point = &series->points[series->count];
        *point = (sc_log_point){.step = a->step + from_one,
                                .age = SC_MAX(a->step + from_one - began - idle, 1),
                                .loss = pair_losses(series, &at),
                                .norm = pair_of(norm_of(a), norm_of(b)),
                                .ref_skipped = a->skipped,
                                .test_skipped = b->skipped};
        if (!has_norms) point->norm.in_ref = point->norm.in_test = false;
        if (series->ref_skips != series->test_skips)
            series->skips_part = SC_MIN(series->skips_part, series->count);
        compare_rates(series, &at, point);
        series->losses += sc_pair_finite(&point->loss);
        series->norms += sc_pair_finite(&point->norm);
        series->count++;
    }
    series->skips_part = SC_MIN(series->skips_part, series->count);
}

static void widen_coarse_values(sc_log_series *series) {
    bool losses = is_on_bf16_grid(series->ref, false) || is_on_bf16_grid(series->test, false);
    bool norms = is_on_bf16_grid(series->ref, true) || is_on_bf16_grid(series->test, true);
    series->coarse_values = losses || norms;
    for (sc_log_point *point = series->points; point < series->points + series->count; point++) {
        if (losses && sc_pair_finite(&point->loss))
            point->loss.slack += (float)bf16_spacing(fmax(fabs(point->loss.ref), fabs(point->loss.test)));
        if (norms && sc_pair_finite(&point->norm))
            point->norm.slack += (float)bf16_spacing(fmax(point->norm.ref, point->norm.test));
    }
}

/* A policy loss with centred advantages is 0 by construction, whatever the model does. A pipeline stage that
 * has no loss prints 0 or -1. */
static bool says_nothing(double loss, double slack) {
    return fabs(loss) <= fmax(NEAR_ZERO, slack) || loss == -1;
}

static void leave_out_zero_losses(sc_log_series *series) {
    const sc_log_point *end = series->points + series->count;
    for (const sc_log_point *point = series->points; point < end; point++)
        if (point->loss.in_ref && point->loss.in_test &&
            !(says_nothing(point->loss.ref, point->loss.slack) &&
              says_nothing(point->loss.test, point->loss.slack)))
            return;
    series->zero_losses = series->losses > 0;
    series->losses = 0;
    for (sc_log_point *point = series->points; point < end; point++)
        point->loss.in_ref = point->loss.in_test = false;
}

static void pair_up(sc_arena *arena, sc_log_series *series) {
    series->points = SC_NEW(arena, sc_log_point, SC_MIN(series->ref->steps.count, series->test->steps.count));
    series->skips_part = SIZE_MAX;
    series->ref_norm_zero = norm_is_placeholder(series->ref);
    series->test_norm_zero = norm_is_placeholder(series->test);
    fill_points(series);
    widen_coarse_values(series);
    leave_out_zero_losses(series);
}

sc_status sc_log_align_like(const sc_log_series *lead, sc_arena *arena, const sc_log *ref, const sc_log *test,
                            sc_log_series *out) {
    *out = (sc_log_series){ref,
                           test,
                           ref->part,
                           .origin = lead->origin,
                           .shift = lead->shift,
                           .ages_unknown = lead->ages_unknown};
    pair_up(arena, out);
    return out->count ? SC_OK : SC_ERR_USAGE;
}

sc_status sc_log_align(sc_arena *arena, const sc_log *ref, const sc_log *test, bool one_file,
                       sc_log_series *out, sc_error *err) {
    SC_TRY(sc_log_require_steps(ref, err));
    SC_TRY(sc_log_require_steps(test, err));
    *out = (sc_log_series){ref, test, .ages_unknown = ref->steps_guessed || test->steps_guessed,
                           .one_run = one_file && sc_equal(ref->run, test->run)};
    if (!one_file) choose_shift(out);
    out->resumed = ref->loaded_checkpoint && test->loaded_checkpoint &&
                   start_of(ref) == start_of(test) + out->shift && ref->steps.count > 1 &&
                   ref->steps.items[1].step - ref->steps.items[0].step == ref->steps.items[0].span;
    out->origin.from_one = 1 - first_step_of(ref);
    out->origin.began = out->resumed ? start_of(ref) + out->origin.from_one : 0;
    pair_up(arena, out);
    if (out->count) return SC_OK;
    return sc_fail_at(err, SC_ERR_USAGE, test->path,
                      "log both runs from the same step, at the same interval; `--step-key` "
                      "picks another step column",
                      "the logs have no step in common: the reference has %zu from step %" PRId64
                      " to %" PRId64 ", the test %zu from %" PRId64 " to %" PRId64,
                      ref->steps.count, ref->steps.items[0].step, sc_last_step(ref), test->steps.count,
                      test->steps.items[0].step, sc_last_step(test));
}

const sc_log_point *sc_first_loss(const sc_log_series *series) {
    for (size_t i = 0; i < series->count; i++)
        if (sc_pair_finite(&series->points[i].loss)) return &series->points[i];
    return NULL;
}
