/* Constant factors between two logs. A wrong reduction over N ranks leaves N, 1/N, sqrt N or ln N. */
#include <inttypes.h>
#include <stdlib.h>

#include "logs/judge/signs.h"

enum { MOST_RATIOS = 32, FIRST_RATIOS = 5, FEWEST_RATIOS = 3 };

typedef struct {
    double median, spread; /* three in four ratios are within `spread` of the median, relatively */
    size_t count;
    const sc_log_point *first;
} ratios;

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static ratios first_ratios(const sc_log_series *series, bool norms, size_t most) {
    double values[MOST_RATIOS];
    ratios found = {.median = NAN};
    for (size_t i = 0; i < series->count && found.count < most; i++) {
        const sc_log_pair *pair = norms ? &series->points[i].norm : &series->points[i].loss;
        if (!sc_pair_finite(pair) || !(fmin(fabs(pair->ref), fabs(pair->test)) > 10 * pair->slack) ||
            !isnormal(pair->test / pair->ref))
            continue;
        if (!found.count) found.first = &series->points[i];
        values[found.count++] = pair->test / pair->ref;
    }
    if (!found.count) return found;
    qsort(values, found.count, sizeof *values, by_size);
    found.median = values[found.count / 2];
    for (size_t i = 0; i < found.count; i++) values[i] = fabs(values[i] / found.median - 1);
    qsort(values, found.count, sizeof *values, by_size);
    found.spread = values[found.count * 3 / 4];
    return found;
}

double sc_norm_ratio(const sc_log_series *series) { return first_ratios(series, true, FIRST_RATIOS).median; }

/* Any large number is near a whole one, so past 8 only the usual sizes of a group count. */
static int group_size_near(double value, double tolerance) {
    static const int sizes[] = {2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024};
    for (size_t i = 0; i < SC_COUNT(sizes); i++)
        if (fabs(value / sizes[i] - 1) <= tolerance) return sizes[i];
    return 0;
}

typedef struct {
    int size; /* 0: the factor has no name */
    bool root, inverse;
} named_factor;

static named_factor name_factor(double factor, double tolerance) {
    double above_one = factor < 1 ? 1 / factor : factor;
    named_factor name = {group_size_near(above_one, tolerance), false, factor < 1};
    int squared = group_size_near(above_one * above_one, 2 * tolerance);
    if (!name.size && (squared & (squared - 1)) == 0) name = (named_factor){squared, true, factor < 1};
    return name;
}

static const char *factor_text(sc_arena *arena, named_factor name) {
    return sc_format(arena, "%s%s%d", name.inverse ? "1/" : "", name.root ? "sqrt " : "", name.size);
}

static bool find_loss_factor(sc_arena *arena, const sc_log_series *series, sc_log_sign *out) {
    ratios loss = first_ratios(series, false, FIRST_RATIOS);
    if (!loss.count) return false;
    double first = loss.first->loss.test / loss.first->loss.ref;
    named_factor name = name_factor(first, 0.01);
    /* With plain SGD a scaled loss also trains differently, and only the first ratio holds. */
    bool steady = loss.count >= FEWEST_RATIOS && loss.spread < 0.03 && fabs(loss.median / first - 1) < 0.03;
    const sc_log_pair *norm = &loss.first->norm;
    bool exact = loss.first->age == 1 &&
                 name_factor(first, 2e-4 + loss.first->loss.slack / fabs(loss.first->loss.ref)).size;
    if (!name.size || name.root || !(steady || exact)) return false;
    if (sc_pair_finite(norm) && steady && fabs(sc_norm_ratio(series) - 1) < 0.03)
        *out = sc_log_sign_at(arena, SC_SETUP, SC_KIND_LOGGED_VALUE_DIFFERS, loss.first, SC_PHASE_LOSS,
                              "the logged loss is %s times the reference's, while the gradient norms agree",
                              factor_text(arena, name));
    else
        *out = sc_log_sign_at(arena, SC_BUG, SC_KIND_LOSS_NOT_DIVIDED, loss.first, SC_PHASE_LOSS,
                              "the loss is %s times the reference's from step %" PRId64 " on",
                              factor_text(arena, name), loss.first->step);
    if (out->finding.answer == SC_BUG && !sc_pair_finite(norm))
        out->finding.next = "check where the loss is divided by the number of micro-batches or ranks; log "
                            "the gradient norm to see whether training is scaled too";
    out->finding.factor = first;
    return true;
}

