#include "align/weights/map.h"

#include "align/weights/sketch.h"

void sc_map_extend(sc_arena *arena, sc_map *map, int64_t index, sc_place place) {
    if (place.whole < 0) return;
    sc_block *last = map->count ? &map->items[map->count - 1] : NULL;
    if (last && last->whole == place.whole && last->rows == 1 && last->first + last->columns == index &&
        last->at + last->columns == place.at)
        *last = sc_block_run(place.whole, last->first, last->at, last->columns + 1);
    else
        SC_PUSH(arena, map, sc_block_run(place.whole, index, place.at, 1));
}

/* Joins a run to the last block as one more row, or as its continuation. */
static void add_run(sc_arena *arena, sc_map *map, sc_block run) {
    sc_block *last = map->count ? &map->items[map->count - 1] : NULL;
    if (last && last->rows == 1 && last->at + last->columns == run.at) {
        *last = sc_block_run(run.whole, last->first, last->at, last->columns + run.columns);
    } else if (last && last->columns == run.columns &&
               (last->rows == 1 || last->at + last->rows * last->at_row_stride == run.at)) {
        if (last->rows++ == 1) last->at_row_stride = run.at - last->at;
    } else {
        SC_PUSH(arena, map, run);
    }
}

typedef struct {
    sc_arena *arena;
    sc_map map;
    int whole;
    const sc_shape *shape;
    int64_t next;
} range_walk;

static void walk_ranges(range_walk *walk, const sc_json *list, int axis, int64_t outer) {
    SC_JSON_EACH (range, list) {
        int64_t first = outer * walk->shape->size[axis] + (int64_t)range->first->number,
                count = (int64_t)range->first->next->number;
        if (list->next) {
            for (int64_t i = 0; i < count; i++) walk_ranges(walk, list->next, axis + 1, first + i);
        } else if (count) {
            add_run(walk->arena, &walk->map, sc_block_run(walk->whole, walk->next, first, count));
            walk->next += count;
        }
    }
}

sc_map sc_map_declared(sc_arena *arena, int whole, const sc_shape *shape, const sc_entry *part) {
    range_walk walk = {.arena = arena, .whole = whole, .shape = shape};
    int64_t count = sc_tensor_count(part->tensor);
    if (count && part->ranges && shape->axes)
        walk_ranges(&walk, part->ranges->first, 0, 0);
    else if (count)
        SC_PUSH(arena, &walk.map, sc_block_run(whole, 0, SC_MAX(part->first, 0), count));
    return walk.map;
}

sc_map sc_map_slice(sc_arena *arena, int whole, const sc_shape *shape, int axis, int64_t first,
                    int64_t count) {
    int64_t outer = 1, inner = 1;
    for (int i = 0; i < shape->axes; i++) {
        if (i < axis) outer *= shape->size[i];
        if (i > axis) inner *= shape->size[i];
    }
    sc_map map = {0};
    if (count > 0 && axis >= 0)
        SC_PUSH(arena, &map,
                (sc_block){whole, outer, count * inner, 0, count * inner, first * inner,
                           shape->size[axis] * inner, 1});
    return map;
}

sc_block sc_block_part(const sc_block *block, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    sc_block part = *block;
    part.rows = rows;
    part.columns = columns;
    part.first += row * block->row_stride + column;
    part.at += row * block->at_row_stride + column * block->at_column_stride;
    return part;
}

sc_map sc_map_clip(sc_arena *arena, const sc_map *map, int64_t first, int64_t count) {
    sc_map clipped = {0};
    SC_EACH (const sc_block, block, map) {
        int64_t end = first + count - block->first, row = SC_MAX(first - block->first, 0) / block->row_stride;
        while (row < block->rows && row * block->row_stride < end) {
            int64_t from = SC_MAX(first - block->first - row * block->row_stride, 0),
                    to = SC_MIN(end - row * block->row_stride, block->columns);
            int64_t rows = 1;
            if (to - from == block->columns)
                rows = SC_MIN(block->rows, (end - block->columns) / block->row_stride + 1) - row;
            if (from < to) SC_PUSH(arena, &clipped, sc_block_part(block, row, rows, from, to - from));
            row += rows;
        }
    }
    SC_EACH (sc_block, block, &clipped) block->first -= first;
    return clipped;
}

sc_map sc_map_retarget(sc_arena *arena, const sc_map *map, int from, int to) {
    sc_map moved = {SC_COPY(arena, map->items, map->count), map->count};
    SC_EACH (sc_block, block, &moved)
        if (block->whole == from) block->whole = to;
    return moved;
}

sc_place sc_map_find(const sc_map *map, int64_t index) {
    SC_EACH (const sc_block, block, map) {
        if (index < block->first) continue;
        int64_t row = (index - block->first) / block->row_stride,
                column = (index - block->first) % block->row_stride;
        if (row < block->rows && column < block->columns)
            return (sc_place){block->whole,
                              block->at + row * block->at_row_stride + column * block->at_column_stride};
    }
    return (sc_place){-1, 0};
}

