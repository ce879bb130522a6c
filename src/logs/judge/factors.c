/* Constant factors between two logs. A wrong reduction over N ranks leaves N, 1/N, sqrt N or ln N. */
#include <inttypes.h>
#include <stdlib.h>

#include "logs/judge/facts.h"

typedef struct {
    double median, spread; /* most ratios are within `spread` of the median, relatively */
    double digits, moved;  /* what printing can do to a ratio, and how far the reference moved, relatively */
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
        if (!sc_pair_finite(pair) || !(fmin(fabs(pair->ref), fabs(pair->test)) > CLEARLY * pair->slack) ||
            !isnormal(pair->test / pair->ref))
            continue;
        if (!found.count) found.first = &series->points[i];
        found.digits = fmax(found.digits, pair->slack / fmin(fabs(pair->ref), fabs(pair->test)));
        found.moved =
            fmax(found.moved, fabs(pair->ref / (norms ? found.first->norm.ref : found.first->loss.ref) - 1));
        values[found.count++] = pair->test / pair->ref;
    }
    if (!found.count) return found;
    qsort(values, found.count, sizeof *values, by_size);
    found.median = values[found.count / 2];
    for (size_t i = 0; i < found.count; i++) values[i] = fabs(values[i] / found.median - 1);
    qsort(values, found.count, sizeof *values, by_size);
    found.spread = values[SC_MIN((size_t)((double)found.count * MOST_AGREE), found.count - 1)];
    return found;
}

double sc_norm_ratio(const sc_log_series *series) { return first_ratios(series, true, FIRST_FEW).median; }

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

/* Accumulation steps may be any whole number. */
static named_factor name_whole_factor(double factor, double tolerance) {
    named_factor name = name_factor(factor, tolerance);
    double above_one = factor < 1 ? 1 / factor : factor, whole = round(above_one);
    if (name.size && !name.root) return name;
    bool near =
        whole > 1 && whole < INT16_MAX && fabs(above_one - whole) <= fmin(whole * tolerance, NEAR_WHOLE);
    return (named_factor){near ? (int)whole : 0, false, factor < 1};
}

/* The same ratio at every step, while the values move too much for it to be a constant gap. */
static bool is_constant(ratios found) {
    double size = fabs(found.median - 1);
    double tolerance = found.count < FEWEST_ALIKE ? EXACT_FACTOR : NEAR_FACTOR * fmin(size, 1);
    return found.count > 1 && size > NEAR_FACTOR + CLEARLY * found.digits &&
           found.spread <= tolerance + found.digits &&
           found.moved * fmin(size, 1) > CLEARLY * found.spread + found.digits;
}

static const char *factor_text(sc_arena *arena, named_factor name) {
    return sc_format(arena, "%s%s%d", name.inverse ? "1/" : "", name.root ? "sqrt " : "", name.size);
}

static sc_log_difference *with_factor(double factor, sc_log_difference *found) {
    found->finding.factor = factor;
    return found;
}

static sc_log_difference *find_loss_factor(sc_log_facts *facts, ratios loss, ratios norm) {
    if (!loss.count) return NULL;
    const sc_log_pair *pair = &loss.first->loss;
    double first = pair->test / pair->ref;
    named_factor name = name_whole_factor(first, NEAR_FACTOR + loss.digits);
    /* With plain SGD a scaled loss also trains differently, and only the first ratio holds. */
    bool steady =
        is_constant(loss) || (loss.count >= FEWEST_ALIKE &&
                              fmax(loss.spread, fabs(loss.median / first - 1)) < STEADY + loss.digits);
    bool exact =
        loss.first->age == 1 && name_whole_factor(first, EXACT_FACTOR + pair->slack / fabs(pair->ref)).size;
    if (!name.size || !(steady || exact)) return NULL;
    const char *factor = factor_text(facts->arena, name);
    if (sc_pair_finite(&loss.first->norm) && steady && fabs(norm.median - 1) < STEADY)
        return with_factor(
            first,
            sc_add_symptom(facts, SC_JOBS_DIFFER, SC_KIND_LOGGED_VALUE_DIFFERS, loss.first, SC_PHASE_LOSS,
                           "the logged loss is %s times the reference's, while the gradient norms agree",
                           factor));
    sc_log_difference *found = sc_add_symptom(
        facts, SC_PROVES_BUG, SC_KIND_LOSS_NOT_DIVIDED, loss.first, SC_PHASE_LOSS,
        "the loss is %s times the reference's from step %" PRId64 " on", factor, loss.first->step);
    if (!sc_pair_finite(&loss.first->norm))
        found->finding.next = "check where the loss is divided by the number of micro-batches or ranks; log "
                              "the gradient norm to see whether training is scaled too";
    return with_factor(first, found);
}

static sc_log_difference *find_loss_offset(sc_log_facts *facts) {
    const sc_log_series *series = &facts->series;
    const sc_log_point *first = sc_first_loss(series), *second = first ? first + 1 : NULL;
    if (!first || second == series->points + series->count || !sc_pair_finite(&second->loss)) return NULL;
    double gap = first->loss.test - first->loss.ref,
           noise = FAR_AT_FIRST * facts->limits.loss + first->loss.slack;
    int size = group_size_near(exp(fabs(gap)), fmin(fmax(noise, OFFSET_AT_LEAST), OFFSET_AT_MOST));
    if (!size || !(fabs((second->loss.test - second->loss.ref) / gap - 1) < OFFSET_AT_MOST) ||
        sc_log_setting_number(series->ref, "padded_vocab_size", 0) !=
            sc_log_setting_number(series->test, "padded_vocab_size", 0))
        return NULL;
    sc_log_difference *found = sc_add_symptom(
        facts, SC_PROVES_BUG, SC_KIND_VOCAB_LOSS_LOCAL, first, SC_PHASE_LOSS,
        "the loss is %s by ln %d from step %" PRId64 " on, as if the softmax had %s%d times the entries",
        gap > 0 ? "higher" : "lower", size, first->step, gap > 0 ? "" : "1/", size);
    found->finding.error = fabs(gap);
    return found;
}

