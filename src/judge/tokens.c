#include "judge/tokens.h"

#include "align/activations/sites.h"

enum { FEWEST_RIGHT = 3 }; /* tokens: at a sequence's first, other tensors equal a layer's too */

static double error_of_twin(const sc_layer *layer, const sc_keyed *run, const sc_series *series,
                            const sc_keyed *twin, int prefix, const sc_row *like) {
    const sc_series *same = sc_same_series(twin, series);
    if (series && !same) return NAN;
    sc_row own = sc_first_row(run, series, prefix), other = sc_first_row(twin, same, prefix);
    return layer->ref ? sc_row_error(&own, &other) : sc_compare_scores_like(&own, &other, like).error;
}

/* A twin of the reference cannot show a coarser type's noise, but only stand in for it. */
static double noise_at(const sc_token_facts *all, const sc_layer *layer, int prefix, const sc_token *place) {
    sc_row like = sc_row_at(all->test, layer->test, place);
    double theirs = error_of_twin(layer, all->ref, layer->ref, all->twin, prefix, &like),
           ours = error_of_twin(layer, all->test, layer->test, all->test_twin, prefix, &like);
    return all->test_twin ? fmax(ours, all->twin_scale == 1 ? theirs : NAN) : all->twin_scale * theirs;
}

static double error_of(const sc_token_facts *all, const sc_layer *layer, const sc_row *ref,
                       const sc_token *place) {
    sc_row test = sc_row_at(all->test, layer->test, place);
    return layer->ref ? sc_row_error(ref, &test) : sc_compare_scores(ref, &test).error;
}

static sc_token_gap error_at(const sc_token_facts *all, const sc_layer *layer, int prefix) {
    sc_token_gap gap = {NAN};
    sc_row ref = sc_first_row(all->ref, layer->ref, prefix);
    if (!ref.values.data || (layer->ref && !layer->test)) return gap;
    SC_EACH (const sc_token *const, place, &all->test->at[prefix]) {
        double error = error_of(all, layer, &ref, *place);
        if (!isnan(error) && !(error <= gap.error))
            gap = (sc_token_gap){error, .place = *place,
                                 .sure = ref.sure && sc_row_at(all->test, layer->test, *place).sure};
    }
    if (gap.place) gap.noise = noise_at(all, layer, prefix, gap.place);
    return gap;
}

const sc_token *sc_first_wrong_place(const sc_token_facts *all) {
    const sc_layer *layer = all->proof;
    sc_token_gap worst = sc_gap_at(all, layer, all->wrong);
    sc_row ref = sc_first_row(all->ref, layer->ref, all->wrong);
    SC_EACH (const sc_token *const, place, &all->test->at[all->wrong])
        if (error_of(all, layer, &ref, *place) > worst.limit) return *place;
    return worst.place;
}

static void set_limit(const sc_layer *layer, sc_token_gap *gap) {
    gap->limit = sc_token_limit(layer->precision, &layer->twin, gap->noise);
    gap->noise = fmax(gap->noise, sc_least_noise(layer->precision));
}

sc_token_gap sc_gap_at(const sc_token_facts *all, const sc_layer *layer, int prefix) {
    if (layer == &all->scores) return all->score_gaps[prefix];
    sc_token_gap gap = error_at(all, layer, prefix);
    if (gap.place) set_limit(layer, &gap);
    return gap;
}

static bool comes_before(const sc_prefixes *tree, int prefix, int other) {
    return !other || tree->items[prefix].position < tree->items[other].position;
}

static sc_token_noise pool_noise(const sc_token_facts *all, const sc_layer *layer, const sc_token_gap *gaps) {
    sc_token_noise twin = {.width = layer->ref ? (double)layer->ref->width : INFINITY};
    for (size_t prefix = 1; prefix < all->tree.count; prefix++) {
        if (!gaps[prefix].place || !isfinite(gaps[prefix].noise)) continue;
        twin.typical = hypot(twin.typical, gaps[prefix].noise);
        twin.largest = fmax(twin.largest, gaps[prefix].noise);
        twin.tokens++;
    }
    twin.typical = twin.tokens ? twin.typical / sqrt(twin.tokens) : NAN;
    return twin;
}

