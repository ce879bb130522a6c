#include "judge/state.h"

static const double ORDER_FREE = 1e-12, /* sums of the same values, in fp64 */
    COMPUTED_TABLE = 1e-4,              /* a table of sines that was computed in another order */
    LEAST_MULTIPLE = 16,                /* of a twin's error, which a few sums show only roughly */
    WEIGHT_DRIFT = 8; /* times the weights' own difference, which is a mean over all of them */

const char *sc_state_own_name(const sc_state *state) {
    const char *dot = strrchr(state->name, '.');
    return dot ? dot + 1 : state->name;
}

static bool mentions(const char *text, const sc_strings *words) {
    SC_EACH (const char *, word, words)
        if (strstr(text, *word)) return true;
    return false;
}

static bool equal_sums(const sc_state_sums *a, const sc_state_sums *b) {
    return a->count == b->count && a->sum == b->sum && a->square == b->square && a->pattern == b->pattern;
}

/* A name alone does not tell: a pruning mask or a cache of features changes in place, and is saved. */
bool sc_state_is_cache(const sc_state *state) {
    static const char *const names[] = {"cache", "mask"}, *const classes[] = {"Rotary", "RoPE", "Rope"};
    bool resized = state->start.count != state->end.count;
    bool scratch = resized || equal_sums(&state->start, &state->end) || (state->unsaved && state->in_passes);
    return state->buffer && ((state->unsaved && resized) ||
                             (scratch && mentions(sc_state_own_name(state), SC_STRINGS_OF(names))) ||
                             mentions(state->class_name, SC_STRINGS_OF(classes)));
}

bool sc_state_is_bookkeeping(const sc_state *state) {
    static const char *const names[] = {"amax", "fp8", "scale_inv"};
    static const char *const classes[] = {"torchmetrics.", "torcheval.", "Metric", "Meter", "Logger",
                                          "Timer",         "Float8",     "FP8",    "Fp8"};
    return state->buffer && (mentions(sc_state_own_name(state), SC_STRINGS_OF(names)) ||
                             mentions(state->class_name, SC_STRINGS_OF(classes)));
}

bool sc_state_changed(const sc_state *state) {
    return !equal_sums(&state->start, &state->end) && !sc_state_is_cache(state);
}

bool sc_state_is_per_rank(sc_arena *scratch, const sc_states *states) {
    sc_table by_name = {0};
    SC_EACH (const sc_state *, state, states) {
        uint64_t key = sc_hash_string((*state)->name);
        const sc_state *other = sc_table_get(&by_name, key);
        if (other && !equal_sums(&other->end, &(*state)->end)) return true;
        sc_table_put(scratch, &by_name, key, (void *)*state);
    }
    return false;
}

/* One run's entries. The sums are over the count, which is that of an average rank. */
typedef struct {
    sc_state_sums start, end;
    sc_dtype dtype; /* the coarsest */
    uint64_t shapes;
    bool changed, in_passes, ordered;
} pool;

static void add(sc_state_sums *total, const sc_state_sums *more) {
    *total = (sc_state_sums){total->count + more->count, total->sum + more->sum, total->square + more->square,
                             total->pattern + more->pattern};
}

static sc_state_sums mean(sc_state_sums total, int ranks) {
    double count = fmax(total.count, 1);
    return (sc_state_sums){fmax(count / ranks, 1), total.sum / count, total.square / count,
                           total.pattern / count};
}

static pool pool_of(const sc_states *states, int ranks) {
    SC_SCRATCH(scratch);
    sc_table shapes = {0};
    pool all = {.dtype = states->items[0]->dtype, .ordered = true};
    SC_EACH (const sc_state *, listed, states) {
        const sc_state *state = *listed;
        add(&all.start, &state->start);
        add(&all.end, &state->end);
        if (sc_dtypes[state->dtype].roundoff > sc_dtypes[all.dtype].roundoff) all.dtype = state->dtype;
        if (sc_table_add(scratch, &shapes, sc_mix(state->shape + 1))) all.shapes += sc_mix(state->shape + 1);
        all.changed |= sc_state_changed(state);
        all.in_passes |= state->in_passes;
        all.ordered &= !state->unsaved || sc_state_changed(state); /* a kernel may want its own order */
    }
    all.start = mean(all.start, ranks);
    all.end = mean(all.end, ranks);
    return all;
}

