/* Where the elements of a part lie in whole tensors: a list of rectangles. */
#ifndef SC_ALIGN_WEIGHTS_MAP_H
#define SC_ALIGN_WEIGHTS_MAP_H

#include "align/limits.h"
#include "tensor/diff.h"
#include "tensor/sketch.h"
#include "trace/trace.h"

/* Element (i, j) is `first + i * row_stride + j` of the part,
 * and `at + i * at_row_stride + j * at_column_stride` of whole number `whole`. All in row-major order. */
typedef struct {
    int whole;
    int64_t rows, columns;
    int64_t first, row_stride;
    int64_t at, at_row_stride, at_column_stride;
} sc_block;
typedef SC_VEC(sc_block) sc_map;

typedef struct {
    int whole; /* -1: nowhere */
    int64_t at;
} sc_place;

static inline sc_block sc_block_run(int whole, int64_t first, int64_t at, int64_t count) {
    return (sc_block){whole, 1, count, first, count, at, count, 1};
}

sc_block sc_block_part(const sc_block *block, int64_t row, int64_t rows, int64_t column, int64_t columns);

/* Appends one element, extending the last block where it continues it. */
void sc_map_extend(sc_arena *arena, sc_map *map, int64_t index, sc_place place);
/* The map of a declared part: `ranges` as in docs/traces.md, else a run from `first`, else all of the whole.
 */
sc_map sc_map_declared(sc_arena *arena, int whole, const sc_shape *shape, const sc_entry *part);
/* The map of `count` indices of one axis of the whole, from `first` on. */
sc_map sc_map_slice(sc_arena *arena, int whole, const sc_shape *shape, int axis, int64_t first,
                    int64_t count);
/* The map of a run of the part, counted from the run's start. */
sc_map sc_map_clip(sc_arena *arena, const sc_map *map, int64_t first, int64_t count);
sc_map sc_map_retarget(sc_arena *arena, const sc_map *map, int from, int to);

sc_place sc_map_find(const sc_map *map, int64_t index);
int64_t sc_map_count(const sc_map *map, int whole); /* elements in that whole; -1: in any */
/* Equal for maps that cover the same region of `whole` in the same way. */
uint64_t sc_map_region(const sc_map *map, int whole);

/* A tensor's values times a scale. */
typedef struct {
    sc_tensor tensor;
    double scale;
    bool mapped;
    /* With either, the tensor reads as zeros, and measuring goes by the sketch: see align/sketch.h. */
    const sc_sketch *sketch;
    const sc_entry *stored;
} sc_values;

/* Compares a part with the whole that it lies in. */
sc_diff sc_map_measure(const sc_map *map, int whole, const sc_values *ref, const sc_values *part);
void sc_map_scatter(const sc_map *map, int whole, const sc_tensor *part, sc_tensor *into);
void sc_map_gather(const sc_map *map, int whole, const sc_tensor *from, sc_tensor *part);

sc_tensor sc_tensor_new(sc_arena *arena, sc_dtype dtype, const sc_shape *shape); /* zeros */
void sc_tensor_add(sc_tensor *sum, const sc_tensor *term);
static inline void sc_tensor_release(const sc_tensor *mapped) {
    sc_file_release(mapped->data, sc_tensor_bytes(mapped));
}
/* Compares two tensors of one size. */
sc_diff sc_values_measure(const sc_values *ref, const sc_values *test);
static inline sc_values sc_entry_values(const sc_entry *entry) {
    return (sc_values){*entry->tensor, 1, true, .stored = entry->sketch ? entry : NULL};
}

#endif
