/* Measures each whole's gradient: its noise from the twins, and its error in the test. */
#include <math.h>
#include <stdlib.h>

#include "align/weights/place.h"
#include "base/threads.h"
#include "judge/settings.h"
#include "judge/trial.h"

typedef struct {
    sc_trial *trial;
    int step;
    const sc_layout *layout;
    double factor;
    sc_diff *diffs;
    const sc_layout *against;   /* NULL: the reference */
    double *ref2, *copies_gaps; /* the second may be NULL */
} measuring;

static sc_status measure_whole(void *context, size_t index, sc_error *err) {
    (void)err;
    const measuring *m = context;
    const sc_whole *whole = sc_trial_whole(m->trial, (int)index);
    sc_arena scratch = {0};
    sc_parts parts = sc_whole_parts(&scratch, m->layout, whole->index, SC_AT_GRAD, m->step);
    sc_values ref;
    sc_parts theirs =
        m->against ? sc_whole_parts(&scratch, m->against, whole->index, SC_AT_GRAD, m->step) : (sc_parts){0};
    bool in_ref =
        m->against ? sc_parts_join(&scratch, &theirs, whole->index, &whole->start.tensor.shape, &ref)
                   : sc_whole_values(&scratch, m->trial->reference, whole->index, SC_AT_GRAD, m->step, &ref);
    if (!in_ref && parts.count)
        ref = (sc_values){sc_tensor_new(&scratch, SC_F32, &whole->start.tensor.shape), 1, false};
    sc_diff *diff = &m->diffs[index];
    *diff = sc_parts_measure(&parts, whole->index, &ref, m->factor);
    m->ref2[index] = diff->ref2;
    if (in_ref && (diff->count != sc_whole_count(whole) || parts.count > 1) &&
        (diff->count > sc_whole_count(whole) ||
         sc_parts_cover(&scratch, &parts, whole, NULL) < sc_whole_count(whole))) {
        m->ref2[index] = sc_values_measure(&ref, &ref).ref2;
        double missing = m->ref2[index] - diff->ref2; /* a gradient that is not there is zero */
        if (missing > 1e-4 * m->ref2[index])
            sc_diff_add(diff, &(sc_diff){.diff2 = missing, .ref2 = missing, .diff_ref = -missing});
    }
    if (m->copies_gaps) m->copies_gaps[index] = sc_copies_gap(&scratch, &parts, whole, NULL);
    sc_arena_free(&scratch);
    return SC_OK;
}

static measuring new_measuring(sc_trial *trial, const sc_layout *layout, int step, double factor) {
    int wholes = sc_trial_wholes(trial);
    return (measuring){trial,
                       step,
                       layout,
                       factor,
                       SC_NEW(trial->arena, sc_diff, wholes),
                       NULL,
                       SC_NEW(trial->arena, double, wholes)};
}

static sc_status measure_all(measuring *m, sc_error *err) {
    return sc_parallel_for((size_t)sc_trial_wholes(m->trial), 0, measure_whole, m, err);
}

static double size_of(const sc_diff *diff) {
    return diff->non_finite_mismatch ? INFINITY : sqrt(diff->diff2);
}

sc_status sc_measure_gradients(sc_trial *trial, int step, double factor, sc_error *err) {
    measuring m = new_measuring(trial, &trial->layout, step, factor);
    SC_TRY(measure_all(&m, err));
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++)
        trial->evidence[step].gradients[whole].error = size_of(&m.diffs[whole]);
    return SC_OK;
}

static sc_status measure_test(sc_trial *trial, int step, sc_error *err) {
    sc_step_evidence *evidence = &trial->evidence[step];
    measuring m = new_measuring(trial, &trial->layout, step, 1);
    m.copies_gaps = SC_NEW(trial->arena, double, sc_trial_wholes(trial));
    SC_TRY(measure_all(&m, err));
    evidence->gradients = SC_NEW(trial->arena, sc_gradient, sc_trial_wholes(trial));
    double norm2 = 0;
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++) {
        evidence->gradients[whole] = (sc_gradient){.size = sqrt(m.ref2[whole]),
                                                   .diff = m.diffs[whole],
                                                   .error = size_of(&m.diffs[whole]),
                                                   .copies_gap = m.copies_gaps[whole]};
        norm2 += m.ref2[whole];
    }
    evidence->ref_norm = sqrt(norm2);
    return SC_OK;
}

