#include "judge/outputs.h"

#include <stdlib.h>

#include "align/activations/returned.h"
#include "judge/tokens.h"

typedef struct {
    const sc_facts *facts;
    sc_arena *scratch;
    sc_relater relater;
    sc_returns ref, test, twin;
    bool same_calls;       /* both runs call their models on the same inputs, in the same order */
    bool split_weights;    /* then the test may hold what one model hands to the next in any way */
    double noise;          /* of the final output */
    const sc_entry *final; /* its first tensor, or NULL */
} comparison;

static bool same_shapes(const sc_entries *a, const sc_entries *b) {
    for (size_t i = 0; a->count == b->count && i < a->count; i++)
        if (!sc_shape_equal(&a->items[i]->tensor->shape, &b->items[i]->tensor->shape)) return false;
    return a->count == b->count;
}

static int64_t count_values(const sc_entries *entries) {
    int64_t count = 0;
    SC_EACH (const sc_entry *const, entry, entries) count += sc_tensor_count((*entry)->tensor);
    return count;
}

/* Of their rows; 0 if they differ in it. */
static int64_t width_of(const sc_entries *entries) {
    int64_t width = sc_shape_last(&entries->items[0]->tensor->shape);
    SC_EACH (const sc_entry *const, entry, entries)
        if (sc_shape_last(&(*entry)->tensor->shape) != width || !sc_tensor_count((*entry)->tensor)) return 0;
    return width;
}

static bool are_integers(const sc_entries *entries) { return !sc_is_float(entries->items[0]->tensor->dtype); }

static sc_diff measure(sc_tensor ref, sc_tensor test, double scale) {
    return sc_values_measure(&(sc_values){ref, 1, false}, &(sc_values){test, scale, false});
}

static sc_diff measure_in_place(const sc_entries *ref, const sc_entries *test) {
    sc_diff total = {0};
    for (size_t i = 0; i < ref->count; i++) {
        if (!sc_tensor_count(ref->items[i]->tensor)) continue;
        sc_diff diff = measure(*ref->items[i]->tensor, *test->items[i]->tensor, 1);
        sc_diff_add(&total, &diff);
    }
    return total;
}

static int by_value(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return isnan(x) || isnan(y) ? !!isnan(x) - !!isnan(y) : (x > y) - (x < y);
}

static sc_tensor sorted(sc_arena *scratch, const sc_entries *entries) {
    sc_tensor all = sc_tensor_new(scratch, SC_F64, &(sc_shape){1, {count_values(entries)}});
    double *values = all.data;
    size_t count = 0;
    SC_EACH (const sc_entry *const, entry, entries)
        for (int64_t i = sc_tensor_count((*entry)->tensor); i-- > 0;)
            values[count++] = sc_tensor_at((*entry)->tensor, i);
    if (count) qsort(values, count, sizeof *values, by_value);
    return all;
}

static sc_tensor summed(sc_arena *scratch, const sc_entries *entries) {
    sc_tensor sum = sc_tensor_new(scratch, SC_F64, &entries->items[0]->tensor->shape);
    SC_EACH (const sc_entry *const, entry, entries)
        for (int64_t i = sc_tensor_count(&sum); i-- > 0;)
            ((double *)sum.data)[i] += sc_tensor_at((*entry)->tensor, i);
    return sum;
}

static sc_output with_state(sc_output seen, sc_output_state state) {
    seen.state = state;
    return seen;
}

static sc_output unsure(sc_output seen, const char *why) {
    seen.why = why;
    return with_state(seen, SC_OUTPUT_UNSURE);
}

static bool fits(sc_output *seen, sc_diff diff) {
    seen->error = sc_diff_error(&diff);
    seen->factor = sc_diff_scale(&diff);
    return seen->error <= seen->limit;
}

static bool have_shape(const sc_entries *entries, const sc_shape *shape) {
    SC_EACH (const sc_entry *const, entry, entries)
        if (!sc_shape_equal(&(*entry)->tensor->shape, shape)) return false;
    return true;
}

