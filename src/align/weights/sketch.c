#include "align/weights/sketch.h"

#include <float.h>

sc_ids sc_map_wholes(sc_arena *arena, const sc_map *map) {
    sc_ids wholes = {0};
    SC_EACH (const sc_block, block, map) {
        size_t at = wholes.count;
        while (at && wholes.items[at - 1] != block->whole) at--;
        if (!at) SC_PUSH(arena, &wholes, block->whole);
    }
    return wholes;
}

uint64_t sc_reference_key(const sc_reference *reference) {
    uint64_t key = 1;
    SC_EACH (const sc_whole, whole, &reference->wholes) key = sc_hash_pair(key, whole->hash);
    return key;
}

static sc_map recorded_map(sc_arena *arena, const sc_parameter *parameter) {
    sc_map map = {0};
    for (size_t i = 0; i + 8 <= parameter->map.count; i += 8) {
        const int64_t *n = parameter->map.items + i;
        SC_PUSH(arena, &map, (sc_block){(int)n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7]});
    }
    return map;
}

void sc_place_as_recorded(sc_arena *arena, const sc_reference *reference, sc_piece *piece) {
    sc_map map = recorded_map(arena, piece->parameter);
    SC_EACH (const sc_block, block, &map)
        if (!sc_block_is_inside(reference, block, sc_tensor_count(sc_piece_start(piece)))) return;
    if (!map.count) return;
    piece->map = map;
    piece->placement = SC_BY_VALUE;
}

/* Which of several equal wholes a block lies in changes neither its keys nor its starting values. */
static bool same_places(const sc_block *a, const sc_block *b) {
    return a->rows == b->rows && a->columns == b->columns && a->first == b->first && a->at == b->at &&
           a->at_column_stride == b->at_column_stride &&
           (a->rows == 1 || (a->row_stride == b->row_stride && a->at_row_stride == b->at_row_stride));
}

bool sc_piece_keeps_its_keys(const sc_piece *piece) {
    const sc_parameter *parameter = piece->parameter;
    if (!parameter->sketched && !parameter->start.absent) return true;
    if (parameter->start.absent && piece->placement != SC_BY_VALUE) return false;
    SC_SCRATCH(scratch);
    sc_map keys = parameter->map.count ? recorded_map(scratch, parameter)
                                       : sc_map_declared(scratch, 0, &parameter->whole, &parameter->start);
    bool same = keys.count == piece->map.count;
    for (size_t i = 0; same && i < keys.count; i++) same = same_places(&keys.items[i], &piece->map.items[i]);
    return same;
}

void sc_sketch_add_map(sc_sketch *sketch, const sc_map *map, int whole, const sc_tensor *values) {
    SC_EACH (const sc_block, b, map) {
        char *data = (char *)values->data + b->first * (int64_t)sc_dtypes[values->dtype].size;
        if (b->whole != whole) continue;
        sc_sketch_add(sketch,
                      &(sc_patch){data, b->rows, b->columns, b->row_stride, 1, b->at, b->at_row_stride,
                                  b->at_column_stride},
                      values->dtype);
    }
}

/* A part that was kept in full, such as a small shard, is sketched here. */
static void add_part(sc_arena *scratch, sc_sketch *sum, const sc_part *part, int whole, double scale) {
    if (!part->entry->absent) {
        sc_sketch own = {0};
        sc_sketch_add_map(&own, &part->map, whole, &part->values.tensor);
        for (int i = 0; i < SC_BUCKETS; i++) sum->buckets[i] += part->values.scale / scale * own.buckets[i];
        sum->digest += own.digest;
        return;
    }
    sc_ids wholes = sc_map_wholes(scratch, &part->map);
    for (int row = 0; row < part->entry->sketch_rows && (size_t)row < wholes.count; row++)
        if (wholes.items[row] == whole)
            sc_sketch_add_stored(sum, part->entry, row, part->values.scale / scale);
}

typedef struct {
    sc_parts variants; /* the parts there that differ */
    int64_t count;
} region;

typedef struct {
    SC_VEC(const region *) regions;
    int64_t count;
} tiling;
typedef SC_VEC(tiling) tilings;

static tiling regions_of(sc_arena *scratch, const sc_parts *parts, int whole) {
    tiling all = {0};
    sc_table by_place = {0}, seen = {0};
    for (int used = 1; used >= 0; used--) /* a copy that its rank never reads may fall behind */
        SC_EACH (const sc_part, part, parts) {
            if (part->piece->used != used) continue;
            uint64_t place = sc_map_region(&part->map, whole),
                     variant = sc_hash_pair(place, part->entry->hash);
            region *found = SC_TABLE_ITEM(scratch, &by_place, place, region);
            if (!used && found->count) continue;
            if (!sc_table_add(scratch, &seen, variant) && !part->entry->partial) continue;
            SC_PUSH(scratch, &found->variants, *part);
            if (found->count) continue;
            found->count = sc_map_count(&part->map, whole);
            all.count += found->count;
            SC_PUSH(scratch, &all.regions, found);
        }
    return all;
}