static uint64_t hash_of_conditions(const sc_trace *trace, int step) {
    uint64_t hash = 0;
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, step)->entries) {
            bool batch = (entry->moment == SC_AT_INPUT && !sc_starts_with(entry->slot, "local:") &&
                          !sc_is_float(entry->tensor.dtype)) ||
                         (entry->moment == SC_AT_LABEL && !sc_is_float(entry->tensor.dtype));
            if (entry->moment == SC_AT_WEIGHT || (batch && sc_entry_counts(trace, entry, false)))
                hash += sc_mix(entry->hash);
        }
    return hash;
}

/* Floating inputs may be a frozen model's output, which a twin moves; only the first is surely data. */
static uint64_t first_input(const sc_trace *trace, int step) {
    SC_EACH (const sc_entry, entry, &sc_trace_step(trace, 0, step)->entries)
        if (entry->moment == SC_AT_INPUT && !sc_starts_with(entry->slot, "local:") &&
            sc_entry_counts(trace, entry, false))
            return entry->hash;
    return 0;
}

bool sc_twin_holds(const sc_trial *trial, const sc_layout *twin, int step) {
    if (step > SC_MAX(twin->trace->steps, 1) || (!twin->trace->steps && trial->steps)) return false;
    return hash_of_conditions(twin->trace, step) == hash_of_conditions(trial->ref, step) &&
           first_input(twin->trace, step) == first_input(trial->ref, step);
}

static sc_status measure_without_factor(measuring *m, sc_error *err) {
    SC_TRY(measure_all(m, err));
    sc_diff pooled = {0};
    for (int whole = 0; whole < sc_trial_wholes(m->trial); whole++) sc_diff_add(&pooled, &m->diffs[whole]);
    /* A clip that acts undoes the twin's odd factor, so dividing that out again leaves a factor behind. */
    if (!(fabs(sc_diff_scale(&pooled) - 1) > 0.03 && sc_diff_scale(&pooled) > 0)) return SC_OK;
    m->factor = sc_diff_scale(&pooled);
    return measure_all(m, err);
}

/* Two runs differ by the noise of both. Only noise of a believable size counts: more is itself a fault. */
static sc_status measure_test_twin(sc_trial *trial, int step, sc_error *err) {
    if (step > trial->test_twin->trace->steps ||
        hash_of_conditions(trial->test_twin->trace, step) != hash_of_conditions(trial->test, step))
        return SC_OK;
    measuring m = new_measuring(trial, trial->test_twin, step, 1);
    m.against = &trial->layout;
    SC_TRY(measure_without_factor(&m, err));
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++) {
        sc_gradient *gradient = &trial->evidence[step].gradients[whole];
        double noise = size_of(&m.diffs[whole]);
        if (noise < SC_MOSTLY_NOISE * gradient->size || gradient->noise > SC_MOSTLY_NOISE * gradient->size)
            gradient->noise = fmax(gradient->noise, noise);
    }
    return SC_OK;
}

static sc_status measure_twin(sc_trial *trial, const sc_layout *twin, int step, sc_error *err) {
    sc_step_evidence *evidence = &trial->evidence[step];
    measuring m = new_measuring(trial, twin, step, 1);
    SC_TRY(measure_without_factor(&m, err));
    evidence->clip_acts |= m.factor != 1;
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++) {
        sc_gradient *gradient = &evidence->gradients[whole];
        gradient->noise = fmax(gradient->noise, size_of(&m.diffs[whole]));
        if (!evidence->twin) gradient->twin_diff = m.diffs[whole];
    }
    if (!evidence->twin) evidence->twin = twin;
    return SC_OK;
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double sc_median(double *values, size_t count) {
    if (!count) return 0;
    qsort(values, count, sizeof *values, by_size);
    return values[(count - 1) / 2];
}

/* A twin is one sample, and can be small by luck. The other steps give more. */
static double noise_at_other_steps(const sc_trial *trial, int whole, double *samples) {
    size_t count = 0;
    double largest = 0;
    for (int step = 1; step <= trial->steps; step++) {
        const sc_gradient *gradient = &trial->evidence[step].gradients[whole];
        if (!trial->evidence[step].twin || !(gradient->size > 0)) continue;
        double sample = sqrt(gradient->twin_diff.diff2) / gradient->size;
        /* In the last step a clip by value acts, and acts otherwise on the twin's smaller loss. */
        if (step == trial->steps && count > 1 && sample > 32 * fmax(largest, trial->limits.unit)) continue;
        samples[count++] = sample;
        largest = fmax(largest, sample);
    }
    return sc_whole_count(sc_trial_whole(trial, whole)) < 64 ? largest : sc_median(samples, count);
}

