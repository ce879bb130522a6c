#include "judge/activations.h"

#include "align/weights/sketch.h"
#include "base/progress.h"

bool sc_site_is_sketched(const sc_site *site) {
    bool sketched = site->ref.items[0]->absent;
    SC_EACH (const sc_counterpart, counterpart, &site->test)
        sketched |= counterpart->entries.items[0]->absent;
    return sketched;
}

static sc_activation limit_of(const sc_facts *facts, int step, const sc_site *site) {
    sc_diff total = {0};
    for (size_t i = 0; i < site->ref.count; i++) {
        const sc_entry *entry = site->ref.items[i];
        bool paired = site->twin.count == site->ref.count &&
                      sc_shape_equal(&site->twin.items[i]->tensor->shape, &entry->tensor->shape);
        sc_values ref = {*entry->tensor, sc_activation_scale(facts->ref, entry), true}, twin = ref;
        if (paired)
            twin = (sc_values){*site->twin.items[i]->tensor,
                               sc_activation_scale(facts->at[step].twin->trace, site->twin.items[i]), true};
        sc_diff diff = sc_values_measure(&ref, &twin);
        sc_diff_add(&total, &diff);
    }
    const sc_precision *precision = sc_tensor_precision(facts->arithmetic, site->ref.items[0]->tensor->dtype);
    double limit =
        site->twin.count
            ? sc_with_drift(facts, step,
                            sc_activation_limit(precision, facts->twin_scale * sc_diff_error(&total)))
            : sc_activation_limit(precision, NAN);
    return (sc_activation){.noise = limit / precision->multiple, .limit = limit, .size = sqrt(total.ref2)};
}

/* Ranks of a parallel reference that did the same work but hold different values have terms or slices, not
 * the tensor. */
static bool reference_has_it_whole(const sc_trace *ref, int step, const sc_site *site) {
    const int ranks[] = {site->ref.items[0]->rank, site->ref.items[site->ref.count - 1]->rank};
    uint64_t inputs[2] = {0, 0};
    for (int i = 0; i < 2 && ranks[0] != ranks[1]; i++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(ref, ranks[i], step)->entries)
            if (entry->moment == SC_AT_INPUT) inputs[i] += entry->hash;
    return ranks[0] == ranks[1] || inputs[0] != inputs[1];
}

static void free_arena(void *arena) { sc_arena_free(arena); }

static sc_activations *new_activations(const sc_facts *facts, int step) {
    sc_activations *all = SC_NEW(facts->arena, sc_activations, 1);
    sc_arena *scratch = SC_NEW(facts->arena, sc_arena, 1);
    sc_arena_defer(facts->arena, free_arena, scratch);
    all->sites = sc_sites_of(facts->arena, facts->reference, facts->at[step].twin, &facts->layout, step);
    all->seen = SC_NEW(facts->arena, sc_activation, all->sites.count);
    all->relater = (sc_relater){facts->arena,   scratch, facts->reference,
                                &facts->layout, step,    facts->at[step].batch.keys};
    return all;
}

sc_activations *sc_compare_activations(const sc_facts *facts, int step) {
    sc_activations *all = new_activations(facts, step);
    for (size_t i = 0; i < all->sites.count; i++) {
        const sc_site *site = &all->sites.items[i];
        if (sc_site_is_sketched(site) || !site->test.count) continue;
        sc_progress("comparing activations", i, all->sites.count);
        sc_activation own = limit_of(facts, step, site);
        if (!(own.limit < 1) || !(own.size > 0)) continue;
        sc_relation r = sc_relate(&all->relater, site, own.limit);
        if (r.type == SC_WRONG && !reference_has_it_whole(facts->ref, step, site)) r.type = SC_UNRELATED;
        all->seen[i] =
            (sc_activation){r.type,   r.error,    own.noise,         own.limit,   r.factor, r.factor_spread,
                            own.size, r.coverage, r.copies_disagree, r.reordered, r.offset};
        sc_arena_free(all->relater.scratch);
    }
    return all;
}

int sc_final_output(const sc_activations *all) {
    for (size_t i = all->sites.count; i-- > 0;) {
        const sc_site *site = &all->sites.items[i];
        if (site->backward || !site->output) continue;
        if (site->test.count) return all->seen[i].type == SC_UNRELATED ? -1 : (int)i;
        /* A pipeline has no counterpart of the whole model, but its last module gives the same tensor. */
        if (i == 0 || site[-1].ref.items[0]->hash != site->ref.items[0]->hash) return -1;
    }
    return -1;
}

typedef struct {
    sc_sketch sketch;
    int64_t rows;
} column_sums;

/* Ranks that hold the same values count once. No rows if a tensor has another width. */
static column_sums sum_outputs(const sc_entries *entries, int64_t width) {
    sc_arena scratch = {0};
    sc_table first_holder = {0};
    column_sums sums = {0};
    bool comparable = true;
    SC_EACH (const sc_entry *const, listed, entries) {
        const sc_entry *entry = *listed, *first = sc_table_get(&first_holder, entry->hash);
        comparable &= entry->sketch && sc_shape_last(&entry->tensor->shape) == width;
        if (!comparable || (first && first->rank != entry->rank)) continue;
        sc_table_put(&scratch, &first_holder, entry->hash, (void *)entry);
        sc_sketch_add_stored(&sums.sketch, entry, 0, 1);
        sums.rows += sc_tensor_count(entry->tensor) / width;
    }
    sc_arena_free(&scratch);
    if (!comparable) sums.rows = 0;
    return sums;
}

static double error_of(const column_sums *ref, const column_sums *test, double scale) {
    sc_diff diff = sc_sketch_measure(NULL, 0, &(sc_values){.scale = 1, .sketch = &ref->sketch},
                                     &(sc_values){.scale = scale, .sketch = &test->sketch});
    return sc_diff_error(&diff);
}

/* The test's outputs may be rows of the reference's, terms of a sum, or copies that round differently. */
static sc_activation compare_sums(const sc_facts *facts, const sc_site *site) {
    int64_t width = sc_shape_last(&site->ref.items[0]->tensor->shape);
    column_sums ref = sum_outputs(&site->ref, width), twin = sum_outputs(&site->twin, width);
    sc_activation seen = {
        .error = INFINITY,
        .limit = sc_activation_limit(facts->arithmetic,
                                     twin.rows ? facts->twin_scale * error_of(&ref, &twin, 1) : NAN)};
    SC_EACH (const sc_counterpart, counterpart, &site->test) {
        column_sums test = sum_outputs(&counterpart->entries, width);
        if (!ref.rows || !test.rows || test.rows % ref.rows) continue;
        seen.error = fmin(seen.error, fmin(error_of(&ref, &test, 1),
                                           error_of(&ref, &test, (double)ref.rows / (double)test.rows)));
        seen.type = seen.error <= seen.limit ? SC_COPIES : SC_WRONG;
    }
    return seen;
}

sc_activations *sc_compare_sketched_outputs(const sc_facts *facts, int step) {
    sc_activations *all = new_activations(facts, step);
    SC_EACH (const sc_site, site, &all->sites)
        if (!site->backward && site->output && sc_tensor_count(site->ref.items[0]->tensor) > 1)
            all->seen[site - all->sites.items] = compare_sums(facts, site);
    return all;
}
