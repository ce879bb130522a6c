/* Judges one step: the gradients less their common factor, that factor, and the loss. */
#include <math.h>

#include "judge/blame.h"
#include "judge/settings.h"

bool sc_gradient_fails(const sc_trial *trial, int step, int whole) {
    const sc_step_evidence *evidence = &trial->evidence[step];
    return !(evidence->gradients[whole].error <=
             evidence->gradients[whole].limit * hypot(1, evidence->weight_noise));
}

static int count_failures(const sc_trial *trial, int step) {
    int failures = 0;
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++)
        failures += sc_trial_whole(trial, whole)->used && sc_gradient_fails(trial, step, whole);
    return failures;
}

/* Each whole counts by how precise it is, not by how large. */
static double common_factor(const sc_trial *trial, int step, bool of_twin) {
    double along = 0, weight = 0;
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++) {
        const sc_gradient *g = &trial->evidence[step].gradients[whole];
        const sc_diff *diff = of_twin ? &g->twin_diff : &g->diff;
        if (!g->telling) continue;
        double precision = sqrt((double)SC_MIN(diff->count, 4096)) / (g->noise * g->noise);
        along += precision * diff->diff_ref;
        weight += precision * diff->ref2;
    }
    return weight > 0 ? 1 + along / weight : 1;
}

static double factor_limit(const sc_trial *trial, int step) {
    const sc_step_evidence *evidence = &trial->evidence[step];
    double limit = trial->limits.factor, measured = 0;
    for (int other = 1; other <= trial->steps; other++)
        if (trial->evidence[other].twin && !trial->evidence[other].clip_acts)
            measured = fmax(measured, fabs(common_factor(trial, other, true) - 1));
    /* Where the batch is cut another way, 1/count is rounded another way, and that moves every gradient
     * alike. */
    if (evidence->data_groups > 1 || trial->ref->world > 1 ||
        sc_micro_batches(trial->test, step) != sc_micro_batches(trial->ref, step))
        limit *= 2;
    if (evidence->clip_acts || sc_trace_step(trial->test, 0, step)->loss_factor == 1)
        limit = fmax(limit, trial->limits.clipped_factor);
    if (!trial->has_twin) limit = fmax(limit, trial->limits.assumed_noise);
    double typical = 0;
    for (int whole = 0, seen = 0; whole < sc_trial_wholes(trial); whole++)
        if (evidence->gradients[whole].telling)
            typical +=
                (evidence->gradients[whole].noise / evidence->gradients[whole].size - typical) / ++seen;
    /* Noise that is not independent from token to token moves the factor by a share of itself. */
    return fmax(fmax(limit, 3 * measured), trial->limits.ratio * typical / 16) *
           hypot(1, evidence->weight_noise);
}

static void keep_readings(sc_trial *trial, int step) {
    sc_verdict *verdict = trial->verdict;
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++) {
        const sc_gradient *g = &trial->evidence[step].gradients[whole];
        if (!g->telling) continue;
        SC_PUSH(&verdict->arena, &verdict->readings,
                (sc_reading){sc_strdup(&verdict->arena, sc_trial_whole(trial, whole)->name), step,
                             SC_PHASE_GRAD, g->error / g->size, g->noise / g->size,
                             g->limit * hypot(1, trial->evidence[step].weight_noise) / g->size});
    }
}

/* Reasons for which a failure of the gradients may be no fault of the program's. */
static void note_doubts(sc_trial *trial, int step) {
    double worst = 0;
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++) {
        const sc_gradient *g = &trial->evidence[step].gradients[whole];
        if (g->limit > 0) worst = fmax(worst, g->error / g->limit);
    }
    if (!trial->has_twin && worst > 1 && worst < trial->limits.assumed_doubt)
        SC_FIND(trial, SC_IN_DOUBT, SC_KIND_UNEXPLAINED, NULL, step, SC_PHASE_GRAD,
                "with no twin, a difference of this size may still be rounding")
            ->next =
            "use `shardcheck check`, or record a twin (`--steer --twin 1`) and pass it with `--twin`";
}

/* Some kernels sum in the narrow type itself, and the test may use one that the reference does not. */
static bool may_be_the_tests_noise(const sc_failure *failure) {
    const sc_trial *trial = failure->trial;
    if (sc_is_wide(trial->limits.unit) || !trial->has_twin || trial->test_twin || !failure->gradients ||
        !failure->sites.count)
        return false;
    const sc_finding *cause = sc_trial_first(trial, SC_FAILURE);
    bool vague =
        (cause->kind == SC_KIND_UNEXPLAINED) || (cause->phase == SC_PHASE_GRAD && !isfinite(cause->factor));
    for (int whole = 0; whole < sc_trial_wholes(trial) && vague; whole++) {
        const sc_gradient *g = &trial->evidence[failure->step].gradients[whole];
        vague = g->copies_gap <= g->copies_limit &&
                (!g->telling || g->error <= fmax(g->limit, 2 * SC_MOSTLY_NOISE * g->size));
    }
    SC_EACH (const sc_pass, pass, &trial->test->ranks[0].passes)
        vague &= !pass->compiled; /* its twin would run other code */
    return vague;
}

static void ask_for_test_twin(sc_trial *trial, int step) {
    trial->follow_up.test_twin = true;
    if (sc_trial_first(trial, SC_FAILURE)->phase != SC_PHASE_GRAD) return;
    SC_FIND(trial, SC_IN_DOUBT, SC_KIND_UNEXPLAINED, NULL, step, SC_PHASE_GRAD,
            "a few gradients are off by an amount that noisier kernels in the test could cause")
        ->next = "use `shardcheck check`, which then measures the test's own noise";
}

sc_status sc_check_step(sc_trial *trial, int step, bool *well, sc_error *err) {
    sc_failure failure = {.trial = trial,
                          .step = step,
                          .loss = sc_read_loss(trial, step),
                          .factor = common_factor(trial, step, false),
                          .factor_limit = factor_limit(trial, step)};
    bool off = !(fabs(failure.factor - 1) <= failure.factor_limit) &&
               !(fabs(failure.factor / sc_stale_count_factor(trial, step) - 1) <= failure.factor_limit);
    failure.gradients = count_failures(trial, step);
    if ((off || failure.gradients) && failure.factor > 0 && isfinite(failure.factor)) {
        SC_TRY(sc_measure_gradients(trial, step, failure.factor, err));
        int left = count_failures(trial, step);
        failure.only_factor = off && !left;
        /* A factor that some gradients have and others lack is no common one. */
        if (left)
            SC_TRY(sc_measure_gradients(trial, step, 1, err));
        else
            failure.gradients = 0;
        if (left && !failure.gradients) failure.only_factor = off;
    }
    keep_readings(trial, step);
    *well = !failure.gradients && !failure.only_factor && (failure.loss.right || failure.loss.by_weighting);
    if (!failure.loss.known)
        sc_verdict_note(trial->verdict,
                        "no loss was seen in one of the runs, so only the gradients were compared");
    if (*well && failure.loss.by_weighting)
        sc_verdict_note(trial->verdict,
                        "the losses are weighted differently before `backward`; the gradients agree");
    if (*well) {
        *well = step > 1 || sc_check_faint_parts(trial); /* such a fault is there from the start */
        return SC_OK;
    }
    note_doubts(trial, step);
    sc_blame(&failure);
    if (may_be_the_tests_noise(&failure)) ask_for_test_twin(trial, step);
    return SC_OK;
}
