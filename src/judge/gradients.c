/* Measures each whole weight's gradient: its noise from the twins, and its error in the test. */
#include "align/weights/place.h"
#include "base/progress.h"
#include "base/threads.h"
#include "judge/gather.h"
#include "judge/parts.h"

static const double MISSING_SHARE =
                        1e-4, /* of a gradient's square: less than this is only the error of two sums */
    CLIP_UNDOES = 0.03,       /* a twin whose factor is further from 1 was clipped */
    AT_THRESHOLD = 0.98,      /* a norm above this share of a known threshold was cut to it */
    ROUND_NORM = 1e-5; /* a norm this near a round number was cut to it, by a clip that we did not see */
enum { NEIGHBOURS_BEFORE = 3, NEIGHBOURS_AFTER = 1 };

typedef struct {
    const sc_facts *facts;
    int step;
    const sc_layout *layout, *against; /* `against` is NULL for the reference */
    double factor;
    bool with_copies;
    sc_gradient *out; /* by whole; only what a comparison of two runs can say */
} measuring;

static sc_status measure_whole(void *context, size_t index, sc_error *err) {
    (void)err;
    const measuring *m = context;
    if (m->facts->no_gradients) return SC_OK;
    sc_progress("comparing a step's gradients", index, (size_t)m->facts->wholes);
    const sc_whole *whole = sc_whole_at(m->facts, (int)index);
    sc_arena scratch = {0};
    sc_parts parts = sc_whole_parts(&scratch, m->layout, whole->index, SC_AT_GRAD, m->step);
    sc_values ref;
    sc_parts theirs =
        m->against ? sc_whole_parts(&scratch, m->against, whole->index, SC_AT_GRAD, m->step) : (sc_parts){0};
    bool in_ref =
        m->against ? sc_parts_join(&scratch, &theirs, whole->index, &whole->start.tensor.shape, &ref)
                   : sc_whole_values(&scratch, m->facts->reference, whole->index, SC_AT_GRAD, m->step, &ref);
    if (!in_ref && parts.count)
        ref = (sc_values){sc_tensor_new(&scratch, SC_F32, &whole->start.tensor.shape), 1, false};
    sc_diff diff = sc_parts_measure(&parts, whole->index, &ref, m->factor);
    double size2 = diff.ref2;
    if (in_ref && (diff.count != sc_whole_count(whole) || parts.count > 1) &&
        (diff.count > sc_whole_count(whole) ||
         sc_parts_cover(&scratch, &parts, whole, NULL) < sc_whole_count(whole))) {
        size2 = sc_values_measure(&ref, &ref).ref2;
        double missing = size2 - diff.ref2; /* a gradient that is not there is zero */
        if (missing > MISSING_SHARE * size2)
            sc_diff_add(&diff, &(sc_diff){.diff2 = missing, .ref2 = missing, .diff_ref = -missing});
    }
    sc_gradient *out = &m->out[index];
    *out = (sc_gradient){.size = sqrt(size2), .diff = diff, .error = sc_distance(&diff)};
    if (in_ref && parts.count) {
        sc_dtype own = parts.items[0].entry->tensor->dtype;
        out->stored = sc_coarser(own, ref.tensor.dtype) == own ? ref.tensor.dtype : own;
    }
    if (m->with_copies) out->copies_gap = sc_copies_gap(&scratch, &parts, whole, NULL);
    sc_arena_free(&scratch);
    return SC_OK;
}

static sc_status measure(measuring *m, sc_error *err) {
    if (!m->out) m->out = SC_NEW(m->facts->arena, sc_gradient, m->facts->wholes);
    return sc_parallel_for((size_t)m->facts->wholes, 0, measure_whole, m, err);
}

sc_status sc_gather_errors(sc_facts *facts, int step, double factor, sc_error *err) {
    measuring m = {facts, step, &facts->layout, .factor = factor};
    SC_TRY(measure(&m, err));
    for (int whole = 0; whole < facts->wholes; whole++)
        facts->at[step].gradients[whole].error = m.out[whole].error;
    return SC_OK;
}

