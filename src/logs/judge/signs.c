#include "logs/judge/signs.h"

#include <inttypes.h>

#include "verdict/kinds.h"

/* Only the first steps can convict: later, healthy runs drift as far as most bugs move them. */
enum { EARLY = 10, EARLY_NORMS = 3, RECENT = 10, LASTING = 4, FEWEST_FOR_DRIFT = 20 };
/* A loss scale that starts at 2^32 has halved to 1 well within this many steps. */
enum { MOST_OVERFLOWS = 64 };
/* Chaos has been seen to multiply a gap by this much in one step of a steady run. */
static const double CHAOS_STEP = 10;

typedef struct {
    sc_arena *arena;
    const sc_log_series *series;
    const sc_log_limits *limits;
    sc_log_signs signs;
} search;

sc_log_sign sc_log_sign_at(sc_arena *arena, sc_answer answer, sc_kind kind, const sc_log_point *point,
                           sc_phase phase, const char *what, ...) {
    va_list arguments;
    va_start(arguments, what);
    sc_finding finding = {.answer = answer,
                          .kind = kind,
                          .step = point->step,
                          .phase = phase,
                          .error = NAN,
                          .limit = NAN,
                          .factor = NAN,
                          .what = sc_vformat(arena, what, arguments),
                          .next = kind ? sc_kind_advice(kind) : NULL};
    va_end(arguments);
    return (sc_log_sign){.finding = finding, .moment = sc_moment(point->age, phase != SC_PHASE_LOSS)};
}

bool sc_same_start(const sc_log_series *series, const sc_log_limits *limits) {
    const sc_log_point *first = sc_first_loss(series);
    if (!first) return false;
    /* Two draws of the weights can come within the limit of a narrow type, but seldom this near. */
    double near = limits->precision->narrow ? limits->loss / 6 : limits->loss;
    return sc_pair_gap(&first->loss) <= near && first->loss.slack <= 5e-4 * fmax(fabs(first->loss.ref), 1);
}

static bool is_broken(double value, bool present) { return present && !isfinite(value); }

/* With loss scaling an infinite gradient is routine: the step is skipped, and the run goes on. */
static bool is_overflow(const search *s, size_t at, bool in_test) {
    const sc_log_precision *precision = s->limits->precision;
    if (!s->limits->assumed && precision != sc_precision_named("fp16")) return false;
    const sc_log_point *end = s->series->points + SC_MIN(s->series->count, at + MOST_OVERFLOWS);
    for (const sc_log_point *point = &s->series->points[at]; point < end; point++)
        if (in_test ? point->norm.in_test && isfinite(point->norm.test)
                    : point->norm.in_ref && isfinite(point->norm.ref))
            return true;
    return at + 1 == s->series->count;
}

/* Finds the first NaN or infinity, and returns how many points come before it. Overflows that only one run
 * has lower *in_line, the count of points for which both runs have made the same updates. */
static size_t find_not_finite(search *s, size_t *in_line) {
    for (size_t i = 0; i < s->series->count; i++) {
        const sc_log_point *point = &s->series->points[i];
        bool ref_norm = is_broken(point->norm.ref, point->norm.in_ref),
             test_norm = is_broken(point->norm.test, point->norm.in_test);
        bool ref_loss = is_broken(point->loss.ref, point->loss.in_ref),
             test_loss = is_broken(point->loss.test, point->loss.in_test);
        bool ref = !point->ref_skipped && (ref_loss || (ref_norm && !is_overflow(s, i, false)));
        bool test = !point->test_skipped && (test_loss || (test_norm && !is_overflow(s, i, true)));
        if (ref_norm != test_norm && point->norm.in_ref && point->norm.in_test)
            *in_line = SC_MIN(*in_line, i);
        if (!ref && !test) continue;
        bool loss = ref_loss || test_loss;
        const char *quantity = loss ? "loss" : "gradient norm";
        sc_phase phase = loss ? SC_PHASE_LOSS : SC_PHASE_GRAD;
        sc_log_sign sign =
            ref && test
                ? sc_log_sign_at(s->arena, SC_INCONCLUSIVE, SC_KIND_UNEXPLAINED, point, phase,
                                 "the %s is NaN or infinite in both runs at step %" PRId64, quantity,
                                 point->step)
                : sc_log_sign_at(s->arena, SC_BUG, SC_KIND_UNEXPLAINED, point, phase,
                                 "the %s's %s is NaN or infinite at step %" PRId64 ", and the %s's is not",
                                 test ? "test" : "reference", quantity, point->step,
                                 test ? "reference" : "test");
        if (ref && test)
            sign.finding.next = "make the reference train first: the layout is not the cause of this NaN";
        sign.unmistakable = point->age <= EARLY_NORMS;
        SC_PUSH(s->arena, &s->signs, sign);
        return i;
    }
    return s->series->count;
}

