/* Faults of clipping: every gradient points the right way, and only its length is wrong. */
#include <math.h>

#include "judge/blame.h"
#include "judge/sketches.h"

typedef struct {
    double *norm2;               /* by rank, of all that it holds */
    sc_diff *pooled;             /* by rank */
    double lowest, highest;      /* factor of any part */
    double sums_spread;          /* the least spread of factors that would explain the sketches */
    double unclipped2, clipped2; /* over parts whose norm after backward is known */
    const sc_whole *odd_one;     /* its factor is not that of its rank's other parts */
    bool parallel;
} lengths;

static bool is_sum_of_shards(const sc_part *part, const sc_whole *whole) {
    return part->values.sketch && SC_MIN(sc_map_count(&part->piece->map, whole->index),
                                         sc_tensor_count(&part->entry->tensor)) < sc_whole_count(whole);
}

/* Shards that are clipped by different factors add up to a sketch that is no multiple of the right one, so
 * the other gradients must show how far the ranks' factors are apart. */
static void measure_lengths(const sc_failure *f, const sc_whole *whole, lengths *l) {
    sc_arena scratch = {0};
    const sc_gradient *gradient = &f->trial->evidence[f->step].gradients[whole->index];
    sc_parts parts = sc_whole_parts(&scratch, &f->trial->layout, whole->index, SC_AT_GRAD, f->step);
    sc_values ref;
    if (!sc_whole_values(&scratch, f->trial->reference, whole->index, SC_AT_GRAD, f->step, &ref))
        parts.count = 0;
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
        if (!gradient->telling || sqrt(diff.ref2) < 4 * gradient->limit) continue;
        if (is_sum_of_shards(part, whole)) {
            part->values.scale /= factor;
            double left = sqrt(sc_map_measure(&part->map, whole->index, &ref, &part->values).diff2);
            l->sums_spread = fmax(l->sums_spread, (left - gradient->limit) * factor / sqrt(diff.ref2));
            l->parallel &= factor > 0;
            if (left > gradient->limit) continue;
            part->values.scale *= factor;
        }
        if (l->pooled[rank].count && fabs(factor / sc_diff_scale(&l->pooled[rank]) - 1) >
                                         gradient->limit / sqrt(diff.ref2) + f->factor_limit)
            l->odd_one = whole;
        sc_diff_add(&l->pooled[rank], &diff);
        l->lowest = fmin(l->lowest, factor);
        l->highest = fmax(l->highest, factor);
        part->values.scale /= factor;
        l->parallel &=
            factor > 0 &&
            sqrt(sc_map_measure(&part->map, whole->index, &ref, &part->values).diff2) <= gradient->limit;
    }
    sc_arena_free(&scratch);
}

static bool near(double a, double b, double tolerance) { return fabs(a / b - 1) <= tolerance; }

/* Whether some division of the ranks into data-parallel groups makes the sum of all their squares the
 * threshold's. */
static bool counts_every_copy(const sc_failure *f, const lengths *l, double threshold, double tolerance) {
    double total2 = 0;
    for (int rank = 0; rank < f->trial->test->world; rank++) total2 += l->norm2[rank];
    for (int groups = 1; groups <= f->trial->test->world; groups++)
        if (f->trial->test->world % groups == 0 && near(sqrt(total2 / groups), threshold, tolerance))
            return true;
    return false;
}

static void report(sc_failure *f, sc_standing standing, sc_kind kind, const char *tensor, const char *what) {
    sc_trial *trial = f->trial;
    sc_finding *finding = SC_FIND(trial, standing, kind, tensor, f->step, SC_PHASE_NORM, "%s", what);
    finding->factor = f->factor;
    finding->error = fmax(fabs(f->factor - 1), f->factor_limit);
    finding->limit = f->factor_limit;
    if (standing != SC_FAILURE)
        finding->next = "clip at the same threshold in both runs (Megatron-LM: `--clip-grad`)";
    for (int rank = 0; rank < trial->test->world; rank++) sc_finding_add_rank(trial, finding, rank);
}