static uint64_t hash_of_conditions(const sc_trace *trace, int step, bool with_labels) {
    uint64_t hash = 0;
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, step)->entries) {
            bool batch = (entry->moment == SC_AT_INPUT && !sc_starts_with(entry->slot, "local:") &&
                          !sc_is_float(entry->tensor->dtype)) ||
                         (with_labels && entry->moment == SC_AT_LABEL && !sc_is_float(entry->tensor->dtype));
            if (entry->moment == SC_AT_WEIGHT || (batch && sc_entry_counts(trace, entry, false)))
                hash += sc_mix(entry->hash);
        }
    return hash;
}

static int count_labels(const sc_trace *trace, int step) {
    int count = 0;
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, step)->entries)
            count += entry->moment == SC_AT_LABEL;
    return count;
}

/* A twin runs eagerly, and so also records the labels that compiled code hides. */
static bool same_conditions(const sc_trace *run, const sc_trace *twin, int step) {
    bool with_labels = count_labels(twin, step) <= count_labels(run, step);
    return hash_of_conditions(twin, step, with_labels) == hash_of_conditions(run, step, with_labels);
}

/* Floating inputs may come from a model's output, which a twin moves, so only the first is compared. */
static const sc_entry *first_input(const sc_trace *trace, int step) {
    SC_EACH (const sc_entry, entry, &sc_trace_step(trace, 0, step)->entries)
        if (entry->moment == SC_AT_INPUT && !sc_starts_with(entry->slot, "local:") &&
            sc_entry_counts(trace, entry, false))
            return entry;
    return NULL;
}

bool sc_twin_holds(const sc_facts *facts, const sc_layout *twin, int step) {
    if (step > SC_MAX(sc_steps_taken(twin->trace), 1) || (!twin->trace->steps && facts->steps)) return false;
    const sc_entry *theirs = first_input(facts->ref, step), *ours = first_input(twin->trace, step);
    return same_conditions(facts->ref, twin->trace, step) &&
           (theirs && ours ? theirs->hash == ours->hash || sc_rounds_apart(facts, theirs, ours)
                           : theirs == ours);
}

/* A clip that acts undoes the twin's odd factor, so dividing that out again leaves a factor behind. */
static sc_status measure_twin(measuring *m, sc_error *err) {
    SC_TRY(measure(m, err));
    sc_diff pooled = {0};
    for (int whole = 0; whole < m->facts->wholes; whole++) sc_diff_add(&pooled, &m->out[whole].diff);
    double factor = sc_diff_scale(&pooled), along = fabs(factor - 1),
           across2 = pooled.diff2 / pooled.ref2 - along * along; /* noise alone is mostly across */
    if (!(along > CLIP_UNDOES && along * along > across2 && factor > 0)) return SC_OK;
    m->factor = factor;
    return measure(m, err);
}

static sc_status add_twin(sc_facts *facts, const sc_layout *twin, int step, sc_error *err) {
    sc_step_facts *at = &facts->at[step];
    measuring m = {facts, step, twin, .factor = 1};
    SC_TRY(measure_twin(&m, err));
    at->clip_acts |= m.factor != 1;
    for (int whole = 0; whole < facts->wholes; whole++) {
        at->gradients[whole].noise = fmax(at->gradients[whole].noise, m.out[whole].error);
        at->gradients[whole].ref_noise = at->gradients[whole].noise;
        if (!at->twin) at->gradients[whole].twin_diff = m.out[whole].diff;
    }
    if (!at->twin) at->twin = twin;
    facts->has_twin = true;
    return SC_OK;
}

/* Two runs differ by the noise of both. Only noise of a believable size counts: more is itself a fault,
 * unless the test is known to compute more coarsely. */