static double root_count(const sc_trial *trial, int whole) {
    return sqrt((double)sc_whole_count(sc_trial_whole(trial, whole)));
}

/* What the gradient's size would be at the level of its neighbours: one that is zero in exact arithmetic has
 * noise of that scale. */
static double neighbours_size(const sc_trial *trial, const sc_gradient *gradients, int whole) {
    double largest = 0;
    for (int other = SC_MAX(whole - 3, 0); other <= SC_MIN(whole + 1, sc_trial_wholes(trial) - 1); other++)
        largest = fmax(largest, gradients[other].size / root_count(trial, other));
    return largest * root_count(trial, whole);
}

static void set_limits(sc_trial *trial, int step, double *samples) {
    sc_step_evidence *evidence = &trial->evidence[step];
    const sc_limits *limits = &trial->limits;
    size_t count = 0;
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++)
        if (evidence->gradients[whole].size > 0)
            samples[count++] = evidence->gradients[whole].noise / evidence->gradients[whole].size;
    double typical = sc_median(samples, count);
    /* Each further term of a sum over micro-batches or ranks rounds once more, which one run's twin cannot
     * show. */
    double summing =
        limits->unit * sqrt((sc_micro_batches(trial->test, step) + trial->test->world - 2) / 8.0);
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++) {
        sc_gradient *g = &evidence->gradients[whole];
        double relative = fmax(fmax(noise_at_other_steps(trial, whole, samples), typical / 2), limits->unit),
               nearby = neighbours_size(trial, evidence->gradients, whole);
        g->noise = hypot(fmax(g->noise, relative * g->size), summing * g->size);
        if (!trial->has_twin)
            g->noise =
                limits->assumed_noise * fmax(g->size, (sc_is_wide(limits->unit) ? 0.25 : 0.02) * nearby);
        g->telling = g->size > 0 && g->noise < fmin(SC_MOSTLY_NOISE, 1 / limits->ratio) * g->size;
        int64_t values = sc_whole_count(sc_trial_whole(trial, whole));
        g->limit = limits->ratio * sc_few_values_allowance(values) * g->noise;
        if (!g->telling) g->limit = fmax(4 * g->limit, limits->ratio * limits->unit * nearby);
        /* Copies share their inputs, so they see little of the noise, and need no allowance for its doubt. */
        g->copies_limit = g->telling && values >= 4 ? limits->ratio * g->noise : g->limit;
        /* A vector far noisier than the matrices was summed over tokens in the narrow type itself. Such a sum
         * stalls as it grows, by an amount that depends on how many tokens a rank has, and a twin stalls
         * alike. */
        if (!sc_is_wide(limits->unit) && trial->has_twin &&
            sc_is_vector(&sc_trial_whole(trial, whole)->start.tensor.shape) &&
            g->noise > 4 * fmax(typical, limits->unit) * g->size)
            g->limit *= 3;
    }
}

static bool clipped_by_the_look_of_it(const sc_trial *trial, int step) {
    const sc_step *recorded = sc_trace_step(trial->ref, 0, step);
    if (isfinite(recorded->max_norm))
        return trial->evidence[step].ref_norm * recorded->loss_factor > 0.98 * recorded->max_norm;
    return recorded->loss_factor == 1 &&
           sc_round_near(trial->evidence[step].ref_norm, trial->limits.clipped_factor + 1e-5) > 0;
}

sc_status sc_measure_noise(sc_trial *trial, sc_error *err) {
    for (int step = 1; step <= trial->steps; step++) {
        SC_TRY(measure_test(trial, step, err));
        SC_EACH (const sc_layout, twin, &trial->twins)
            if (sc_twin_holds(trial, twin, step)) SC_TRY(measure_twin(trial, twin, step, err));
        if (trial->test_twin) SC_TRY(measure_test_twin(trial, step, err));
        trial->evidence[step].clip_acts |= clipped_by_the_look_of_it(trial, step);
        trial->has_twin |= trial->evidence[step].twin != NULL;
    }
    double *samples = SC_NEW(trial->arena, double, sc_trial_wholes(trial) + trial->steps);
    for (int step = 1; step <= trial->steps; step++) set_limits(trial, step, samples);
    return SC_OK;
}