/* A right program may hold any layer in another way. But a product that is right for some tokens is held as
 * the reference holds it, and must be right for all. That matters in a narrow type, where a fault can fade
 * into the noise of the layers after it. */
static bool could_prove(const sc_token_facts *all, const sc_layer *layer) {
    return layer->precision->narrow && layer->twin.tokens && layer->wrong > 1 && sc_is_product(all, layer);
}

static void measure(const sc_token_facts *all, sc_layer *layer, sc_token_gap *gaps) {
    const sc_prefixes *tree = &all->tree;
    int right = 0, right_later = 0, first_sure = 0;
    for (int prefix = 1; prefix < (int)tree->count; prefix++) gaps[prefix] = error_at(all, layer, prefix);
    layer->twin = pool_noise(all, layer, gaps);
    for (int prefix = 1; prefix < (int)tree->count; prefix++) {
        sc_token_gap *gap = &gaps[prefix];
        if (!gap->place) continue;
        set_limit(layer, gap);
        layer->compared++;
        layer->error = hypot(layer->error, gap->error);
        if (!(gap->error / gap->limit <= layer->worst.error / layer->worst.limit)) layer->worst = *gap;
        if (sc_gap_is_right(*gap)) {
            right++;
            right_later += tree->items[prefix].position > 0;
            continue;
        }
        layer->wrong++;
        if (comes_before(tree, prefix, layer->first_wrong)) layer->first_wrong = prefix;
        if (gap->sure && comes_before(tree, prefix, first_sure)) first_sure = prefix;
    }
    layer->error /= sqrt(fmax(layer->compared, 1));
    layer->limit = sc_all_tokens_limit(layer->precision, &layer->twin);
    layer->decides = !layer->ref || (layer->ref->returned && sc_is_float(layer->ref->dtype));
    if (layer->decides && !layer->wrong && layer->error > layer->limit) /* many are a little off */
        for (int prefix = 1; prefix < (int)tree->count; prefix++) {
            gaps[prefix].limit = layer->limit;
            if (!sc_gap_is_wrong(gaps[prefix])) continue;
            layer->wrong++;
            if (comes_before(tree, prefix, layer->first_wrong)) layer->first_wrong = prefix;
        }
    if (layer->decides || !first_sure || !could_prove(all, layer)) return;
    layer->places = layer->test->key == layer->ref->key ? right > 0 : right_later >= FEWEST_RIGHT;
    layer->decides = layer->places && sc_wrong_tokens_prove(layer->wrong, layer->compared);
    if (layer->decides) layer->first_wrong = first_sure;
}

static void measure_scores(const sc_facts *facts, sc_token_facts *all) {
    const sc_token_pass *pass = all->ref->tokens.passes.items;
    const sc_record *record = &facts->ref->ranks[pass->rank];
    int root = record->passes.items[pass->id].root;
    all->scores = (sc_layer){.name = root < 0 ? "scores" : sc_module_name(&record->modules.items[root]),
                             .precision = facts->arithmetic};
    all->score_gaps = SC_NEW(facts->arena, sc_token_gap, all->tree.count);
    measure(all, &all->scores, all->score_gaps);
}

/* Not so in a model that reads later tokens too, or where two models score one text. */
static bool prefix_decides_scores(const sc_token_facts *all) {
    for (int prefix = 1; prefix < (int)all->tree.count; prefix++) {
        const sc_places *places = &all->ref->at[prefix];
        if (places->count < 2) continue;
        sc_row first = sc_first_row(all->ref, NULL, prefix),
               last = sc_row_at(all->ref, NULL, places->items[places->count - 1]);
        if (first.values.data != last.values.data &&
            sc_compare_scores(&first, &last).error >
                sc_token_limit(all->scores.precision, &all->scores.twin, NAN))
            return false;
    }
    return true;
}