static sc_status add_test_twin(sc_facts *facts, int step, sc_error *err) {
    if (step > sc_steps_taken(facts->test_twin->trace) ||
        !same_conditions(facts->test, facts->test_twin->trace, step))
        return SC_OK;
    measuring m = {facts, step, facts->test_twin, &facts->layout, 1};
    SC_TRY(measure_twin(&m, err));
    for (int whole = 0; whole < facts->wholes; whole++) {
        sc_gradient *g = &facts->at[step].gradients[whole];
        if (facts->twin_scale > 1) g->twin_diff = m.out[whole].diff;
        if (!sc_is_mostly_noise(m.out[whole].error, g->size) || facts->twin_scale > 1 ||
            (g->noise > 0 && sc_is_mostly_noise(g->noise, g->size)))
            g->noise = fmax(g->noise, m.out[whole].error);
    }
    return SC_OK;
}

static bool looks_clipped(const sc_facts *facts, int step) {
    const sc_step *recorded = sc_trace_step(facts->ref, 0, step);
    double norm = facts->at[step].ref_norm,
           tolerance = facts->arithmetic->clipped_factor * facts->arithmetic->roundoff + ROUND_NORM;
    if (isfinite(recorded->max_norm)) return norm * recorded->loss_factor > AT_THRESHOLD * recorded->max_norm;
    return recorded->loss_factor == 1 && sc_round_near(norm, tolerance) > 0;
}

static sc_status measure_step(sc_facts *facts, int step, sc_error *err) {
    sc_step_facts *at = &facts->at[step];
    measuring m = {facts, step, &facts->layout, .factor = 1, .with_copies = true};
    SC_TRY(measure(&m, err));
    at->gradients = m.out;
    for (int whole = 0; whole < facts->wholes; whole++) at->ref_norm = hypot(at->ref_norm, m.out[whole].size);
    at->clip_acts = looks_clipped(facts, step);
    SC_EACH (const sc_layout, twin, &facts->twins)
        if (sc_twin_holds(facts, twin, step)) SC_TRY(add_twin(facts, twin, step, err));
    return facts->test_twin ? add_test_twin(facts, step, err) : SC_OK;
}

static double noise_over_steps(const sc_facts *facts, int whole, const sc_precision *precision,
                               double *samples) {
    size_t count = 0;
    int last = 0;
    for (int step = 1; step <= facts->steps; step++) {
        const sc_gradient *gradient = &facts->at[step].gradients[whole];
        if (!facts->at[step].twin || !(gradient->size > 0)) continue;
        samples[count++] = sqrt(gradient->twin_diff.diff2) / gradient->size;
        last = step;
    }
    return sc_noise_over_steps(precision, sc_whole_count(sc_whole_at(facts, whole)), samples, count,
                               last == facts->steps);
}

/* What the gradient's size would be if its values were as large as those of the weights around it. */
static double neighbours_size(const sc_facts *facts, const sc_gradient *gradients, int whole) {
    double largest = 0;
    for (int other = SC_MAX(whole - NEIGHBOURS_BEFORE, 0);
         other <= SC_MIN(whole + NEIGHBOURS_AFTER, facts->wholes - 1); other++)
        largest =
            fmax(largest, gradients[other].size / sqrt((double)sc_whole_count(sc_whole_at(facts, other))));
    return largest * sqrt((double)sc_whole_count(sc_whole_at(facts, whole)));
}

/* The ranks whose results can meet in one sum: those of one pipeline stage, which hold some weight together.
 */
static int ranks_in_a_stage(const sc_facts *facts) {
    size_t most = 1;
    for (int whole = 0; whole < facts->wholes; whole++)
        if (!sc_is_tied_across_stages(facts, whole)) most = SC_MAX(most, facts->layout.by_whole[whole].count);
    return (int)SC_MIN(most, (size_t)facts->test->world);
}

static bool stands_out(const sc_gradient *g) { return !sc_is_mostly_noise(g->noise, g->size); }

double sc_median_factor(const sc_facts *facts, int step, bool of_twin) {
    SC_VEC(double) factors = {0};
    for (const sc_gradient *g = facts->at[step].gradients; g < facts->at[step].gradients + facts->wholes; g++)
        if (stands_out(g)) SC_PUSH(facts->arena, &factors, sc_diff_scale(of_twin ? &g->twin_diff : &g->diff));
    double median = sc_median(factors.items, factors.count);
    return median > 0 && isfinite(median) ? median : 1;
}

