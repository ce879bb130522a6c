/* How the logged values of two runs differ, before their settings are considered. */
#include <inttypes.h>

#include "logs/judge/facts.h"

sc_log_difference *sc_add_symptom(sc_log_facts *facts, sc_effect effect, sc_kind kind,
                                  const sc_log_point *point, sc_phase phase, const char *what, ...) {
    va_list arguments;
    va_start(arguments, what);
    const char *text = sc_vformat(facts->arena, what, arguments);
    va_end(arguments);
    sc_finding *finding =
        sc_find(&(sc_findings){facts->arena}, effect, kind, NULL, point->step, phase, "%s", text);
    if (kind == SC_KIND_UNEXPLAINED) finding->next = NULL;
    SC_PUSH(facts->arena, &facts->symptoms,
            (sc_log_difference){*finding, sc_onset(point->age, phase != SC_PHASE_LOSS)});
    return &facts->symptoms.items[facts->symptoms.count - 1];
}

bool sc_same_start(const sc_log_facts *facts) {
    const sc_log_point *first = sc_first_loss(&facts->series);
    double near = facts->limits.loss * (facts->limits.precision->narrow ? SAME_START : 1);
    return first && sc_pair_gap(&first->loss) <= near &&
           first->loss.slack <= SAME_START_DIGITS * fmax(fabs(first->loss.ref), 1);
}

#define ADD_GAP(s, ...) sc_add_symptom(s, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, __VA_ARGS__)

static bool is_broken(double value, bool present) { return present && !isfinite(value); }

/* With loss scaling an infinite gradient is routine: the step is skipped, and the run goes on. */
static bool is_overflow(const sc_log_facts *s, size_t at, bool in_test) {
    const sc_log_precision *precision = s->limits.precision;
    if (!s->limits.assumed && precision != sc_precision_named("fp16")) return false;
    const sc_log_point *end = s->series.points + SC_MIN(s->series.count, at + MOST_OVERFLOWS);
    for (const sc_log_point *point = &s->series.points[at]; point < end; point++)
        if (in_test ? point->norm.in_test && isfinite(point->norm.test)
                    : point->norm.in_ref && isfinite(point->norm.ref))
            return true;
    return at + 1 == s->series.count;
}

/* Finds the first NaN or infinity, and returns how many points come before it. Overflows that only one run
 * has lower *in_line, the count of points for which both runs have made the same updates. */
static size_t find_not_finite(sc_log_facts *s, size_t *in_line) {
    for (size_t i = 0; i < s->series.count; i++) {
        const sc_log_point *point = &s->series.points[i];
        bool ref_norm = is_broken(point->norm.ref, point->norm.in_ref),
             test_norm = is_broken(point->norm.test, point->norm.in_test);
        bool ref_loss = is_broken(point->loss.ref, point->loss.in_ref),
             test_loss = is_broken(point->loss.test, point->loss.in_test);
        bool ref = !point->ref_skipped && (ref_loss || (ref_norm && !is_overflow(s, i, false)));
        bool test = !point->test_skipped && (test_loss || (test_norm && !is_overflow(s, i, true)));
        if (ref_norm != test_norm && point->norm.in_ref && point->norm.in_test)
            *in_line = SC_MIN(*in_line, i);
        if (!ref && !test) continue;
        sc_phase phase = ref_loss || test_loss ? SC_PHASE_LOSS : SC_PHASE_GRAD;
        const char *quantity = phase == SC_PHASE_LOSS ? "loss" : "gradient norm";
        if (ref && test)
            ADD_GAP(s, point, phase, "the %s is NaN or infinite in both runs at step %" PRId64, quantity,
                    point->step)
                ->finding.next = "make the reference train first: the layout is not the cause of this NaN";
        else
            sc_add_symptom(s, SC_PROVES_BUG, SC_KIND_UNEXPLAINED, point, phase,
                           "the %s's %s is NaN or infinite at step %" PRId64 ", and the %s's is not",
                           test ? "test" : "reference", quantity, point->step, test ? "reference" : "test");
        s->symptoms.items[0].unmistakable = point->age <= EARLY_NORMS;
        return i;
    }
    return s->series.count;
}

/* What the steps so far say about the next. */
typedef struct {
    double widest_gap, recent_gaps[RECENT], roughness, last_loss, least_loss, least_norm;
    size_t seen;
    bool unstable; /* the reference has had a spike, which multiplies any gap without bound */
} history;