static void measure_layers(const sc_facts *facts, sc_token_facts *all) {
    SC_SCRATCH(scratch);
    const sc_series **pairs = sc_pair_series(scratch, all->ref, all->test, &all->tree);
    sc_token_gap *gaps = SC_NEW(scratch, sc_token_gap, all->tree.count);
    for (size_t i = 0; i < all->ref->series.count; i++) {
        const sc_series *ref = all->ref->series.items[i];
        sc_dtype stored = pairs[i] ? sc_coarser(ref->dtype, pairs[i]->dtype) : ref->dtype;
        SC_PUSH(facts->arena, &all->layers,
                (sc_layer){ref, pairs[i], ref->name, sc_tensor_precision(facts->arithmetic, stored)});
    }
    SC_EACH (sc_layer, layer, &all->layers)
        if (layer->test) measure(all, layer, gaps);
}

static void find_first_wrong(sc_token_facts *all) {
    if (all->scores.wrong) all->proof = &all->scores, all->wrong = all->scores.first_wrong;
    SC_EACH (const sc_layer, layer, &all->layers)
        if (layer->decides && layer->wrong && comes_before(&all->tree, layer->first_wrong, all->wrong))
            all->proof = layer, all->wrong = layer->first_wrong;
    if (all->proof) all->origin = sc_first_wrong_layer(all);
}

static uint64_t hash_of_weights(const sc_trace *trace) {
    uint64_t hash = 0;
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_parameter, parameter, &trace->ranks[rank].parameters)
            hash += sc_mix(parameter->start.hash);
    return hash;
}

static sc_keyed *keyed(const sc_facts *facts, const sc_token_facts *all, const sc_trace *trace) {
    bool by_sample = all->ref->by_sample;
    return sc_keyed_run(facts->arena, trace, (by_sample ? sc_samples_of : sc_tokens_of)(facts->arena, trace),
                        by_sample, &all->tree);
}

/* It has the same weights and prompts; what it generates may part. */
static const sc_keyed *twin_of(const sc_facts *facts, const sc_token_facts *all, const sc_keyed *run,
                               const sc_layout *layout) {
    if (!layout || layout->trace->unmoved || hash_of_weights(layout->trace) != hash_of_weights(run->trace))
        return NULL;
    const sc_keyed *twin = keyed(facts, all, layout->trace);
    SC_EACH (const sc_token, token, &run->tokens.places) {
        int prefix = run->prefixes[token - run->tokens.places.items];
        if (!token->pass && prefix > 0 && !twin->at[prefix].count) return NULL;
    }
    return twin;
}

static bool returns_other_tensors(const sc_keyed *run) {
    for (int rank = 0; rank < run->trace->world; rank++)
        SC_EACH (const sc_entry, entry, &sc_trace_step(run->trace, rank, 1)->entries) {
            bool of_root = entry->moment == SC_AT_FORWARD && entry->output &&
                           run->trace->ranks[rank].passes.items[entry->pass].root == entry->module;
            if ((of_root || entry->moment == SC_AT_OUTPUT) && !sc_has_token_rows(run, entry)) return true;
        }
    return false;
}

static void measure_nats(sc_token_facts *all) {
    double count = 0, twins = 0;
    for (int prefix = 1; prefix < (int)all->tree.count; prefix++) {
        int next = all->tree.items[prefix].child;
        if (!next || !all->score_gaps[prefix].place) continue;
        double id = (double)all->tree.items[next].id;
        sc_row ref = sc_first_row(all->ref, NULL, prefix), twin = sc_first_row(all->twin, NULL, prefix),
               test = sc_row_at(all->test, NULL, all->score_gaps[prefix].place);
        double theirs = sc_log_probability(&ref, (int64_t)id),
               ours = !test.ids.data                     ? sc_log_probability(&test, (int64_t)id)
                      : sc_tensor_at(&test.ids, 0) == id ? sc_tensor_at(&test.values, 0)
                                                         : NAN;
        if (!isfinite(ours - theirs)) continue;
        all->nats += (fabs(ours - theirs) - all->nats) / ++count;
        if (twin.values.data)
            all->twin_nats +=
                (fabs(sc_log_probability(&twin, (int64_t)id) - theirs) - all->twin_nats) / ++twins;
    }
    if (!count) all->nats = NAN;
    if (!twins) all->twin_nats = NAN;
}

