#include "trace/tokens.h"

#include <math.h>

enum { PLACE_FIELDS = 4 };

static int64_t integer_at(const sc_tensor *tensor, int64_t index) {
    double value = sc_tensor_at(tensor, index);
    return fabs(value) < 0x1p53 ? (int64_t)value : -1;
}

static bool is_part(const sc_entry *entry, const char *slot) {
    return entry->moment == SC_AT_TOKENS && entry->pass >= 0 && entry->tensor->data &&
           entry->tensor->shape.axes == 3 && sc_equal(entry->slot, slot);
}

/* `first` is the number of the rank's first place. */
static bool add_places(sc_arena *arena, sc_tokens *all, const sc_entry *entry, int64_t first) {
    const int64_t *size = entry->tensor->shape.size;
    if (size[2] != PLACE_FIELDS) return false;
    for (int64_t i = 0; i < size[0] * size[1]; i++) {
        int64_t field[PLACE_FIELDS];
        for (int j = 0; j < PLACE_FIELDS; j++) field[j] = integer_at(entry->tensor, i * PLACE_FIELDS + j);
        int64_t previous = field[1] < 0 ? -1 : first + field[1];
        if (previous >= (int64_t)all->places.count || (previous >= 0 && all->places.items[previous].id < 0))
            return false;
        SC_PUSH(arena, &all->places,
                (sc_token){(int)all->passes.count, i / size[1], i % size[1], field[0], previous, field[2],
                           field[3]});
    }
    SC_PUSH(arena, &all->passes, (sc_token_pass){entry->rank, entry->pass, size[0], size[1]});
    return true;
}

static bool add_scores(sc_token_pass *pass, const sc_entry *entry) {
    const int64_t *size = entry->tensor->shape.size;
    pass->scores = entry;
    return sc_is_float(entry->tensor->dtype) && size[0] == pass->lines && size[2] > 0 && entry->first >= 0 &&
           entry->first <= pass->columns - size[1];
}

static bool add_rank(sc_arena *arena, sc_tokens *all, const sc_step *step) {
    int64_t first = (int64_t)all->places.count;
    sc_token_pass *pass = NULL;
    SC_EACH (const sc_entry, entry, &step->entries) {
        if (is_part(entry, "places")) {
            if (!add_places(arena, all, entry, first)) return false;
            pass = &all->passes.items[all->passes.count - 1];
        } else if (is_part(entry, "scores")) {
            if (!pass || pass->scores || !add_scores(pass, entry)) return false;
        } else if (is_part(entry, "ids")) {
            if (!pass || !pass->scores ||
                !sc_shape_equal(&entry->tensor->shape, &pass->scores->tensor->shape))
                return false;
            pass->ids = entry;
        }
    }
    return true;
}

sc_tokens sc_tokens_of(sc_arena *arena, const sc_trace *trace) {
    sc_tokens all = {0};
    for (int rank = 0; rank < trace->world && !trace->steps; rank++)
        if (!add_rank(arena, &all, sc_trace_step(trace, rank, 1))) return (sc_tokens){0};
    return all;
}

/* Floats count as fp16, so that a run in that type finds the samples of one in fp32. */
static int64_t name_of_sample(const sc_tensor *tensor, int64_t sample) {
    int64_t width = sc_tensor_count(tensor) / tensor->shape.size[0];
    uint64_t hash = 0;
    for (int64_t i = sample * width; i < (sample + 1) * width; i++) {
        double value = sc_tensor_at(tensor, i);
        if (sc_is_float(tensor->dtype) && fabs(value) < 0x1p15)
            value = sc_f16_to_f32(sc_f32_to_f16((float)value));
        hash = sc_hash_pair(hash, sc_hash_bytes(&value, sizeof value));
    }
    return (int64_t)(hash >> 1);
}

sc_tokens sc_samples_of(sc_arena *arena, const sc_trace *trace) {
    sc_tokens all = {0};
    for (int rank = 0, latest = -1; rank < trace->world && !trace->steps; rank++, latest = -1)
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, 1)->entries) {
            if (entry->moment != SC_AT_INPUT || entry->pass == latest || !entry->tensor->data ||
                !entry->tensor->shape.axes || !sc_tensor_count(entry->tensor) ||
                sc_starts_with(entry->slot, "local:"))
                continue;
            latest = entry->pass;
            int64_t lines = entry->tensor->shape.size[0];
            for (int64_t line = 0; line < lines; line++)
                SC_PUSH(arena, &all.places,
                        (sc_token){(int)all.passes.count, line, 0, name_of_sample(entry->tensor, line), -1,
                                   -1, -1});
            SC_PUSH(arena, &all.passes, (sc_token_pass){rank, entry->pass, lines, 1});
        }
    return all;
}

int sc_prefix_after(const sc_prefixes *tree, int prefix, int64_t id) {
    const int *found =
        prefix < 0 ? NULL : sc_table_get(&tree->by_parent, sc_hash_pair((uint64_t)prefix, (uint64_t)id));
    return found ? *found : -1;
}

sc_prefixes sc_prefixes_of(sc_arena *arena, const sc_tokens *tokens) {
    sc_prefixes tree = {0};
    int *ends = SC_NEW(arena, int, tokens->places.count), sequences = 0;
    SC_PUSH(arena, &tree, (sc_prefix){.position = -1, .place = -1});
    SC_EACH (const sc_token, token, &tokens->places) {
        if (token->id < 0) continue;
        int64_t place = token - tokens->places.items;
        int parent = token->previous < 0 ? 0 : ends[token->previous];
        int *own =
            SC_TABLE_ITEM(arena, &tree.by_parent, sc_hash_pair((uint64_t)parent, (uint64_t)token->id), int);
        if (!*own) {
            sc_prefix before = tree.items[parent];
            tree.items[parent].child = *own = (int)tree.count;
            SC_PUSH(arena, &tree,
                    (sc_prefix){parent, 0, before.child,
                                parent && !before.child ? before.sequence : sequences++, before.position + 1,
                                0, token->id, place});
        }
        ends[place] = *own;
    }
    for (sc_prefix *prefix = tree.items + tree.count; --prefix > tree.items;)
        tree.items[prefix->parent].leaves += prefix->leaves += !prefix->child;
    return tree;
}