static bool has_room(const tiling *t, const region *next, const sc_whole *whole) {
    if (t->count + next->count > sc_whole_count(whole)) return false;
    SC_SCRATCH(scratch);
    sc_parts parts = {0};
    SC_EACH (const region *const, earlier, &t->regions)
        SC_PUSH(scratch, &parts, (*earlier)->variants.items[0]);
    SC_PUSH(scratch, &parts, next->variants.items[0]);
    return sc_parts_cover(scratch, &parts, whole, NULL) == t->count + next->count;
}

/* More than one only where copies are cut in different ways, as a weight tied across stages can be. */
static tilings tilings_of(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole) {
    tiling all = regions_of(scratch, parts, whole->index);
    tilings found = {0};
    if (all.count <= sc_whole_count(whole)) {
        SC_PUSH(scratch, &found, all);
        return found;
    }
    SC_EACH (const region *const, next, &all.regions) {
        size_t at = 0;
        while (at < found.count && !has_room(&found.items[at], *next, whole)) at++;
        if (at == found.count) SC_PUSH(scratch, &found, (tiling){0});
        SC_PUSH(scratch, &found.items[at].regions, *next);
        found.items[at].count += (*next)->count;
    }
    return found;
}

bool sc_parts_tile(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole) {
    tilings found = tilings_of(scratch, parts, whole);
    SC_EACH (const tiling, t, &found)
        if (t->count != sc_whole_count(whole)) return false;
    return true;
}

/* Takes variant number `copy` of each region that has one, and the first of the others. */
static bool add_copy(sc_arena *scratch, const tiling *t, size_t copy, const sc_whole *whole, sc_parts *out) {
    const sc_part *lead = NULL;
    SC_EACH (const region *const, r, &t->regions)
        if (!lead && copy < (*r)->variants.count) lead = &(*r)->variants.items[copy];
    if (!lead) return false;
    sc_sketch *sum = SC_NEW(scratch, sc_sketch, 1);
    SC_EACH (const region *const, r, &t->regions)
        add_part(scratch, sum, &(*r)->variants.items[copy < (*r)->variants.count ? copy : 0], whole->index,
                 lead->values.scale);
    sc_part made = {
        lead->piece,
        lead->entry,
        {{NULL, lead->values.tensor.dtype, whole->start.tensor.shape}, lead->values.scale, .sketch = sum}};
    made.values.tensor.data = out->count && out->items[0].values.tensor.dtype == made.values.tensor.dtype
                                  ? out->items[0].values.tensor.data
                                  : sc_zeros(scratch, sc_tensor_bytes(&made.values.tensor));
    SC_PUSH(scratch, &made.map, sc_block_run(whole->index, 0, 0, sc_whole_count(whole)));
    SC_PUSH(scratch, out, made);
    return true;
}

sc_parts sc_sketch_copies(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole) {
    tilings found = tilings_of(scratch, parts, whole);
    sc_parts copies = {0};
    SC_EACH (const tiling, t, &found)
        for (size_t copy = 0; add_copy(scratch, t, copy, whole, &copies);) copy++;
    return copies;
}

static void read_sketch(const sc_map *map, int whole, const sc_values *values, int buckets, sc_sketch *out) {
    sc_block all = sc_block_run(whole, 0, 0, sc_tensor_count(&values->tensor));
    if (values->sketch)
        *out = *values->sketch;
    else if (values->stored)
        sc_sketch_add_stored(out, values->stored, 0, 1);
    else
        sc_sketch_add_map(out, map ? map : &(sc_map){&all, 1, 1}, whole, &values->tensor);
    for (int i = buckets; i < SC_BUCKETS; i++) out->buckets[i % buckets] += out->buckets[i];
}

sc_diff sc_sketch_measure(const sc_map *map, int whole, const sc_values *ref, const sc_values *part) {
    const sc_entry *stored = ref->stored ? ref->stored : part->stored;
    int buckets = stored ? stored->buckets : SC_BUCKETS;
    sc_sketch theirs = {0}, ours = {0};
    read_sketch(NULL, whole, ref, buckets, &theirs);
    read_sketch(map, whole, part, buckets, &ours);
    /* Sums of shards round differently, so it is the digest that says whether the values are the same. */
    bool equal = theirs.digest == ours.digest;
    sc_diff diff = sc_measure(
        &(sc_operand){theirs.buckets, SC_F64, buckets, 1, ref->scale},
        &(sc_operand){(equal ? &theirs : &ours)->buckets, SC_F64, buckets, 1, part->scale}, 1, buckets);
    if (!equal && diff.diff2 == 0 && ref->scale == part->scale)
        diff.diff2 = diff.ref2 * DBL_EPSILON * DBL_EPSILON;
    diff.count = map ? sc_map_count(map, whole) : sc_tensor_count(&ref->tensor);
    return diff;
}