double sc_along_share(const sc_facts *facts, int first_step, int last_step) {
    double sum = 0, count = 0;
    for (int step = first_step; step <= last_step; step++) {
        double common = sc_median_factor(facts, step, true);
        for (const sc_gradient *g = facts->at[step].gradients; g < facts->at[step].gradients + facts->wholes;
             g++) {
            if (!stands_out(g) || !(g->twin_diff.diff2 > 0) || sc_has_few_values(g->twin_diff.count))
                continue;
            sum += pow((sc_diff_scale(&g->twin_diff) - common) * g->size / g->noise, 2);
            count++;
        }
    }
    return sqrt(sum / fmax(count, 1));
}

static double median_ref_noise(const sc_facts *facts, const sc_gradient *gradients, double *noises) {
    size_t count = 0;
    for (const sc_gradient *g = gradients; g < gradients + facts->wholes; g++)
        if (g->size > 0) noises[count++] = g->ref_noise / g->size;
    return sc_median(noises, count);
}

static void set_limits(sc_facts *facts, int step, int ranks) {
    sc_gradient *gradients = facts->at[step].gradients;
    double *noises = SC_NEW(facts->arena, double, facts->wholes + facts->steps),
           *errors = SC_NEW(facts->arena, double, facts->wholes);
    size_t count = 0;
    for (const sc_gradient *g = gradients; g < gradients + facts->wholes; g++) {
        if (!(g->size > 0)) continue;
        noises[count] = g->noise / g->size;
        errors[count++] = g->error / g->size;
    }
    sc_gradient_evidence seen = {.has_twin = facts->has_twin,
                                 .model_noise = sc_median(noises, count),
                                 .along_share = step <= facts->steps ? facts->along_share : 0,
                                 .model_error = sc_median(errors, count),
                                 .further_terms = sc_micro_batches(facts->test, step) - 1 + ranks - 1};
    double ref_model_noise = median_ref_noise(facts, gradients, noises);
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        sc_gradient *g = &gradients[whole->index];
        const sc_precision *precision = sc_tensor_precision(facts->arithmetic, g->stored);
        seen.size = g->size;
        seen.neighbours_size = neighbours_size(facts, gradients, whole->index);
        seen.twin_error = g->noise;
        seen.values = sc_whole_count(whole);
        seen.is_vector = sc_is_vector(&whole->start.tensor.shape);
        seen.over_steps = noise_over_steps(facts, whole->index, precision, noises);
        if (step > facts->steps && !sc_has_few_values(seen.values))
            seen.over_steps = 0; /* they are noisier */
        sc_gradient_limits limits = sc_gradient_limits_for(precision, &seen);
        g->noise = limits.noise;
        g->limit = limits.limit;
        g->copies_limit = limits.copies_limit;
        g->testable = limits.testable;
        g->vanishes = limits.vanishes;
        sc_gradient_evidence unwidened = seen;
        unwidened.twin_error = g->ref_noise;
        unwidened.model_noise = ref_model_noise;
        g->unwidened_limit = sc_gradient_limits_for(precision, &unwidened).limit;
    }
}

sc_status sc_gather_step_gradients(sc_facts *facts, int step, sc_error *err) {
    SC_TRY(measure_step(facts, step, err));
    set_limits(facts, step, ranks_in_a_stage(facts));
    return SC_OK;
}

sc_status sc_gather_gradients(sc_facts *facts, sc_error *err) {
    int ranks = ranks_in_a_stage(facts);
    for (int step = 1; step <= facts->steps; step++) SC_TRY(measure_step(facts, step, err));
    if (facts->arithmetic->narrow) facts->along_share = sc_along_share(facts, 1, facts->steps);
    for (int step = 1; step <= facts->steps; step++) set_limits(facts, step, ranks);
    return SC_OK;
}