/* As a loss or a count is: each part of the batch gives a tensor of the whole's shape. */
static bool is_statistic(const sc_entries *ref, const sc_entries *test) {
    const sc_shape *shape = &ref->items[0]->tensor->shape;
    return ref->count != test->count && sc_shape_count(shape) && have_shape(ref, shape) &&
           have_shape(test, shape);
}

static sc_output as_statistic(const comparison *c, const sc_entries *ref, const sc_entries *test,
                              sc_output seen) {
    sc_tensor theirs = summed(c->scratch, ref), ours = summed(c->scratch, test);
    if (fits(&seen, measure(theirs, ours, 1)) ||
        fits(&seen, measure(theirs, ours, (double)ref->count / (double)test->count)))
        return with_state(seen, SC_OUTPUT_RIGHT);
    if (seen.is_scalar && !seen.integers && !c->same_calls) { /* the parts may weigh differently */
        bool finer = test->count > ref->count;
        sc_tensor parts = sorted(c->scratch, finer ? test : ref);
        double mean = sc_tensor_at(finer ? &theirs : &ours, 0) / (double)SC_MIN(ref->count, test->count);
        if (sc_tensor_at(&parts, 0) <= mean && mean <= sc_tensor_at(&parts, sc_tensor_count(&parts) - 1))
            return with_state(seen, SC_OUTPUT_BOUNDED);
    }
    return unsure(seen, "it is neither the sum nor the mean of what the test's ranks and calls return");
}

static double flips_in_place(const sc_entries *ref, const sc_entries *test) {
    double flips = 0;
    for (size_t i = 0; i < ref->count; i++)
        for (int64_t at = sc_tensor_count(ref->items[i]->tensor); at-- > 0;)
            flips += sc_tensor_at(ref->items[i]->tensor, at) != sc_tensor_at(test->items[i]->tensor, at);
    return flips;
}

static double flips_in_any_order(sc_arena *scratch, const sc_entries *ref, const sc_entries *test) {
    const double *theirs = sorted(scratch, ref).data, *ours = sorted(scratch, test).data;
    int64_t count = count_values(ref), flips = count;
    for (int64_t i = 0, j = 0; i < count && j < count;) {
        int order = by_value(theirs + i, ours + j);
        flips -= !order;
        i += order <= 0;
        j += order >= 0;
    }
    return (double)flips;
}

/* Of each rank that has the reference's shapes, if all have. */
static double worst_rank_flips(const sc_entries *ref, const sc_entries *test) {
    double worst = test->count % ref->count ? INFINITY : 0;
    for (size_t first = 0; first + ref->count <= test->count; first += ref->count) {
        sc_entries own = {test->items + first, ref->count};
        worst = fmax(worst, same_shapes(ref, &own) ? flips_in_place(ref, &own) : INFINITY);
    }
    return worst;
}

/* A choice jumps at a near tie, so its error is the share of values that differ. */
static sc_output of_integers(const comparison *c, const sc_entries *ref, const sc_entries *test,
                             sc_output seen) {
    double count = (double)count_values(ref), flips = worst_rank_flips(ref, test);
    bool in_place = c->same_calls && same_shapes(ref, test);
    if (!in_place && count_values(ref) == count_values(test))
        flips = fmin(flips, flips_in_any_order(c->scratch, ref, test));
    seen.error = flips ? fmin(flips / count, 1) : 0;
    if (seen.error <= seen.limit) return with_state(seen, SC_OUTPUT_RIGHT);
    if (in_place && sc_flips_prove(seen.limit, flips, count)) return with_state(seen, SC_OUTPUT_WRONG);
    if (!is_statistic(ref, test)) return unsure(seen, "more of its integers differ than near ties explain");
    seen.limit = 0;
    return as_statistic(c, ref, test, seen);
}

static sc_relation by_rows(comparison *c, const sc_returned *ref, const sc_entries *test, double limit) {
    sc_counterpart counterpart = {*test};
    int turn = 0;
    for (size_t i = 0; i < test->count; i++) {
        turn = i && test->items[i]->rank == test->items[i - 1]->rank ? turn + 1 : 0;
        SC_PUSH(c->scratch, &counterpart.turns, turn);
    }
    sc_site site = {.output = true, .whole = ref->whole, .ref = ref->entries, .test = {&counterpart, 1, 1}};
    return sc_relate(&c->relater, &site, limit);
}

