#include "align/activations/keyed.h"

#include <math.h>

#include "align/activations/sites.h"

enum { PROBES = 6, PROBE_VALUES = 32 };
static const double NEAR = 0.25, /* at some probe: two series with no name in common may be one */
    BETTER = 0.5;                /* of a namesake's distance: a stranger must be so much nearer */

/* A mask may take a form that the capture cannot read, or be forgotten. So where a line goes on in no way
 * that the reference does, a sequence may have begun after another, or after padding. */
static bool may_begin_at(const sc_keyed *run, const sc_prefixes *tree, const sc_token *token, bool padded) {
    const sc_token *places = run->tokens.places.items;
    if (token->previous < 0 || places[token->previous].pass != token->pass) return false;
    int before = run->prefixes[token->previous];
    if (before > 0) return !tree->items[before].child;
    int64_t filler = places[token->previous].id;
    while (padded && token->previous >= 0 && places[token->previous].id == filler)
        token = &places[token->previous];
    return padded && token->previous < 0;
}

/* One more token before every sequence is no padding, but another tokenizer's. */
static bool may_be_padded(const sc_tokens *tokens, const sc_prefixes *tree) {
    SC_EACH (const sc_token, token, &tokens->places) {
        const sc_token *before = token->previous < 0 ? NULL : &tokens->places.items[token->previous];
        if (before ? before->previous < 0 && before->id == token->id
                   : sc_prefix_after(tree, 0, token->id) > 0)
            return true;
    }
    return false;
}

/* Rows of a stretch that the reference has as it stands are the best evidence. Those of one that only begins
 * like a sequence, as a warm-up may, or that was cut out of its line, serve where there are no others. */
static void place_rows(sc_arena *arena, sc_keyed *run, const sc_prefixes *tree) {
    const sc_token *places = run->tokens.places.items;
    size_t count = run->tokens.places.count;
    bool padded = may_be_padded(&run->tokens, tree), *cut = SC_NEW(arena, bool, count),
         *strays = SC_NEW(arena, bool, count);
    for (size_t i = 0; i < count; i++) {
        int64_t previous = places[i].previous;
        int *own = &run->prefixes[i];
        *own = sc_prefix_after(tree, previous < 0 ? 0 : run->prefixes[previous], places[i].id);
        cut[i] = previous >= 0 && cut[previous];
        if (*own >= 0 || !may_begin_at(run, tree, &places[i], padded)) continue;
        int first = sc_prefix_after(tree, 0, places[i].id);
        bool goes_on = i + 1 < count && places[i + 1].previous == (int64_t)i &&
                       sc_prefix_after(tree, first, places[i + 1].id) > 0;
        if (goes_on) *own = first, cut[i] = true;
    }
    for (size_t i = count; i-- > 0;) {
        int64_t previous = places[i].previous;
        strays[i] |= run->prefixes[i] < 0;
        if (previous >= 0 && places[previous].pass == places[i].pass) strays[previous] |= strays[i];
    }
    int *tiers = SC_NEW(arena, int, tree->count);
    for (int tier = 0; tier < 3; tier++)
        for (size_t i = 0; i < count; i++) {
            int prefix = run->prefixes[i];
            if (prefix < 0 || (cut[i] ? 2 : strays[i]) != tier) continue;
            if (!run->at[prefix].count) tiers[prefix] = tier;
            if (tiers[prefix] == tier) SC_PUSH(arena, &run->at[prefix], &places[i]);
        }
}

/* Which row of a tensor belongs to a place, or -1. */
static int64_t row_number(const sc_keyed *run, const sc_shape *shape, const sc_token *place, bool *sure) {
    const sc_token_pass *pass = &run->tokens.passes.items[place->pass];
    const int64_t *size = shape->size, lines = pass->lines, columns = pass->columns;
    *sure = false;
    if (run->by_sample) return shape->axes && size[0] == lines ? place->line : -1;
    if (shape->axes == 2 && size[0] == lines * columns) return place->line * columns + place->column;
    if (shape->axes != 3) return -1;
    *sure = size[0] == lines && size[1] == columns && (lines != columns || lines == 1);
    if (size[0] == lines && size[1] == columns) return place->line * columns + place->column;
    if (size[0] == columns && size[1] == lines) return place->column * lines + place->line;
    if (size[0] == 1 && size[1] == columns) return place->column;
    int64_t column = pass->scores ? place->column - pass->scores->first : -1;
    bool as_scores = pass->scores && size[0] == lines && size[1] == pass->scores->tensor->shape.size[1];
    return as_scores && column >= 0 && column < size[1] ? place->line * size[1] + column : -1;
}

static int64_t width_in(const sc_keyed *run, int pass, const sc_entry *entry) {
    const sc_token_pass *of = &run->tokens.passes.items[pass];
    const sc_shape *shape = &entry->tensor->shape;
    sc_token scored = {pass, 0, of->scores ? of->scores->first : 0};
    bool sure = false;
    if (!entry->tensor->data || row_number(run, shape, &scored, &sure) < 0) return 0;
    return run->by_sample                      ? sc_shape_count(shape) / of->lines
           : sc_is_float(entry->tensor->dtype) ? sc_shape_last(shape)
                                               : 0;
}