/* The largest of the sums' differences, each over what a relative error of 1 in all values would do to it. */
static double gap(const sc_state_sums *a, const sc_state_sums *b, bool ordered) {
    double square = fmax(a->square, b->square), count = fmin(a->count, b->count);
    if (square == 0) return 0;
    double scattered = sqrt(square / count), mean_size = fmax(fabs(a->sum), fabs(b->sum));
    double error =
        fmax(fabs(a->sum - b->sum) / (mean_size + scattered), fabs(a->square - b->square) / (2 * square));
    return ordered ? fmax(error, fabs(a->pattern - b->pattern) / (fabs(a->pattern) + scattered)) : error;
}

static double rounding_in(sc_dtype dtype, int steps) {
    return sc_is_float(dtype) ? sc_type_precision(dtype)->multiple * sc_dtypes[dtype].roundoff * sqrt(steps)
                              : 0;
}

/* What the state may have taken over from the weights and activations, which the runs round differently. */
static double inherited(const sc_facts *facts, bool follows_activations) {
    const sc_precision *arithmetic = facts->arithmetic;
    double drift = 0;
    for (int step = 2; step <= facts->steps + 1; step++) drift = fmax(drift, facts->at[step].weight_noise);
    double limit = WEIGHT_DRIFT * drift * arithmetic->roundoff;
    if (!facts->steered) limit += arithmetic->free_drift;
    if (follows_activations || !facts->at[facts->steps].update.recorded)
        limit += sc_activation_limit(arithmetic, facts->has_twin ? 0 : NAN);
    return limit;
}

sc_state_gap sc_measure_state(const sc_facts *facts, const sc_state_group *group) {
    pool ref = pool_of(&group->of[SC_OF_REF], facts->ref->world),
         test = pool_of(&group->of[SC_OF_TEST], facts->test->world);
    bool changed = ref.changed || test.changed, floats = sc_is_float(ref.dtype) && sc_is_float(test.dtype);
    bool ref_is_finer = sc_dtypes[ref.dtype].roundoff < sc_dtypes[test.dtype].roundoff;
    sc_dtype finer = ref_is_finer ? ref.dtype : test.dtype, coarser = ref_is_finer ? test.dtype : ref.dtype;
    double least = changed || !floats ? ORDER_FREE : COMPUTED_TABLE,
           stored = least + rounding_in(coarser, changed ? facts->steps : 1);
    sc_state_gap out = {.same_shapes = ref.shapes == test.shapes,
                        .same_start = gap(&ref.start, &test.start, false) <= stored,
                        .cast = floats && ref.dtype != test.dtype && !sc_is_wide(sc_dtypes[coarser].roundoff),
                        .factor = (test.end.sum - test.start.sum) / (ref.end.sum - ref.start.sum)};
    /* A queue takes its rows in the order of the ranks and micro-batches. */
    bool reordered = changed && group->of[SC_OF_REF].items[0]->buffer &&
                     (facts->ref->world > 1 || sc_batch_is_recut(facts, facts->steps));
    bool ordered = out.same_shapes && ref.ordered && test.ordered && !reordered &&
                   (!changed || gap(&ref.start, &test.start, true) <= stored);
    if (group->of[SC_OF_TWIN].count) {
        pool twin = pool_of(&group->of[SC_OF_TWIN], facts->ref->world);
        out.noise = gap(&ref.end, &twin.end, true);
    }
    out.error = gap(&ref.end, &test.end, ordered);
    out.same_values =
        out.error <= ORDER_FREE + (sc_is_wide(sc_dtypes[finer].roundoff) ? rounding_in(finer, 1) : 0);
    out.limit = stored + fmax(facts->arithmetic->multiple, LEAST_MULTIPLE) * facts->twin_scale * out.noise;
    if (changed)
        out.limit += inherited(facts, out.noise > 0 || (floats && (ref.in_passes || !facts->has_twin)));
    return out;
}

bool sc_optimizer_state_agrees(const sc_facts *facts, const sc_state_group *group) {
    pool ref = pool_of(&group->of[SC_OF_REF], 1), test = pool_of(&group->of[SC_OF_TEST], 1);
    double limit = COMPUTED_TABLE + rounding_in(ref.dtype, facts->steps) +
                   rounding_in(test.dtype, facts->steps) + rounding_in(facts->coarsest.type, facts->steps) +
                   inherited(facts, false);
    return gap(&ref.end, &test.end, false) <= limit;
}