static sc_token_facts *compare(const sc_facts *facts, bool by_sample) {
    sc_arena *arena = facts->arena;
    sc_token_facts *all = SC_NEW(arena, sc_token_facts, 1);
    sc_tokens tokens = (by_sample ? sc_samples_of : sc_tokens_of)(arena, facts->ref);
    if (!tokens.passes.count) return NULL;
    all->tree = sc_prefixes_of(arena, &tokens);
    all->ref = sc_keyed_run(arena, facts->ref, tokens, by_sample, &all->tree);
    all->test = keyed(facts, all, facts->test);
    if (!all->test->tokens.passes.count) return NULL;
    SC_EACH (const sc_layout, twin, &facts->twins)
        if (!all->twin) all->twin = twin_of(facts, all, all->ref, twin);
    all->test_twin = twin_of(facts, all, all->test, facts->test_twin);
    all->twin_scale = facts->twin_scale;
    measure_scores(facts, all);
    return all;
}

const sc_token_facts *sc_compare_tokens(sc_facts *facts) {
    bool opaque = facts->opaque;
    sc_token_facts *all = facts->sketched ? NULL : compare(facts, false);
    if (all && !prefix_decides_scores(all)) all = NULL;
    if (!all && opaque) all = compare(facts, true);
    if (!all) return NULL;
    sc_find_cover(facts->arena, all);
    bool parts = all->cover == SC_TEXT_PARTS || all->cover == SC_OTHER_CHOICES;
    /* Tokens may seem to be missing where a rank holds part of a sequence, or a cache was not seen. */
    bool alone = facts->test->world == 1 && facts->ref->world == 1;
    all->judged = opaque || (all->scores.compared && (!all->cover || parts)) ||
                  (alone && (all->scores.wrong || all->cover == SC_OTHER_TEXT));
    if (!all->judged) return all;
    measure_layers(facts, all);
    measure_nats(all);
    find_first_wrong(all);
    all->other_outputs = returns_other_tensors(all->ref);
    facts->has_twin = all->twin;
    return all;
}

double sc_scores_error(const sc_trace *ref, const sc_trace *test) {
    SC_SCRATCH(scratch);
    sc_facts facts = {scratch, ref, test, .arithmetic = sc_arithmetic_precision(sc_trace_arithmetic(test))};
    const sc_token_facts *all = compare(&facts, false);
    return all && all->scores.compared ? all->scores.error : NAN;
}

const sc_layer *sc_layer_of(const sc_token_facts *all, const sc_module *module, int call, bool output) {
    const sc_series *series = sc_series_of(all->ref, module, call, output);
    SC_EACH (const sc_layer, layer, &all->layers)
        if (layer->ref == series) return layer;
    return NULL;
}

bool sc_is_product(const sc_token_facts *all, const sc_layer *layer) {
    const sc_series *series = layer->ref;
    if (!series || !series->output || series->returned ||
        !sc_series_of(all->ref, series->module, series->call, false))
        return false;
    SC_EACH (const sc_module, module, &series->record->modules)
        if (module->parent == series->module->id) return false;
    int matrices = 0;
    SC_EACH (const int, id, &series->module->parameters)
        if ((size_t)*id < series->record->parameters.count)
            matrices += series->record->parameters.items[*id].whole.axes > 1;
    return matrices == 1;
}

void sc_add_token(const sc_token_facts *all, sc_finding *finding, int prefix, const sc_token *place) {
    if (all->ref->by_sample || !prefix) return;
    const sc_token *places = all->test->tokens.places.items;
    int end = prefix; /* sequences may share a prefix, so the test's goes on as far as it can */
    for (const sc_token *next = place; next && next < places + all->test->tokens.places.count; next++)
        if (next->previous == place - places && all->test->prefixes[next - places] > 0) {
            int own = all->test->prefixes[next - places];
            if (all->tree.items[own].parent == end) place = next, end = own;
        }
    finding->token =
        (sc_finding_token){true, all->tree.items[end].sequence, all->tree.items[prefix].position};
}