/* Bits against nats, or a sum over tokens against their mean. */
static sc_log_difference *find_scaled_loss(sc_log_facts *facts, ratios loss, ratios norm) {
    if (!is_constant(loss)) return NULL;
    bool trains_so = is_constant(norm) && fabs(norm.median / loss.median - 1) < STEADY;
    sc_log_difference *found =
        trains_so
            ? sc_add_symptom(facts, SC_PROVES_BUG, SC_KIND_LOSS_NOT_DIVIDED, loss.first, SC_PHASE_LOSS,
                             "the loss and the gradient norm are %.4g times the reference's at every step",
                             loss.median)
            : sc_add_symptom(facts, SC_JOBS_DIFFER, SC_KIND_LOGGED_VALUE_DIFFERS, loss.first, SC_PHASE_LOSS,
                             "the logged loss is %.4g times the reference's at every step, so it is scaled "
                             "in another way",
                             loss.median);
    found->finding.next = "check what each run divides its loss by, and in which unit it logs it";
    return with_factor(loss.median, found);
}

/* A norm that was logged after clipping stands still, and agrees whatever the gradients are. */
static bool norm_moves(const sc_log_series *series, const sc_log_point *first) {
    for (const sc_log_point *p = first; p < series->points + series->count && p < first + FIRST_FEW; p++)
        if (sc_pair_finite(&p->norm) && fabs(p->norm.ref / first->norm.ref - 1) > NORM_MOVES) return true;
    return false;
}

/* Where masks are unequal, one rank's share of the loss is no steady fraction of it. */
static sc_log_difference *find_share_of_loss(sc_log_facts *facts, ratios loss, ratios norm) {
    if (loss.count < FEWEST_ALIKE || norm.count < FEWEST_ALIKE) return NULL;
    double first = loss.first->loss.test / loss.first->loss.ref;
    bool far = fmax(first, loss.median) < RANKS_SHARE || fmin(first, loss.median) > 1 / RANKS_SHARE;
    if (!far || fabs(norm.median - 1) + norm.spread > NEAR_FACTOR || !norm_moves(&facts->series, norm.first))
        return NULL;
    return with_factor(
        loss.median,
        sc_add_symptom(facts, SC_JOBS_DIFFER, SC_KIND_LOGGED_VALUE_DIFFERS, loss.first, SC_PHASE_LOSS,
                       "the logged loss is about %.2g times the reference's, while the gradient norms agree",
                       loss.median));
}

static sc_log_difference *find_norm_factor(sc_log_facts *facts, ratios loss, ratios norm) {
    if (!norm.count) return NULL;
    const sc_log_point *first = norm.first;
    double factor = first->norm.test / first->norm.ref,
           digits = first->norm.slack / fmin(first->norm.ref, first->norm.test);
    bool at_start = first->age == 1 && !facts->series.ages_unknown, clean = at_start && sc_same_start(facts);
    named_factor name =
        clean ? name_factor(factor, fmax(facts->limits.norm, NEAR_FACTOR) + digits) : (named_factor){0};
    if (clean && fabs(factor - 1) <= facts->limits.norm) return NULL;
    if (!name.size && is_constant(norm)) name = name_whole_factor(norm.median, NEAR_FACTOR);
    if (!name.size) { /* other weights, or chaos, blur each ratio but not their median */
        if (!at_start) norm = first_ratios(&facts->series, true, MOST_RATIOS);
        if (norm.count < FEWEST_ALIKE) return NULL;
        name = name_factor(factor = norm.median, BLURRED_FACTOR);
        if (norm.spread > (name.root ? STEADY : BLURRED_SPREAD)) name = (named_factor){0};
    }
    bool vast =
        fmax(factor, 1 / factor) > VAST && norm.spread < VAST_SPREAD && fabs(loss.median - 1) < STEADY;
    if (!name.size && !vast) return NULL;
    bool root = name.size && name.root;
    sc_kind kind = name.inverse ? SC_KIND_GRAD_NORM_PARTIAL : SC_KIND_GRAD_NORM_COUNTS_REPLICAS;
    const char *text =
        name.size ? factor_text(facts->arena, name) : sc_format(facts->arena, "about %.3g", factor);
    return with_factor(
        factor, sc_add_symptom(facts, SC_PROVES_BUG, root ? kind : SC_KIND_GRAD_WRONG_DIVISOR, first,
                               root ? SC_PHASE_NORM : SC_PHASE_GRAD,
                               "the gradient norm is %s times the reference's from step %" PRId64 " on", text,
                               first->step));
}

sc_log_difference *sc_find_log_factor(sc_log_facts *facts) {
    ratios loss = first_ratios(&facts->series, false, FIRST_FEW),
           norm = first_ratios(&facts->series, true, FIRST_FEW);
    sc_log_difference *found = find_loss_factor(facts, loss, norm);
    if (!found) found = find_loss_offset(facts);
    if (!found) found = find_scaled_loss(facts, loss, norm);
    if (!found) found = find_share_of_loss(facts, loss, norm);
    if (!found) found = find_norm_factor(facts, loss, norm);
    if (found) found->unmistakable = true;
    return found;
}