/* What the steps so far say about the next. */
typedef struct {
    double widest_gap, recent_gaps[RECENT], roughness, last_loss, least_loss, least_norm;
    size_t seen;
    bool unstable; /* the reference has had a spike, which multiplies any gap without bound */
} history;

static void remember(history *past, const sc_log_point *point) {
    if (sc_pair_finite(&point->norm) && point->norm.ref > 0) {
        past->unstable |= point->norm.ref > 3 * past->least_norm;
        past->least_norm = fmin(past->least_norm, point->norm.ref);
    }
    if (!sc_pair_finite(&point->loss)) return;
    double loss = point->loss.ref, gap = fabs(point->loss.test - loss);
    past->unstable |=
        past->seen && loss - past->least_loss > 0.25 * fabs(past->least_loss) + 4 * past->roughness;
    if (past->seen)
        past->roughness +=
            (fabs(loss - past->last_loss) - past->roughness) / (double)SC_MIN(past->seen, RECENT);
    past->widest_gap = fmax(past->widest_gap, gap);
    past->recent_gaps[past->seen++ % RECENT] = copysign(gap + point->loss.slack, point->loss.test - loss);
    past->last_loss = loss;
    past->least_loss = fmin(past->least_loss, loss);
}

/* Whether the gap has lately been wide on both sides: the runs have parted, and neither is ahead. */
static bool wanders(const history *past) {
    bool above = false, below = false;
    for (size_t i = 0; i < RECENT; i++) {
        above |= past->recent_gaps[i] > past->widest_gap / CHAOS_STEP;
        below |= -past->recent_gaps[i] > past->widest_gap / CHAOS_STEP;
    }
    return past->seen > RECENT && above && below;
}

static double loss_limit(const search *s, const history *past, const sc_log_point *point, bool in_line) {
    const sc_log_limits *limits = s->limits;
    double chaos = sc_chaos_limit(limits, point->loss.ref, past->roughness);
    if (point->age <= limits->baseline_age)
        return fmin(sc_loss_limit(limits, point->age), fmax(chaos, 2 * sc_healthy_gap(limits, point->age)));
    /* A log that starts late must still start close: at a wider limit, another seed would pass. */
    if (!past->seen)
        return fmin(sc_loss_limit(limits, SC_MIN(point->age, limits->precision->narrow ? 2 : 100)), chaos);
    if (wanders(past)) chaos = fmax(chaos, 2 * past->widest_gap);
    if (past->unstable || !in_line) return chaos;
    double limit = sc_loss_limit(limits, point->age);
    bool dense = point->age - (point - 1)->age <= 1 && !s->series->ages_unknown;
    double grown = (dense ? 1 : CHAOS_STEP) * CHAOS_STEP * past->widest_gap;
    if (dense && point->age <= EARLY / 2)
        grown = fmin(grown, 2 * limit); /* chaos takes some steps to set in */
    return fmin(fmax(limit, grown), chaos);
}

/* A gap that leaps, and stays on one side. */
static bool is_jump(const search *s, const history *past, size_t at, size_t end) {
    const sc_log_point *points = s->series->points;
    if (past->seen < RECENT || at + LASTING > end || points[at].age <= s->limits->baseline_age) return false;
    double before = s->limits->loss * (s->limits->precision->narrow ? 1 : CHAOS_STEP),
           gap = points[at].loss.test - points[at].loss.ref;
    for (size_t i = 0; i < RECENT; i++) before = fmax(before, fabs(past->recent_gaps[i]));
    if (fabs(gap) <= CHAOS_STEP * before) return false;
    for (size_t i = at + 1; i < at + LASTING; i++)
        if (!((points[i].loss.test - points[i].loss.ref) / gap > 0.5)) return false;
    return true;
}