static bool find_loss_offset(sc_arena *arena, const sc_log_series *series, const sc_log_limits *limits,
                             sc_log_sign *out) {
    const sc_log_point *first = sc_first_loss(series), *second = first ? first + 1 : NULL;
    if (!first || second == series->points + series->count || !sc_pair_finite(&second->loss)) return false;
    double gap = first->loss.test - first->loss.ref,
           tolerance = fmin(fmax(2 * limits->loss + first->loss.slack, 5e-3), 0.05);
    int size = group_size_near(exp(fabs(gap)), tolerance);
    if (!size || !(fabs((second->loss.test - second->loss.ref) / gap - 1) < 0.05)) return false;
    if (sc_log_setting_number(series->ref, "padded_vocab_size", 0) !=
        sc_log_setting_number(series->test, "padded_vocab_size", 0))
        return false;
    *out = sc_log_sign_at(arena, SC_BUG, SC_KIND_VOCAB_LOSS_LOCAL, first, SC_PHASE_LOSS,
                          "the loss is %s by ln %d from step %" PRId64
                          " on, as if the softmax had %s%d times the entries",
                          gap > 0 ? "higher" : "lower", size, first->step, gap > 0 ? "" : "1/", size);
    out->finding.error = fabs(gap);
    return true;
}

/* A norm that was logged after clipping stands still, and agrees whatever the gradients are. */
static bool norm_moves(const sc_log_series *series, const sc_log_point *first) {
    for (const sc_log_point *p = first; p < series->points + series->count && p < first + FIRST_RATIOS; p++)
        if (sc_pair_finite(&p->norm) && fabs(p->norm.ref / first->norm.ref - 1) > 0.05) return true;
    return false;
}

/* Where masks are unequal, one rank's share of the loss is no steady fraction of it. */
static bool find_share_of_loss(sc_arena *arena, const sc_log_series *series, sc_log_sign *out) {
    ratios loss = first_ratios(series, false, FIRST_RATIOS), norm = first_ratios(series, true, FIRST_RATIOS);
    if (loss.count < FEWEST_RATIOS || norm.count < FEWEST_RATIOS) return false;
    double first = loss.first->loss.test / loss.first->loss.ref;
    bool far = fmax(first, loss.median) < 0.75 || fmin(first, loss.median) > 1 / 0.75;
    if (!far || fabs(norm.median - 1) + norm.spread > 0.01 || !norm_moves(series, norm.first)) return false;
    *out = sc_log_sign_at(
        arena, SC_SETUP, SC_KIND_LOGGED_VALUE_DIFFERS, loss.first, SC_PHASE_LOSS,
        "the logged loss is about %.2g times the reference's, while the gradient norms agree", loss.median);
    out->finding.factor = loss.median;
    return true;
}

static bool find_norm_factor(sc_arena *arena, const sc_log_series *series, const sc_log_limits *limits,
                             sc_log_sign *out) {
    ratios norm = first_ratios(series, true, FIRST_RATIOS);
    if (!norm.count) return false;
    const sc_log_point *first = norm.first;
    double factor = first->norm.test / first->norm.ref;
    bool clean = first->age == 1 && !series->ages_unknown && sc_same_start(series, limits);
    named_factor name =
        clean ? name_factor(factor, fmax(limits->norm, 0.01) +
                                        first->norm.slack / fmin(first->norm.ref, first->norm.test))
              : (named_factor){0};
    if (clean && fabs(factor - 1) <= limits->norm) return false;
    if (!name.size) { /* other weights, or chaos, blur each ratio but not their median */
        if (first->age > 1 || series->ages_unknown) norm = first_ratios(series, true, MOST_RATIOS);
        if (norm.count < FEWEST_RATIOS) return false;
        name = name_factor(norm.median, 0.04);
        if (norm.spread > (name.root ? 0.03 : 0.12)) name.size = 0;
        factor = norm.median;
    }
    bool vast = fmax(factor, 1 / factor) > 16 && norm.spread < 0.75 &&
                fabs(first_ratios(series, false, FIRST_RATIOS).median - 1) < 0.03;
    if (!name.size && !vast) return false;
    sc_kind kind = !name.root     ? SC_KIND_GRAD_WRONG_DIVISOR
                   : name.inverse ? SC_KIND_GRAD_NORM_PARTIAL
                                  : SC_KIND_GRAD_NORM_COUNTS_REPLICAS;
    *out = sc_log_sign_at(arena, SC_BUG, name.size ? kind : SC_KIND_GRAD_WRONG_DIVISOR, first,
                          name.size && name.root ? SC_PHASE_NORM : SC_PHASE_GRAD,
                          "the gradient norm is %s times the reference's from step %" PRId64 " on",
                          name.size ? factor_text(arena, name) : sc_format(arena, "about %.3g", factor),
                          first->step);
    out->finding.factor = factor;
    return true;
}

bool sc_find_log_factor(sc_arena *arena, const sc_log_series *series, const sc_log_limits *limits,
                        sc_log_sign *out) {
    if (!find_loss_factor(arena, series, out) && !find_loss_offset(arena, series, limits, out) &&
        !find_share_of_loss(arena, series, out) && !find_norm_factor(arena, series, limits, out))
        return false;
    out->unmistakable = true;
    return true;
}