static bool has_rows_of(const sc_entry *own, const sc_entry *other) {
    const sc_shape *shape = &own->tensor->shape;
    return other && shape->axes > 1 && shape->axes == other->tensor->shape.axes &&
           !memcmp(shape->size, other->tensor->shape.size, (size_t)(shape->axes - 1) * sizeof *shape->size);
}

static sc_output of_floats(comparison *c, const sc_returned *returned, const sc_entries *test,
                           sc_output seen) {
    const sc_entries *ref = &returned->entries;
    bool alike = same_shapes(ref, test);
    if (alike && fits(&seen, measure_in_place(ref, test))) return with_state(seen, SC_OUTPUT_RIGHT);
    if (alike && c->same_calls) return with_state(seen, SC_OUTPUT_WRONG);
    sc_relation rows = {0};
    if (!seen.is_scalar && width_of(ref) && width_of(test)) rows = by_rows(c, returned, test, seen.limit);
    if (rows.type) seen.error = rows.error;
    if (rows.reordered && returned->slot && has_rows_of(ref->items[0], c->final))
        return unsure(seen, "its rows are in another order than those of the other outputs");
    if (rows.type > SC_TERMS && rows.coverage == 1) return with_state(seen, SC_OUTPUT_RIGHT);
    seen.terms = rows.type == SC_TERMS;
    if (seen.terms)
        return with_state(seen,
                          returned->last && !test->items[0]->partial ? SC_OUTPUT_WRONG : SC_OUTPUT_RIGHT);
    if (is_statistic(ref, test)) {
        bool copies = c->same_calls && rows.type == SC_WRONG && c->facts->ref->world == 1;
        return copies ? with_state(seen, SC_OUTPUT_WRONG) : as_statistic(c, ref, test, seen);
    }
    if (count_values(ref) != count_values(test))
        return unsure(seen, "the test returns another number of values for it");
    if (!fits(&seen, measure(sorted(c->scratch, ref), sorted(c->scratch, test), 1)))
        return seen.is_scalar ? unsure(seen, "it differs, but each call has another part of the batch")
                              : with_state(seen, SC_OUTPUT_WRONG);
    bool has_rows = ref->items[0]->tensor->shape.axes > 1 && width_of(ref) && width_of(ref) == width_of(test);
    return has_rows && rows.type == SC_WRONG ? unsure(seen, "it holds the right values, in other places")
                                             : with_state(seen, SC_OUTPUT_RIGHT);
}

static sc_output against(comparison *c, const sc_returned *ref, const sc_returned *test, sc_output seen) {
    if (seen.integers != are_integers(&test->entries))
        return unsure(seen, "only one run returns integers for it");
    seen = seen.integers ? of_integers(c, &ref->entries, &test->entries, seen)
                         : of_floats(c, ref, &test->entries, seen);
    sc_arena_free(c->scratch);
    return seen;
}

static sc_output with_limit(const comparison *c, const sc_returned *ref) {
    const sc_facts *facts = c->facts;
    const sc_entry *first = ref->entries.items[0];
    const char *model = sc_module_name(&facts->ref->ranks[first->rank].modules.items[first->module]);
    sc_output seen = {*ref->slot ? sc_format(facts->arena, "%s[%s]", model, ref->slot) : model,
                      SC_OUTPUT_ALONE,
                      .error = NAN,
                      .factor = NAN,
                      .integers = are_integers(&ref->entries),
                      .last = ref->last,
                      .is_scalar = sc_tensor_count(first->tensor) == 1};
    const sc_returned *twin = sc_same_slot(&c->twin, ref);
    double count = fmax((double)count_values(&ref->entries), 1), noise = NAN;
    if (twin && same_shapes(&ref->entries, &twin->entries) && seen.integers) {
        noise = flips_in_place(&ref->entries, &twin->entries) / count;
    } else if (twin && same_shapes(&ref->entries, &twin->entries)) {
        sc_diff diff = measure_in_place(&ref->entries, &twin->entries);
        noise = facts->twin_scale * sc_diff_error(&diff);
    }
    const sc_precision *precision = sc_tensor_precision(facts->arithmetic, first->tensor->dtype);
    seen.limit = seen.integers ? sc_flips_limit(precision, noise, c->noise, count)
                               : sc_output_limit(precision, noise, c->noise, count);
    seen.noise = seen.limit / precision->multiple;
    return seen;
}