static uint64_t key_of(const sc_module *module, const char *slot, int call, bool output) {
    return sc_hash_pair(sc_hash_pair(sc_hash_string(module->name), sc_hash_string(slot)),
                        2 * (uint64_t)call + output);
}

const sc_series *sc_series_of(const sc_keyed *run, const sc_module *module, int call, bool output) {
    return sc_table_get(&run->by_key, key_of(module, NULL, call, output));
}

static void add_entry(sc_arena *arena, sc_keyed *run, int pass, const sc_entry *entry, int call) {
    const sc_record *record = &run->trace->ranks[entry->rank];
    const sc_module *module = &record->modules.items[entry->module];
    const sc_entry *scores = run->tokens.passes.items[pass].scores;
    const char *slot = entry->moment == SC_AT_OUTPUT ? entry->slot : NULL, *name = sc_module_name(module);
    bool output = slot || entry->output,
         returned = output && (slot || record->passes.items[entry->pass].root == entry->module);
    int64_t width = width_in(run, pass, entry);
    if (!width || (returned && scores && scores->hash == entry->hash)) return;
    uint64_t key = key_of(module, slot, call, output);
    sc_series *series = SC_TABLE_ITEM(arena, &run->by_key, key, sc_series);
    if (!series->by_pass) {
        *series = (sc_series){key,
                              record,
                              module,
                              slot ? sc_format(arena, "%s[%s]", name, slot) : name,
                              call,
                              output,
                              returned,
                              width,
                              entry->tensor->dtype,
                              SC_NEW(arena, const sc_entry *, run->tokens.passes.count)};
        SC_PUSH(arena, &run->series, series);
    }
    if (series->width == width) series->by_pass[pass] = entry;
}

static void list_series(sc_arena *arena, sc_keyed *run, int rank) {
    SC_SCRATCH(scratch);
    const sc_record *record = &run->trace->ranks[rank];
    const sc_step *step = sc_trace_step(run->trace, rank, 1);
    int *passes = SC_NEW(scratch, int, record->passes.count); /* 1 + its number among those with tokens */
    bool *has_slots = SC_NEW(scratch, bool, record->passes.count);
    sc_table calls = {0};
    SC_EACH (const sc_token_pass, pass, &run->tokens.passes)
        if (pass->rank == rank) passes[pass->id] = 1 + (int)(pass - run->tokens.passes.items);
    SC_EACH (const sc_entry, entry, &step->entries)
        if (entry->moment == SC_AT_OUTPUT) has_slots[entry->pass] = true;
    SC_EACH (const sc_entry, entry, &step->entries) {
        bool slot = entry->moment == SC_AT_OUTPUT;
        if ((!slot && entry->moment != SC_AT_FORWARD) || !passes[entry->pass]) continue;
        if (!slot && entry->output && has_slots[entry->pass] &&
            record->passes.items[entry->pass].root == entry->module)
            continue; /* it follows under its name */
        uint64_t key = sc_hash_pair((uint64_t)entry->pass, 2 * (uint64_t)entry->module + entry->output);
        add_entry(arena, run, passes[entry->pass] - 1, entry,
                  slot ? 1 : ++*SC_TABLE_ITEM(scratch, &calls, key, int));
    }
}

sc_keyed *sc_keyed_run(sc_arena *arena, const sc_trace *trace, sc_tokens tokens, bool by_sample,
                       const sc_prefixes *tree) {
    sc_keyed *run = SC_NEW(arena, sc_keyed, 1);
    *run = (sc_keyed){trace, tokens, by_sample, SC_NEW(arena, int, tokens.places.count),
                      SC_NEW(arena, sc_places, tree->count)};
    place_rows(arena, run, tree);
    for (int rank = 0; rank < trace->world; rank++) list_series(arena, run, rank);
    return run;
}

bool sc_has_token_rows(const sc_keyed *run, const sc_entry *entry) {
    SC_EACH (const sc_token_pass, pass, &run->tokens.passes)
        if (pass->rank == entry->rank && pass->id == entry->pass)
            return (pass->scores && pass->scores->hash == entry->hash) ||
                   width_in(run, (int)(pass - run->tokens.passes.items), entry);
    return false;
}

static sc_tensor row_of(const sc_entry *entry, int64_t row, int64_t width) {
    const sc_tensor *all = entry->tensor;
    return (sc_tensor){
        (char *)all->data + (size_t)(row * width) * sc_dtypes[all->dtype].size, all->dtype, {1, {width}}};
}