int64_t sc_map_count(const sc_map *map, int whole) {
    int64_t count = 0;
    SC_EACH (const sc_block, block, map)
        if (whole < 0 || block->whole == whole) count += block->rows * block->columns;
    return count;
}

uint64_t sc_map_region(const sc_map *map, int whole) {
    uint64_t count = 0, twice_sum = 0; /* of the places: the same however the region is cut into blocks */
    SC_EACH (const sc_block, block, map) {
        if (block->whole != whole) continue;
        uint64_t size = (uint64_t)(block->rows * block->columns);
        count += size;
        twice_sum += size * (uint64_t)(2 * block->at + (block->rows - 1) * block->at_row_stride +
                                       (block->columns - 1) * block->at_column_stride);
    }
    return sc_hash_pair(count, twice_sum);
}

static sc_operand operand(const sc_values *values, int64_t at, int64_t row_stride, int64_t column_stride) {
    const sc_tensor *tensor = &values->tensor;
    bool release = values->mapped && sc_tensor_bytes(tensor) >= SC_SMALLEST_RELEASED;
    return (sc_operand){(const char *)tensor->data + at * (int64_t)sc_dtypes[tensor->dtype].size,
                        tensor->dtype,
                        row_stride,
                        column_stride,
                        values->scale,
                        release};
}

static bool is_sketch(const sc_values *values) { return values->sketch || values->stored; }

sc_diff sc_map_measure(const sc_map *map, int whole, const sc_values *ref, const sc_values *part) {
    if (is_sketch(ref) || is_sketch(part)) return sc_sketch_measure(map, whole, ref, part);
    sc_diff total = {0};
    SC_EACH (const sc_block, block, map) {
        if (block->whole != whole) continue;
        sc_operand a = operand(ref, block->at, block->at_row_stride, block->at_column_stride),
                   b = operand(part, block->first, block->row_stride, 1);
        sc_diff diff = sc_measure(&a, &b, block->rows, block->columns);
        sc_diff_add(&total, &diff);
    }
    return total;
}

sc_diff sc_values_measure(const sc_values *ref, const sc_values *test) {
    if (is_sketch(ref) || is_sketch(test)) return sc_sketch_measure(NULL, 0, ref, test);
    int64_t count = sc_tensor_count(&ref->tensor);
    sc_operand a = operand(ref, 0, count, 1), b = operand(test, 0, count, 1);
    return sc_measure(&a, &b, 1, count);
}

static void copy_run(sc_tensor *to, int64_t to_at, int64_t to_stride, const sc_tensor *from, int64_t from_at,
                     int64_t from_stride, int64_t count) {
    int64_t size = (int64_t)sc_dtypes[to->dtype].size;
    if (to->dtype != from->dtype) {
        for (int64_t i = 0; i < count && sc_is_float(to->dtype); i++)
            sc_store(to->data, to->dtype, to_at + i * to_stride,
                     sc_tensor_at(from, from_at + i * from_stride));
        return;
    }
    int64_t run = to_stride == 1 && from_stride == 1 ? count : 1;
    for (int64_t i = 0; i < count; i += run)
        memcpy((char *)to->data + (to_at + i * to_stride) * size,
               (const char *)from->data + (from_at + i * from_stride) * size, (size_t)(run * size));
}

void sc_map_scatter(const sc_map *map, int whole, const sc_tensor *part, sc_tensor *into) {
    SC_EACH (const sc_block, b, map)
        for (int64_t row = 0; b->whole == whole && row < b->rows; row++)
            copy_run(into, b->at + row * b->at_row_stride, b->at_column_stride, part,
                     b->first + row * b->row_stride, 1, b->columns);
}

void sc_map_gather(const sc_map *map, int whole, const sc_tensor *from, sc_tensor *part) {
    SC_EACH (const sc_block, b, map)
        for (int64_t row = 0; b->whole == whole && row < b->rows; row++)
            copy_run(part, b->first + row * b->row_stride, 1, from, b->at + row * b->at_row_stride,
                     b->at_column_stride, b->columns);
}

sc_tensor sc_tensor_new(sc_arena *arena, sc_dtype dtype, const sc_shape *shape) {
    return (sc_tensor){sc_alloc(arena, (size_t)sc_shape_count(shape), sc_dtypes[dtype].size), dtype, *shape};
}

void sc_tensor_add(sc_tensor *sum, const sc_tensor *term) {
    for (int64_t i = 0, count = sc_tensor_count(sum); i < count; i++)
        sc_store(sum->data, sum->dtype, i, sc_tensor_at(sum, i) + sc_tensor_at(term, i));
}
