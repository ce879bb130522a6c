/* Goes through the steps until the runs part: the loss, the factor that all gradients share, and the update.
 */
#include "judge/gather.h"

enum { INDEPENDENT_VALUES = 4096 }; /* the errors of more are not independent, so they add no certainty */

static const double SKETCHED_NORM = 0.07, /* how well a sketch gives one */
    LEAST_THRESHOLD = 0.1;                /* of a clip that was not seen */

static int count_wrong(const sc_facts *facts, int step) {
    int wrong = 0;
    for (int whole = 0; whole < facts->wholes; whole++)
        wrong += sc_whole_at(facts, whole)->used && sc_gradient_is_wrong(facts, step, whole);
    return wrong;
}

/* Each whole counts by how precise it is, not by how large. */
static double common_factor(const sc_facts *facts, int step, bool of_twin) {
    double along = 0, weight = 0;
    for (int whole = 0; whole < facts->wholes; whole++) {
        const sc_gradient *g = &facts->at[step].gradients[whole];
        const sc_diff *diff = of_twin ? &g->twin_diff : &g->diff;
        if (!g->testable) continue;
        double certainty = sqrt((double)SC_MIN(diff->count, INDEPENDENT_VALUES)) / (g->noise * g->noise);
        along += certainty * diff->diff_ref;
        weight += certainty * diff->ref2;
    }
    return weight > 0 ? 1 + along / weight : 1;
}

static double factor_limit(const sc_facts *facts, int step) {
    const sc_step_facts *at = &facts->at[step];
    sc_factor_evidence seen = {.has_twin = facts->has_twin,
                               .along_share = facts->along_share,
                               .batch_recut = facts->ref->world > 1 || sc_batch_is_recut(facts, step),
                               .clip_may_act =
                                   at->clip_acts || sc_trace_step(facts->test, 0, step)->loss_factor >= 1};
    for (int other = 1; other <= facts->steps; other++)
        if (facts->at[other].twin && !facts->at[other].clip_acts)
            seen.twin_factor = fmax(seen.twin_factor, fabs(common_factor(facts, other, true) - 1));
    for (int whole = 0, count = 0; whole < facts->wholes; whole++)
        if (at->gradients[whole].testable)
            seen.model_noise +=
                (at->gradients[whole].noise / at->gradients[whole].size - seen.model_noise) / ++count;
    return sc_with_drift(facts, step, sc_factor_limit(facts->arithmetic, &seen));
}

bool sc_batch_is_recut(const sc_facts *facts, int step) {
    return facts->at[step].batch.groups > 1 ||
           sc_micro_batches(facts->test, step) != sc_micro_batches(facts->ref, step);
}

/* A test in fp16 cannot take as small a loss as its reference, so its clip may act while that one's is idle.
 */
static bool clips_alone(const sc_facts *facts, int step) {
    const sc_step_facts *at = &facts->at[step];
    const sc_step *ours = sc_trace_step(facts->test, 0, step);
    if (!(ours->loss_factor > sc_trace_step(facts->ref, 0, step)->loss_factor && at->factor < 1))
        return false;
    double norm = at->factor * at->ref_norm * ours->loss_factor,
           tolerance = at->factor_limit + (facts->sketched ? SKETCHED_NORM : 0);
    return isnan(ours->max_norm) ? sc_round_near(norm, tolerance) >= LEAST_THRESHOLD
                                 : fabs(norm / ours->max_norm - 1) <= tolerance;
}

bool sc_factor_is_off(const sc_facts *facts, int step) {
    const sc_step_facts *at = &facts->at[step];
    double stale = at->batch.stale_count;
    /* A clip takes away all of a stale count's factor if it acts in both runs, and some if it acts in one. */
    bool may_clip = at->clip_acts || sc_trace_step(facts->test, 0, step)->loss_factor >= 1,
         partly_clipped = may_clip && at->factor > fmin(stale, 1) && at->factor < fmax(stale, 1);
    return !clips_alone(facts, step) && !partly_clipped && !(fabs(at->factor - 1) <= at->factor_limit) &&
           !(fabs(at->factor / stale - 1) <= at->factor_limit);
}

/* Rounding that one token makes much of scales the gradients below it, and through a clip's norm all others.
 * So does a fault within those gradients' limits, and only a wider type can tell the two apart. */
static bool factor_may_be_noise(const sc_facts *facts, const sc_step_facts *at) {
    double noise = 0;
    /* The step before may have shown that of the same factor. */
    bool one_lacks_it = at[-1].unsure_factor && fabs(at->factor - at[-1].factor) <= at->factor_limit;
    for (const sc_gradient *g = at->gradients; g < at->gradients + facts->wholes; g++) {
        noise = hypot(noise, g->noise);
        if (!g->testable || sc_has_few_values(g->diff.count)) continue;
        double own = sc_diff_scale(&g->diff), off = fabs(own - at->factor);
        one_lacks_it |= off > g->noise / g->size && off > fabs(own - 1);
    }
    return facts->arithmetic->narrow && facts->has_twin &&
           (one_lacks_it || (at->clip_acts && fabs(at->factor - 1) * at->ref_norm <= noise));
}

static sc_status compare_gradients(sc_facts *facts, int step, sc_error *err) {
    sc_step_facts *at = &facts->at[step];
    at->factor = common_factor(facts, step, false);
    at->factor_limit = factor_limit(facts, step);
    at->wrong_gradients = count_wrong(facts, step);
    at->clip_acts |= clips_alone(facts, step);
    bool off = sc_factor_is_off(facts, step);
    if (!(off || at->wrong_gradients) || !(at->factor > 0 && isfinite(at->factor))) return SC_OK;
    SC_TRY(sc_gather_errors(facts, step, at->factor, err));
    /* A factor that some gradients have and others lack is no common one. */
    bool common = !count_wrong(facts, step);
    at->unsure_factor = off && !at->wrong_gradients && factor_may_be_noise(facts, at);
    if (common) at->wrong_gradients = 0;
    at->wrong_factor = off && !at->wrong_gradients && !at->unsure_factor;
    return common ? SC_OK : sc_gather_errors(facts, step, 1, err);
}

sc_status sc_gather_steps(sc_facts *facts, sc_error *err) {
    for (int step = 1; step <= facts->steps; step++) {
        sc_step_facts *at = &facts->at[step];
        at->loss = sc_compare_losses(facts, step);
        if (facts->parted || step > facts->lock_steps || step > facts->same_batch_steps) continue;
        SC_TRY(compare_gradients(facts, step, err));
        facts->compared_steps = step;
        facts->parted = at->wrong_gradients || at->wrong_factor || at->loss.wrong;
        if (facts->parted || step == facts->lock_steps) continue;
        sc_gather_update(facts, step);
        facts->parted = at->update.wrong;
    }
    return SC_OK;
}