static sc_log_sign loss_sign(const search *s, const history *past, const sc_log_point *point, double limit,
                             bool jump) {
    double gap = point->loss.test - point->loss.ref;
    const char *how = jump ? "jumps away from the reference's by" : "differs by";
    const char *after =
        !past->seen ? (point->age == 1 ? ", before any update" : ", the first that both logs have")
        : point->age > EARLY && !jump
            ? ", after a clean start: more than healthy runs drift"
            : sc_format(s->arena, ", after agreeing within %.1e", fmax(past->widest_gap, point->loss.slack));
    sc_log_sign sign =
        sc_log_sign_at(s->arena, SC_INCONCLUSIVE, SC_KIND_UNEXPLAINED, point, SC_PHASE_LOSS,
                       "the loss %s %+.3g at step %" PRId64 "%s", how, gap, point->step, after);
    sign.finding.error = fabs(gap);
    sign.finding.limit = limit + point->loss.slack;
    return sign;
}

static sc_log_sign norm_sign(const search *s, const sc_log_point *point, double limit) {
    double factor = point->norm.test / point->norm.ref;
    sc_log_sign sign =
        sc_log_sign_at(s->arena, SC_INCONCLUSIVE, SC_KIND_UNEXPLAINED, point, SC_PHASE_GRAD,
                       "the gradient norm is %.6g at step %" PRId64 ", and the reference's is %.6g",
                       point->norm.test, point->step, point->norm.ref);
    sign.finding.error = fabs(factor - 1);
    sign.finding.limit = limit + point->norm.slack / point->norm.ref;
    sign.finding.factor = factor;
    return sign;
}

/* Between a limit and a multiple of it, a gap is reported but convicts nobody. */
static double margin(const sc_log_limits *limits, const sc_log_point *point) {
    return point->age == 1 && limits->precision->narrow && !limits->baseline_age ? 2 : 4;
}

/* The first gap over its limit. It becomes a bug if it, or one soon after, is far over. */
static bool find_gap(search *s, size_t end, size_t in_line) {
    const sc_log_series *series = s->series;
    history past = {.least_loss = INFINITY, .least_norm = INFINITY};
    sc_log_sign first = {0};
    bool found = false, convicted = false;
    for (size_t i = 0; i < end && !convicted && !(found && series->points[i].age > EARLY); i++) {
        const sc_log_point *point = &series->points[i];
        bool can_convict = point->age <= EARLY && !past.unstable && i < in_line && !series->ages_unknown &&
                           (past.seen || point->age == 1);
        if (sc_pair_finite(&point->loss)) {
            double limit = loss_limit(s, &past, point, i < in_line), over = sc_pair_gap(&point->loss) / limit;
            bool jump = i < in_line && is_jump(s, &past, i, end);
            if (!found && (over > 1 || jump))
                first = loss_sign(s, &past, point, over > 1 ? limit : NAN, jump);
            found |= over > 1 || jump;
            convicted = can_convict && over > margin(s->limits, point);
        }
        bool is_first = past.seen == 0;
        remember(&past, point);
        bool early = point->age <= (s->limits->precision->narrow ? EARLY_NORMS : EARLY) &&
                     (!series->ages_unknown || is_first);
        if (!sc_pair_finite(&point->norm) || !early || past.unstable || i >= in_line) continue;
        double limit =
                   sc_norm_limit(s->limits, point->age) * (point->age > 1 || series->ages_unknown ? 2 : 1),
               over = sc_pair_relative_gap(&point->norm) / limit;
        if (!found && over > 1) first = norm_sign(s, point, limit);
        found |= over > 1;
        convicted |= can_convict && over > margin(s->limits, point);
    }
    if (!found) return false;
    first.finding.answer = convicted ? SC_BUG : SC_INCONCLUSIVE;
    first.needs_settings = first.moment == sc_moment(1, false) || !sc_same_start(series, s->limits);
    SC_PUSH(s->arena, &s->signs, first);
    return true;
}

