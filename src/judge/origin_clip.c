/* Whether every gradient points the right way, and a clip gave it another length. */
#include "judge/origin.h"

static const double CLEAR_OF_NOISE = 4, /* limits: the factor of a smaller part says little */
    SAME_NORM = 1e-4,                   /* the least tolerance for two norms */
    SKETCHED_NORM = 0.07,               /* how well a sketch gives one */
    UNCLIPPED_NORM = 0.05;              /* between the norms after backward and at the step */

typedef struct {
    double *norm2;               /* by rank, of all that it holds */
    sc_diff *pooled;             /* by rank */
    double lowest, highest;      /* factor of any part */
    double sums_spread;          /* the least spread of factors that would explain the sketches */
    double unclipped2, clipped2; /* over parts whose norm after backward is known */
    const sc_whole *odd_one;     /* its factor is not that of its rank's other parts */
    double odd_factor;
    bool parallel;
} lengths;

static bool is_sum_of_shards(const sc_part *part, const sc_whole *whole) {
    return part->values.sketch && SC_MIN(sc_map_count(&part->piece->map, whole->index),
                                         sc_tensor_count(part->entry->tensor)) < sc_whole_count(whole);
}

/* Shards that are clipped by different factors add up to a sketch that is no multiple of the right one, so
 * the other gradients must show how far the ranks' factors are apart. */
static void measure_lengths(const sc_facts *facts, int step, const sc_whole *whole, lengths *l) {
    SC_SCRATCH(scratch);
    const sc_gradient *gradient = &facts->at[step].gradients[whole->index];
    sc_parts parts = sc_whole_parts(scratch, &facts->layout, whole->index, SC_AT_GRAD, step);
    sc_values ref;
    if (!sc_whole_values(scratch, facts->reference, whole->index, SC_AT_GRAD, step, &ref)) parts.count = 0;
    SC_EACH (sc_part, part, &parts) {
        int rank = part->piece->record->rank;
        sc_diff diff = sc_map_measure(&part->map, whole->index, &ref, &part->values);
        double factor = sc_diff_scale(&diff);
        l->norm2[rank] += sc_diff_test2(&diff);
        if (isfinite(part->entry->backward_norm) && part->entry->first < 0 &&
            diff.count == sc_tensor_count(&part->values.tensor)) {
            l->unclipped2 += pow(part->entry->backward_norm * part->values.scale, 2);
            l->clipped2 += sc_diff_test2(&diff);
        }
        if (!gradient->testable || sqrt(diff.ref2) < CLEAR_OF_NOISE * gradient->limit) continue;
        if (is_sum_of_shards(part, whole)) {
            part->values.scale /= factor;
            double left = sqrt(sc_map_measure(&part->map, whole->index, &ref, &part->values).diff2);
            l->sums_spread = fmax(l->sums_spread, (left - gradient->limit) * factor / sqrt(diff.ref2));
            l->parallel &= factor > 0;
            if (left > gradient->limit) continue;
            part->values.scale *= factor;
        }
        if (l->pooled[rank].count && fabs(factor / sc_diff_scale(&l->pooled[rank]) - 1) >
                                         gradient->limit / sqrt(diff.ref2) + facts->at[step].factor_limit) {
            l->odd_one = whole;
            l->odd_factor = factor;
        }
        sc_diff_add(&l->pooled[rank], &diff);
        l->lowest = fmin(l->lowest, factor);
        l->highest = fmax(l->highest, factor);
        part->values.scale /= factor;
        l->parallel &=
            factor > 0 &&
            sqrt(sc_map_measure(&part->map, whole->index, &ref, &part->values).diff2) <= gradient->limit;
    }
}

static bool near(double a, double b, double tolerance) { return fabs(a / b - 1) <= tolerance; }

/* Whether some division of the ranks into data-parallel groups makes the sum of all their squares the
 * threshold's. */
static bool counts_every_copy(const sc_facts *facts, const lengths *l, double threshold, double tolerance) {
    double total2 = 0;
    for (int rank = 0; rank < facts->test->world; rank++) total2 += l->norm2[rank];
    for (int groups = 1; groups <= facts->test->world; groups++)
        if (facts->test->world % groups == 0 && near(sqrt(total2 / groups), threshold, tolerance))
            return true;
    return false;
}

/* Sketches give the factor exactly, and a norm only to a few percent. So the reference's norm is taken to be
 * a round threshold, if there is one nearby that makes the test's round too. */
static double exact_threshold(double estimate, double factor, double tolerance) {
    double round = sc_round_near(estimate, SKETCHED_NORM);
    return round > 0 && sc_round_near(round * factor, tolerance) > 0 ? round : estimate;
}

sc_clipping sc_clipping_of(const sc_facts *facts, int step) {
    const sc_step_facts *at = &facts->at[step];
    const sc_step *ours = sc_trace_step(facts->test, 0, step), *theirs = sc_trace_step(facts->ref, 0, step);
    bool after_idle_step = step > 1 && ours->loss_factor >= 1;
    if (!after_idle_step && !at->clip_acts) return (sc_clipping){0};
    int world = facts->test->world;
    lengths l = {SC_NEW(facts->arena, double, world), SC_NEW(facts->arena, sc_diff, world), INFINITY,
                 .parallel = true};
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) measure_lengths(facts, step, whole, &l);
    if (!l.parallel || l.highest - l.lowest < l.sums_spread) return (sc_clipping){0};
    if (l.odd_one)
        return (sc_clipping){after_idle_step ? SC_CLIPS_UNEVENLY : SC_NOT_THE_CLIP, l.odd_one, l.odd_factor};

    double tolerance = fmax(at->factor_limit / 2, SAME_NORM), scale = theirs->loss_factor;
    sc_clipping clipping = {.threshold = at->ref_norm * scale};
    if (facts->sketched) clipping.threshold = exact_threshold(clipping.threshold, at->factor, tolerance);
    bool local = false;
    for (int rank = 0; rank < world; rank++)
        local |= at->clip_acts && near(sqrt(l.norm2[rank]) * scale, clipping.threshold, tolerance);
    if (!at->wrong_factor || (local && at->factor > 1))
        clipping.pattern = SC_CLIPS_BY_OWN_PART;
    else if (at->factor < 1 && at->clip_acts &&
             counts_every_copy(facts, &l, clipping.threshold / scale, tolerance))
        clipping.pattern = SC_CLIPS_COUNTING_COPIES;
    else if (isnan(ours->max_norm) && at->clip_acts && at->factor > 1 &&
             near(sqrt(l.clipped2), sqrt(l.unclipped2), UNCLIPPED_NORM))
        clipping.pattern = SC_CLIPS_NOT_AT_ALL;
    else if ((isnan(ours->max_norm) || isnan(theirs->max_norm)) &&
             sc_round_near(at->factor * clipping.threshold, tolerance) > 0 &&
             !(world > 1 && sc_layout_explains(facts, at->factor * at->factor, tolerance)))
        clipping.pattern = SC_CLIPS_AT_OTHER_THRESHOLD;
    else if (after_idle_step)
        clipping.pattern = SC_CLIPS_BY_OTHER_NORM;
    return clipping;
}