/* Sketches give the factor exactly, and a norm only to a few percent. So the reference's norm is taken to be
 * a round threshold, if there is one nearby that makes the test's round too. */
static double exact_threshold(const sc_failure *f, double estimate, double tolerance) {
    double round = sc_round_near(estimate, 0.07);
    return round > 0 && sc_round_near(round * f->factor, tolerance) > 0 ? round : estimate;
}

bool sc_blame_clip(sc_failure *f) {
    sc_trial *trial = f->trial;
    const sc_step_evidence *evidence = &trial->evidence[f->step];
    bool after_idle_step = f->step > 1 && sc_trace_step(trial->test, 0, f->step)->loss_factor == 1;
    if (!after_idle_step && !evidence->clip_acts) return false;
    int world = trial->test->world;
    lengths l = {SC_NEW(trial->arena, double, world), SC_NEW(trial->arena, sc_diff, world), INFINITY,
                 .parallel = true};
    SC_EACH (const sc_whole, whole, &trial->reference->wholes) measure_lengths(f, whole, &l);
    if (!l.parallel || l.highest - l.lowest < l.sums_spread) return false;
    double tolerance = fmax(f->factor_limit / 2, 1e-4),
           threshold = evidence->ref_norm * sc_trace_step(trial->ref, 0, f->step)->loss_factor;
    double scale = threshold / evidence->ref_norm;
    if (sc_trial_sketched(trial)) threshold = exact_threshold(f, threshold, tolerance);
    double own_norm = f->factor * threshold;
    bool local = false, uniform = f->only_factor;
    for (int rank = 0; rank < world; rank++)
        local |= evidence->clip_acts && near(sqrt(l.norm2[rank]) * scale, threshold, tolerance);
    bool ours_known = !isnan(sc_trace_step(trial->test, 0, f->step)->max_norm),
         theirs_known = !isnan(sc_trace_step(trial->ref, 0, f->step)->max_norm);
    bool unclipped =
        !ours_known && l.unclipped2 > 0 && near(sqrt(l.clipped2), sqrt(l.unclipped2), 0.05) && f->factor > 1;
    if (l.odd_one && !after_idle_step) return false;
    if (l.odd_one) {
        report(f, SC_FAILURE, SC_KIND_CLIP_ON_ONE_RANK, l.odd_one->name,
               "on some ranks this gradient is not clipped by the same factor as the others");
    } else if (!uniform || (local && f->factor > 1)) {
        report(f, SC_FAILURE, SC_KIND_GRAD_NORM_PARTIAL, "grad_norm",
               "the gradients are right, but each rank clips by the norm of its own part");
    } else if (f->factor < 1 && evidence->clip_acts &&
               counts_every_copy(f, &l, threshold / scale, tolerance)) {
        report(f, SC_FAILURE, SC_KIND_GRAD_NORM_COUNTS_REPLICAS, "grad_norm",
               "the gradients are right, but the clipping norm counts every copy of a replicated weight");
    } else if (unclipped) {
        report(f, SC_DIFFERENCE, SC_KIND_HIDDEN_DEFAULT, "grad_norm",
               "the reference clips its gradients, and the test does not");
    } else if (!(ours_known && theirs_known) && sc_round_near(own_norm, tolerance) > 0 &&
               !(trial->test->world > 1 && sc_layout_explains(trial, f->factor * f->factor, tolerance))) {
        report(f, SC_DIFFERENCE, SC_KIND_HIDDEN_DEFAULT, "grad_norm",
               sc_format(trial->arena, "the test clips at %.2g, and the reference's norm is %.3g", own_norm,
                         threshold));
    } else if (after_idle_step) {
        report(
            f, SC_FAILURE, f->factor > 1 ? SC_KIND_GRAD_NORM_PARTIAL : SC_KIND_GRAD_NORM_COUNTS_REPLICAS,
            "grad_norm",
            sc_format(
                trial->arena,
                "the gradients are right, but they are clipped as if their norm were %.4g times what it is",
                1 / f->factor));
    } else {
        return false;
    }
    return true;
}