sc_row sc_row_at(const sc_keyed *run, const sc_series *series, const sc_token *place) {
    const sc_token_pass *pass = &run->tokens.passes.items[place->pass];
    const sc_entry *entry = series ? series->by_pass[place->pass] : pass->scores;
    sc_row row = {0};
    if (!entry) return row;
    const sc_shape *shape = &entry->tensor->shape;
    int64_t column = place->column - entry->first, number = series ? row_number(run, shape, place, &row.sure)
                                                            : column >= 0 && column < shape->size[1]
                                                                ? place->line * shape->size[1] + column
                                                                : -1;
    if (number < 0) return row;
    row.values = row_of(entry, number, series ? series->width : shape->size[2]);
    if (!series && pass->ids) row.ids = row_of(pass->ids, number, shape->size[2]);
    bool empty = row.ids.data && sc_tensor_at(&row.ids, 0) < 0;
    return empty ? (sc_row){0} : row;
}

sc_row sc_first_row(const sc_keyed *run, const sc_series *series, int prefix) {
    for (size_t i = 0; run && i < run->at[prefix].count; i++) {
        sc_row row = sc_row_at(run, series, run->at[prefix].items[i]);
        if (row.values.data) return row;
    }
    return (sc_row){0};
}

/* A few values of a few rows; the first is NaN for a row that is missing. */
typedef struct {
    float at[PROBES][PROBE_VALUES];
} probe;

static bool has_layers(const sc_keyed *run, int prefix) {
    SC_EACH (sc_series *const, series, &run->series)
        if (!(*series)->returned) return sc_first_row(run, *series, prefix).values.data;
    return run->at[prefix].count;
}

/* The first is at the start of a sequence, which most faults spare. */
static void choose_probes(const sc_keyed *ref, const sc_keyed *test, const sc_prefixes *tree, int *chosen) {
    SC_SCRATCH(scratch);
    sc_ids shared = {0};
    for (int prefix = 1; prefix < (int)tree->count; prefix++)
        if (has_layers(ref, prefix) && has_layers(test, prefix)) SC_PUSH(scratch, &shared, prefix);
    for (size_t i = 0; i < PROBES && shared.count; i++)
        chosen[i] = shared.items[i * (shared.count - 1) / (PROBES - 1)];
}

static probe *probes_of(sc_arena *arena, const sc_keyed *run, const int *chosen) {
    probe *all = SC_NEW(arena, probe, run->series.count);
    for (size_t s = 0; s < run->series.count; s++)
        for (int i = 0; i < PROBES; i++) {
            const sc_series *series = run->series.items[s];
            sc_row row = sc_first_row(run, series, chosen[i]);
            int64_t count = SC_MIN(series->width, PROBE_VALUES), stride = (series->width / count - 1) | 1;
            for (int64_t j = 0; j < count; j++)
                all[s].at[i][j] = row.values.data ? (float)sc_tensor_at(&row.values, j * stride) : NAN;
        }
    return all;
}

/* The mean over the probes, each up to 1. `near` says whether any is. */
static double distance(const probe *a, const probe *b, bool *near) {
    double total = 0, count = 0;
    *near = false;
    for (int i = 0; i < PROBES; i++) {
        float gap2 = 0, size2 = 0;
        for (int j = 0; j < PROBE_VALUES; j++) {
            gap2 += (a->at[i][j] - b->at[i][j]) * (a->at[i][j] - b->at[i][j]);
            size2 += a->at[i][j] * a->at[i][j];
        }
        if (isnan(gap2) || gap2 + size2 == 0) continue;
        double error = fmin(sqrt((double)gap2 / size2), 1);
        *near |= error < NEAR;
        total += error;
        count++;
    }
    return count ? total / count : 1;
}

const sc_series **sc_pair_series(sc_arena *arena, const sc_keyed *ref, const sc_keyed *test,
                                 const sc_prefixes *tree) {
    SC_SCRATCH(scratch);
    int chosen[PROBES] = {0};
    choose_probes(ref, test, tree, chosen);
    const probe *theirs = probes_of(scratch, ref, chosen), *ours = probes_of(scratch, test, chosen);
    const sc_series **pairs = SC_NEW(arena, const sc_series *, ref->series.count);
    for (size_t r = 0; r < ref->series.count; r++) {
        const sc_series *own = ref->series.items[r];
        double least = INFINITY;
        for (size_t t = 0; t < test->series.count; t++) {
            const sc_series *other = test->series.items[t];
            if (other->width != own->width || other->returned != own->returned ||
                sc_is_float(other->dtype) != sc_is_float(own->dtype))
                continue;
            bool near = false, namesake = other->key == own->key;
            double apart = distance(&theirs[r], &ours[t], &near) * (namesake ? BETTER : 1);
            if ((near || namesake) && (apart < least || (namesake && apart == least)))
                least = apart, pairs[r] = other;
        }
    }
    /* An output that is far off is still the one that is left over on the other side. */
    for (size_t t = 0; t < test->series.count; t++) {
        const sc_series *other = test->series.items[t];
        bool taken = !other->returned;
        for (size_t r = 0; r < ref->series.count && !taken; r++) taken = pairs[r] == other;
        for (size_t r = 0; r < ref->series.count && !taken && ref->by_sample; r++) {
            const sc_series *own = ref->series.items[r];
            taken = !pairs[r] && own->returned && own->width == other->width &&
                    sc_is_float(other->dtype) == sc_is_float(own->dtype);
            if (taken) pairs[r] = other;
        }
    }
    return pairs;
}