/* Chaos wanders to both sides; a fault that acts at every step pushes one way. */
static void find_drift(search *s, size_t end, bool norms) {
    if (end < FEWEST_FOR_DRIFT) return;
    const sc_log_point *start = &s->series->points[end - SC_MAX(end / 4, RECENT)],
                       *last = &s->series->points[end - 1];
    double gaps = 0, level = 0, slack = 0, count = 0, above = 0;
    for (const sc_log_point *point = start; point <= last; point++) {
        const sc_log_pair *pair = norms ? &point->norm : &point->loss;
        if (!sc_pair_finite(pair)) continue;
        gaps += pair->test - pair->ref;
        level += pair->ref;
        slack += pair->slack;
        above += pair->test > pair->ref;
        count++;
    }
    if (count < RECENT || (gaps > 0 ? above : count - above) < 0.9 * count) return;
    double limit = norms ? 0.3 * level / count : sc_drift_limit(s->limits, level / count, last->age);
    if (!norms && last->age <= s->limits->baseline_age)
        limit = 3 * sc_healthy_gap(s->limits, last->age) + s->limits->loss;
    if (fabs(gaps) - slack <= limit * count) return;
    sc_log_sign sign = sc_log_sign_at(
        s->arena, SC_INCONCLUSIVE, SC_KIND_UNEXPLAINED, start, norms ? SC_PHASE_GRAD : SC_PHASE_LOSS,
        "after a clean start the %s drifts one way: it is %.3g %s on average over steps %" PRId64
        " to %" PRId64,
        norms ? "gradient norm" : "loss", fabs(gaps) / count, gaps > 0 ? "higher" : "lower", start->step,
        last->step);
    sign.finding.error = fabs(gaps) / count;
    sign.finding.limit = limit;
    sign.moment = sc_moment(last->age, norms);
    SC_PUSH(s->arena, &s->signs, sign);
}

/* A factor too small to pass the limit at one step still shows by being the same at each. */
static void find_steady_bias(search *s, size_t end) {
    if (!s->limits->precision->narrow) return; /* there the sum of squares has a steady error of its own */
    double least = INFINITY, most = -INFINITY;
    for (size_t i = 0; i < EARLY / 2; i++) {
        const sc_log_pair *norm = &s->series->points[i].norm;
        if (i >= end || !sc_pair_finite(norm) ||
            sc_pair_relative_gap(norm) < sc_norm_limit(s->limits, 1) * 0.6)
            return;
        least = fmin(least, norm->test / norm->ref - 1);
        most = fmax(most, norm->test / norm->ref - 1);
    }
    if (!(most - least <= fabs(most + least) / 8)) return;
    sc_log_sign sign =
        sc_log_sign_at(s->arena, SC_INCONCLUSIVE, SC_KIND_UNEXPLAINED, s->series->points, SC_PHASE_GRAD,
                       "the gradient norm is steadily %.4g times the reference's", 1 + (least + most) / 2);
    sign.finding.factor = 1 + (least + most) / 2;
    SC_PUSH(s->arena, &s->signs, sign);
}

static void find_skips(search *s) {
    const sc_log_series *series = s->series;
    if (series->skips_part == series->count) return;
    int64_t more = SC_MAX(series->ref_skips, series->test_skips),
            fewer = SC_MIN(series->ref_skips, series->test_skips);
    const sc_log_point *point = &series->points[series->skips_part];
    bool explains = s->signs.count && s->signs.items[0].finding.answer != SC_BUG &&
                    s->signs.items[0].finding.step >= point->step;
    if (!explains && point->age > EARLY && more <= 2 * fewer + 3) return;
    sc_log_sign sign =
        sc_log_sign_at(s->arena, SC_INCONCLUSIVE, SC_KIND_LOSS_SCALE_SKIP, point, SC_PHASE_UPDATE,
                       "the runs skip different steps from step %" PRId64 " on (%" PRId64
                       " in the reference, %" PRId64 " in the test), so they fall out of line",
                       point->step, series->ref_skips, series->test_skips);
    sign.finding.consequences = explains;
    if (explains)
        s->signs.items[0] = sign;
    else
        SC_PUSH(s->arena, &s->signs, sign);
}

sc_log_signs sc_find_log_signs(sc_arena *arena, const sc_log_series *series, const sc_log_limits *limits) {
    search s = {.arena = arena, .series = series, .limits = limits};
    size_t in_line = series->skips_part, end = find_not_finite(&s, &in_line), before = s.signs.count;
    sc_log_sign factor;
    if (sc_find_log_factor(arena, series, limits, &factor) && end > 0)
        SC_PUSH(arena, &s.signs, factor);
    else if (!find_gap(&s, end, in_line))
        find_steady_bias(&s, end);
    if (s.signs.count == before) find_drift(&s, end, false);
    if (s.signs.count == before) find_drift(&s, end, true);
    if (s.signs.count == 2 &&
        (s.signs.items[1].finding.answer == SC_BUG || s.signs.items[0].finding.answer != SC_BUG)) {
        sc_log_sign later = s.signs.items[0];
        s.signs.items[0] = s.signs.items[1];
        s.signs.items[1] = later;
    }
    find_skips(&s);
    return s.signs;
}