static void remember(history *past, const sc_log_point *point) {
    if (sc_pair_finite(&point->norm) && point->norm.ref > 0) {
        past->unstable |= point->norm.ref > SPIKE_NORM * past->least_norm;
        past->least_norm = fmin(past->least_norm, point->norm.ref);
    }
    if (!sc_pair_finite(&point->loss)) return;
    double loss = point->loss.ref, gap = fabs(point->loss.test - loss);
    past->unstable |= past->seen && loss - past->least_loss >
                                        SPIKE_LOSS * fabs(past->least_loss) + SPIKE_CHANGES * past->roughness;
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

static double loss_limit(const sc_log_facts *s, const history *past, const sc_log_point *point,
                         bool in_line) {
    const sc_log_limits *limits = &s->limits;
    double chaos = sc_chaos_limit(limits, point->loss.ref, past->roughness);
    if (point->age <= limits->baseline_age)
        return fmin(sc_loss_limit(limits, point->age),
                    fmax(chaos, HEADROOM * sc_healthy_gap(limits, point->age)));
    if (s->series.part == SC_LOG_VALIDATION || (s->series.part && !past->seen && point->age > 1))
        return chaos;
    int64_t latest = limits->precision->narrow ? LATE_START_NARROW : LATE_START_WIDE;
    if (!past->seen) return fmin(sc_loss_limit(limits, SC_MIN(point->age, latest)), chaos);
    if (wanders(past)) chaos = fmax(chaos, HEADROOM * past->widest_gap);
    if (past->unstable || !in_line) return chaos;
    double limit = sc_loss_limit(limits, point->age);
    bool dense = point->age - (point - 1)->age <= 1 && !s->series.ages_unknown;
    double grown = (dense ? 1 : CHAOS_STEP) * CHAOS_STEP * past->widest_gap;
    if (dense && point->age <= FIRST_FEW) grown = fmin(grown, HEADROOM * limit);
    return fmin(fmax(limit, grown), chaos);
}

/* A gap that leaps, and stays on one side. */
static bool is_jump(const sc_log_facts *s, const history *past, size_t at, size_t end) {
    const sc_log_point *points = s->series.points;
    if (past->seen < RECENT || at + LASTING > end || points[at].age <= s->limits.baseline_age) return false;
    double before = s->limits.loss * (s->limits.precision->narrow ? 1 : CHAOS_STEP),
           gap = points[at].loss.test - points[at].loss.ref;
    for (size_t i = 0; i < RECENT; i++) before = fmax(before, fabs(past->recent_gaps[i]));
    if (fabs(gap) <= CHAOS_STEP * before) return false;
    for (size_t i = at + 1; i < at + LASTING; i++)
        if (!((points[i].loss.test - points[i].loss.ref) / gap > JUMP_STAYS)) return false;
    return true;
}

static const char *unit_of(const sc_log_facts *s) { return s->series.ages_unknown ? "record" : "step"; }

static sc_log_difference *add_loss_gap(sc_log_facts *s, const history *past, const sc_log_point *point,
                                       double limit, bool jump) {
    double gap = point->loss.test - point->loss.ref;
    const char *how = jump ? "jumps away from the reference's by" : "differs by";
    const char *after = !past->seen ? (s->series.ages_unknown ? ""
                                       : point->age == 1      ? ", before any update"
                                                              : ", the first that both logs have")
                        : point->age > EARLY && !jump ? ", after a clean start: more than healthy runs drift"
                                                      : sc_format(s->arena, ", after agreeing within %.1e",
                                                                  fmax(past->widest_gap, point->loss.slack));
    sc_log_difference *found = ADD_GAP(s, point, SC_PHASE_LOSS, "the loss %s %+.3g at %s %" PRId64 "%s", how,
                                       gap, unit_of(s), point->step, after);
    found->finding.error = fabs(gap);
    found->finding.limit = limit + point->loss.slack;
    return found;
}

static sc_log_difference *add_norm_gap(sc_log_facts *s, const sc_log_point *point, double limit) {
    sc_log_difference *found = ADD_GAP(
        s, point, SC_PHASE_GRAD, "the gradient norm is %.6g at %s %" PRId64 ", and the reference's is %.6g",
        point->norm.test, unit_of(s), point->step, point->norm.ref);
    found->finding.factor = point->norm.test / point->norm.ref;
    found->finding.error = fabs(found->finding.factor - 1);
    found->finding.limit = limit + point->norm.slack / point->norm.ref;
    return found;
}

/* With no step numbers, a first loss near ln(vocabulary) still shows that training has just begun. */
static bool starts_untrained(const sc_log_facts *s) {
    double loss = s->series.points[0].loss.ref;
    return loss > UNTRAINED_LOSS && loss < HIGHEST_ENTROPY && sc_same_start(s);
}

/* The first gap over its limit. It is a bug if it, or one soon after, is far over. */
static bool find_gap(sc_log_facts *s, size_t end, size_t in_line) {
    const sc_log_series *series = &s->series;
    bool narrow = s->limits.precision->narrow, proved = false, proved_at_once = false;
    history past = {.least_loss = INFINITY, .least_norm = INFINITY};
    sc_log_difference *first = NULL;
    for (size_t i = 0; i < end && !proved && !(first && series->points[i].age > EARLY); i++) {
        const sc_log_point *point = &series->points[i];
        bool can_prove =
            point->age <= EARLY && !past.unstable && i < in_line && (past.seen || point->age == 1);
        double far = point->age == 1 && narrow && !s->limits.baseline_age ? FAR_AT_FIRST : FAR;
        if (sc_pair_finite(&point->loss)) {
            double limit = loss_limit(s, &past, point, i < in_line), over = sc_pair_gap(&point->loss) / limit;
            bool jump = i < in_line && is_jump(s, &past, i, end);
            if (!first && (over > 1 || jump))
                first = add_loss_gap(s, &past, point, over > 1 ? limit : NAN, jump);
            proved = can_prove && over > far;
        }
        bool early = point->age <= (narrow ? EARLY_NORMS : EARLY) && (!series->ages_unknown || !past.seen);
        early |= series->zero_losses; /* the norms are all there is */
        remember(&past, point);
        if (!sc_pair_finite(&point->norm) || !early || past.unstable || i >= in_line) continue;
        double limit =
            sc_norm_limit(&s->limits, point->age) * (point->age > 1 || series->ages_unknown ? HEADROOM : 1);
        if (series->zero_losses) limit = fmin(limit, DRIFT_OF_NORM);
        double over = sc_pair_relative_gap(&point->norm) / limit;
        if (!first && over > 1) first = add_norm_gap(s, point, limit);
        proved |= can_prove && over > far;
        proved_at_once = proved && i == 0;
    }
    if (!first) return false;
    first->needs_settings = first->onset == sc_onset(1, false) || !sc_same_start(s);
    if (proved && (!series->ages_unknown || (proved_at_once && starts_untrained(s))))
        first->finding.effect = SC_PROVES_BUG;
    else if (proved && !first->needs_settings)
        first->finding.what =
            sc_format(s->arena, "%s: a bug, if each record is one step", first->finding.what);
    return true;
}

/* Chaos wanders to both sides; a fault that acts at every step pushes one way. */
static bool find_drift(sc_log_facts *s, size_t end, bool norms) {
    if (end < 2 * (size_t)RECENT) return false;
    const sc_log_point *last = &s->series.points[end - 1];
    const sc_log_point *start = last + 1 - SC_MAX((size_t)((double)end * DRIFT_SHARE), RECENT);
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
    if (count < RECENT || (gaps > 0 ? above : count - above) < ONE_WAY * count) return false;
    double limit =
        norms ? DRIFT_OF_NORM * level / count : sc_drift_limit(&s->limits, level / count, last->age);
    if (!norms && last->age <= s->limits.baseline_age)
        limit = DRIFT_OF_BASELINE * sc_healthy_gap(&s->limits, last->age) + s->limits.loss;
    if (fabs(gaps) - slack <= limit * count) return false;
    sc_log_difference *found =
        ADD_GAP(s, start, norms ? SC_PHASE_GRAD : SC_PHASE_LOSS,
                "after a clean start the %s drifts one way: it is %.3g %s on average over steps %" PRId64
                " to %" PRId64,
                norms ? "gradient norm" : "loss", fabs(gaps) / count, gaps > 0 ? "higher" : "lower",
                start->step, last->step);
    found->finding.error = fabs(gaps) / count;
    found->finding.limit = limit;
    found->onset = sc_onset(last->age, norms);
    return true;
}

/* Too few records to show a drift: the last norms must not all be far off to one side. */
static bool find_last_norms_apart(sc_log_facts *s, size_t end) {
    if (!end || end >= 2 * (size_t)RECENT) return false;
    double limit = end < FIRST_FEW ? FAR * DRIFT_OF_NORM : DRIFT_OF_NORM;
    size_t count = end < FIRST_FEW ? 1 : LASTING, above = 0, below = 0;
    const sc_log_point *first = &s->series.points[end - count];
    for (const sc_log_point *point = first; point < first + count; point++) {
        if (!sc_pair_finite(&point->norm)) return false;
        above += point->norm.test - point->norm.slack > point->norm.ref * (1 + limit);
        below += point->norm.ref - point->norm.slack > point->norm.test * (1 + limit);
    }
    return SC_MAX(above, below) == count && add_norm_gap(s, first, above ? limit : limit / (1 + limit));
}

/* A few records show no drift, and no roughness that would explain a gap: the last must be close. */
static bool find_last_apart(sc_log_facts *s, size_t end) {
    if (!end || end >= 2 * (size_t)RECENT) return false;
    const sc_log_point *last = &s->series.points[end - 1];
    if (last->age <= EARLY || last->age <= s->limits.baseline_age) return false;
    double limit =
        sc_drift_limit(&s->limits, last->loss.ref, last->age) * (end < FIRST_FEW ? FEW_RECORDS : 1);
    if (!sc_pair_finite(&last->loss) || sc_pair_gap(&last->loss) <= limit) return false;
    sc_finding *found = &ADD_GAP(s, last, SC_PHASE_LOSS,
                                 "the loss is %.7g at step %" PRId64
                                 ", and the reference's is %.7g: more than healthy runs drift",
                                 last->loss.test, last->step, last->loss.ref)
                             ->finding;
    found->error = fabs(last->loss.test - last->loss.ref);
    found->limit = limit + last->loss.slack;
    return true;
}

/* A factor too small to pass the limit at one step still shows by being the same at each. */
static bool find_steady_bias(sc_log_facts *s, size_t end) {
    /* In fp32 the sum of squares has a steady error of its own. */
    if (!s->limits.precision->narrow || end < FIRST_FEW) return false;
    double least = INFINITY, most = -INFINITY;
    for (size_t i = 0; i < FIRST_FEW; i++) {
        const sc_log_pair *norm = &s->series.points[i].norm;
        if (!sc_pair_finite(norm) || sc_pair_relative_gap(norm) < sc_norm_limit(&s->limits, 1) * BIAS)
            return false;
        least = fmin(least, norm->test / norm->ref - 1);
        most = fmax(most, norm->test / norm->ref - 1);
    }
    double bias = (least + most) / 2;
    if (!(most - least <= fabs(bias) * BIAS_SPREAD)) return false;
    ADD_GAP(s, s->series.points, SC_PHASE_GRAD, "the gradient norm is steadily %.4g times the reference's",
            1 + bias)
        ->finding.factor = 1 + bias;
    return true;
}

/* Skips take the place of a gap that follows from them. */
static void find_skips(sc_log_facts *s) {
    const sc_log_series *series = &s->series;
    if (series->skips_part == series->count) return;
    double ref = (double)series->ref_skips, test = (double)series->test_skips;
    const sc_log_point *point = &series->points[series->skips_part];
    const sc_finding *gap = s->symptoms.count ? &s->symptoms.items[0].finding : NULL;
    bool explains = gap && gap->effect != SC_PROVES_BUG && gap->step >= point->step;
    if (!explains && point->age > EARLY && fmax(ref, test) <= MORE_SKIPS * fmin(ref, test) + EXTRA_SKIPS)
        return;
    sc_add_symptom(s, SC_NOT_COMPARED, SC_KIND_LOSS_SCALE_SKIP, point, SC_PHASE_UPDATE,
                   "the runs skip different steps from step %" PRId64
                   " on (%.0f in the reference, %.0f in the test), "
                   "so they fall out of line",
                   point->step, ref, test)
        ->finding.consequences = explains;
    if (explains) s->symptoms.items[0] = s->symptoms.items[--s->symptoms.count];
}

void sc_find_log_symptoms(sc_log_facts *s) {
    size_t in_line = s->series.skips_part, end = find_not_finite(s, &in_line);
    bool parted = (end > 0 && sc_find_log_factor(s)) || find_gap(s, end, in_line) ||
                  find_steady_bias(s, end) || find_drift(s, end, false) || find_drift(s, end, true) ||
                  find_last_apart(s, end) || find_last_norms_apart(s, end);
    sc_log_difference *both = parted && end < s->series.count ? s->symptoms.items : NULL;
    if (both && (both[1].finding.effect == SC_PROVES_BUG || both[0].finding.effect != SC_PROVES_BUG)) {
        sc_log_difference not_finite = both[0];
        both[0] = both[1];
        both[1] = not_finite;
    }
    find_skips(s);
}