static bool looks_alike(const sc_entries *a, const sc_entries *b) {
    const sc_shape *x = &a->items[0]->tensor->shape, *y = &b->items[0]->tensor->shape;
    return are_integers(a) == are_integers(b) && x->axes == y->axes &&
           (count_values(a) == count_values(b) || is_statistic(a, b));
}

/* The test may return it under another name, or from a pipeline's stage. */
static sc_output search(comparison *c, const sc_returned *ref, sc_output alone, bool *taken) {
    for (int pass = 0; pass < 2;
         pass++) /* first those that are still free: one tensor may be returned twice */
        SC_EACH (const sc_returned, test, &c->test) {
            bool likely = looks_alike(&ref->entries, &test->entries) || sc_equal(ref->slot, test->slot);
            if (!likely || taken[test - c->test.items] != pass) continue;
            sc_output seen = against(c, ref, test, alone);
            if (seen.state <= SC_OUTPUT_ALONE) continue;
            taken[test - c->test.items] = true;
            return seen;
        }
    return alone;
}

static sc_returned whole_list(sc_arena *arena, const sc_returns *among, const sc_returned *item) {
    sc_returned list = {item->model, NULL, item->whole, item->last};
    SC_EACH (const sc_returned, other, among)
        for (size_t i = 0; i < other->entries.count && sc_in_one_list(item, other); i++)
            SC_PUSH(arena, &list.entries, other->entries.items[i]);
    return list;
}

/* A list with an item for each sample is shorter where the batch is split, so it is compared as one. */
static void compare_list(comparison *c, const sc_returned *item, sc_outputs *all, bool *taken) {
    SC_SCRATCH(lists);
    sc_returned ref = whole_list(lists, &c->ref, item), test = whole_list(lists, &c->test, item);
    if (c->same_calls || !ref.entries.count || ref.entries.count != test.entries.count) return;
    sc_output seen = against(c, &ref, &test, all->items[item - c->ref.items]);
    SC_EACH (const sc_returned, other, &c->test) taken[other - c->test.items] |= sc_in_one_list(item, other);
    SC_EACH (sc_output, output, all) {
        if (!sc_in_one_list(item, &c->ref.items[output - all->items])) continue;
        seen.is_final = output->is_final;
        *output = seen;
    }
}

static bool is_handed_on(const sc_trace *trace, const sc_returned *returned) {
    const sc_entry *own = returned->entries.items[0];
    SC_EACH (const sc_entry, entry, &sc_trace_step(trace, own->rank, 1)->entries)
        if (entry->moment == SC_AT_FORWARD && !entry->output && entry->pass > own->pass &&
            entry->hash == own->hash)
            return !returned->last;
    return false;
}

/* Whether the test returns something else that could be meant for it. */
static bool has_rival(const comparison *c, const sc_returned *ref, const bool *taken) {
    SC_EACH (const sc_returned, test, &c->test)
        if (!taken[test - c->test.items] && looks_alike(&ref->entries, &test->entries) &&
            (test->model == ref->model || (test->last && ref->last)))
            return true;
    return false;
}

static uint64_t hash_of_calls(const sc_trace *trace, int rank) {
    uint64_t hash = 0;
    const sc_step *step = sc_trace_step(trace, rank, 1);
    for (size_t i = 0; step && i < step->entries.count; i++) {
        const sc_entry *entry = &step->entries.items[i];
        if (entry->moment == SC_AT_INPUT && !sc_starts_with(entry->slot, "local:"))
            hash += sc_hash_pair((uint64_t)entry->pass, entry->hash);
    }
    return hash;
}

static bool makes_same_calls(const sc_facts *facts) {
    for (int rank = 0; rank < SC_MAX(facts->ref->world, facts->test->world); rank++)
        if (hash_of_calls(facts->ref, rank % facts->ref->world) !=
            hash_of_calls(facts->test, rank % facts->test->world))
            return false;
    return true;
}

static bool splits_weights(const sc_facts *facts) {
    SC_EACH (const sc_whole, whole, &facts->reference->wholes)
        SC_EACH (sc_piece *const, piece, &facts->layout.by_whole[whole->index])
            if (!(*piece)->parameter->gathered &&
                sc_map_count(&(*piece)->map, whole->index) < sc_whole_count(whole))
                return facts->test->world > 1;
    return false;
}

/* A difference proves nothing where a right run could have it too. */
static void weigh(const comparison *c, sc_outputs *all) {
    bool flipped = false;
    SC_EACH (const sc_output, seen, all)
        flipped |= seen->integers && seen->state == SC_OUTPUT_RIGHT && seen->error > 0;
    SC_EACH (sc_output, seen, all) {
        if (seen->state != SC_OUTPUT_WRONG) continue;
        if (flipped)
            *seen = unsure(*seen, "it differs, but may follow from a choice that a near tie has flipped");
        else if (c->split_weights && !seen->last)
            *seen = unsure(*seen, "it differs, but the test's layout may hold it in another way");
        else if (!c->facts->has_twin && seen->error < c->facts->arithmetic->assumed_doubt * seen->limit)
            *seen = unsure(*seen, "with no twin, a difference of this size may still be rounding");
    }
}

const sc_outputs *sc_compare_outputs(const sc_facts *facts, const sc_activations *activations) {
    sc_arena *arena = facts->arena;
    int final = sc_final_output(activations);
    comparison c = {facts,
                    activations->relater.scratch,
                    activations->relater,
                    sc_returns_of(arena, &facts->reference->layout),
                    sc_returns_of(arena, &facts->layout),
                    facts->at[1].twin ? sc_returns_of(arena, facts->at[1].twin) : (sc_returns){0},
                    makes_same_calls(facts),
                    splits_weights(facts),
                    final < 0 ? 0 : activations->seen[final].noise,
                    final < 0 ? NULL : activations->sites.items[final].ref.items[0]};
    sc_outputs *all = SC_NEW(arena, sc_outputs, 1);
    bool *taken = SC_NEW(arena, bool, c.test.count);
    SC_EACH (const sc_returned, ref, &c.ref) {
        const sc_returned *test = sc_namesake(&c.test, &c.ref, ref);
        sc_output seen = with_limit(&c, ref);
        seen.is_final = c.final && ref->entries.items[0]->hash == c.final->hash;
        if (test) taken[test - c.test.items] = true;
        if (seen.is_final && activations->seen[final].type > SC_TERMS && !*ref->slot && test)
            seen.state = SC_OUTPUT_RIGHT; /* it has just been compared */
        else if (test)
            seen = against(&c, ref, test, seen);
        SC_PUSH(arena, all, seen);
    }
    SC_EACH (sc_output, seen, all)
        if (seen->state == SC_OUTPUT_ALONE) compare_list(&c, &c.ref.items[seen - all->items], all, taken);
    SC_EACH (sc_output, seen, all)
        if (seen->state == SC_OUTPUT_ALONE) *seen = search(&c, &c.ref.items[seen - all->items], *seen, taken);
    SC_EACH (sc_output, seen, all)
        if (seen->state == SC_OUTPUT_ALONE && has_rival(&c, &c.ref.items[seen - all->items], taken))
            *seen =
                unsure(*seen, "the test returns a tensor of its size under another name, with other values");
    weigh(&c, all);
    size_t kept = 0; /* what one model hands to the next is judged by what comes of it */
    for (size_t i = 0; i < all->count; i++) {
        if (sc_judged_by_tokens(facts) &&
            sc_has_token_rows(facts->tokens->ref, c.ref.items[i].entries.items[0]))
            continue;
        if (all->items[i].state == SC_OUTPUT_RIGHT || !is_handed_on(facts->ref, &c.ref.items[i]))
            all->items[kept++] = all->items[i];
    }
    all->count = kept;
    return all;
}
