/* Views of the engine's values, and arithmetic on them that is spread over a rank's cores. */
#ifndef SC_LAB_ENGINE_MATRIX_H
#define SC_LAB_ENGINE_MATRIX_H

#include "lab/engine/kernels/kernels.h"

typedef struct {
    char *data;
    int64_t rows, columns, stride; /* the stride counts elements */
    sc_dtype storage;              /* SC_F32 or SC_F64 */
} sc_mat;

static inline size_t sc_mat_bytes(sc_mat m, int64_t count) {
    return (size_t)count * (m.storage == SC_F64 ? sizeof(double) : sizeof(float));
}

static inline int64_t sc_mat_count(sc_mat m) { return m.rows * m.columns; }

static inline void *sc_mat_at(sc_mat m, int64_t row, int64_t column) {
    return m.data + sc_mat_bytes(m, row * m.stride + column);
}

static inline double sc_mat_get(sc_mat m, int64_t row, int64_t column) {
    const void *value = sc_mat_at(m, row, column);
    return m.storage == SC_F64 ? *(const double *)value : *(const float *)value;
}

static inline void sc_mat_set(sc_mat m, int64_t row, int64_t column, double value) {
    if (m.storage == SC_F64)
        *(double *)sc_mat_at(m, row, column) = value;
    else
        *(float *)sc_mat_at(m, row, column) = (float)value;
}

static inline sc_mat sc_mat_rows(sc_mat m, int64_t first, int64_t count) {
    return (sc_mat){sc_mat_at(m, first, 0), count, m.columns, m.stride, m.storage};
}

static inline sc_mat sc_mat_columns(sc_mat m, int64_t first, int64_t count) {
    return (sc_mat){sc_mat_at(m, 0, first), m.rows, count, m.stride, m.storage};
}

/* Block `index` of `count` nearly equal ones. */
static inline sc_mat sc_row_block(sc_mat m, int64_t index, int64_t count) {
    int64_t first = m.rows * index / count;
    return sc_mat_rows(m, first, m.rows * (index + 1) / count - first);
}

static inline sc_mat sc_column_block(sc_mat m, int64_t index, int64_t count) {
    int64_t first = m.columns * index / count;
    return sc_mat_columns(m, first, m.columns * (index + 1) / count - first);
}

/* The start of a contiguous matrix, in another shape. */
static inline sc_mat sc_mat_shaped(sc_mat m, int64_t rows, int64_t columns) {
    return (sc_mat){m.data, rows, columns, columns, m.storage};
}

static inline sc_mat sc_mat_flat(sc_mat m) { return sc_mat_shaped(m, 1, sc_mat_count(m)); }

static inline sc_mat sc_doubles(double *values, int64_t count) {
    return (sc_mat){(char *)values, 1, count, count, SC_F64};
}

/* Calls work(context, begin, end) on ranges that cover 0 to `count`, on several threads if that pays.
 * `cost` is about the number of values that one item touches. */
typedef void (*sc_range_work)(void *context, int64_t begin, int64_t end);
void sc_spread(int threads, int64_t count, int64_t cost, sc_range_work work, void *context);

void sc_mat_clear(sc_mat m);
void sc_mat_copy(sc_mat to, sc_mat from);
void sc_mat_round(sc_mat m, sc_dtype dtype);
void sc_mat_scale(sc_mat m, double factor);
/* Rounds the result to `dtype`. A term of one row is added to every row. */
void sc_mat_add(int threads, sc_mat sum, sc_mat term, sc_dtype dtype);
/* The order of the sum depends on the shape alone. One long row is the fastest. */
double sc_mat_squares(int threads, sc_mat m);

enum { SC_TRANSPOSE_LEFT = 1, SC_TRANSPOSE_RIGHT = 2, SC_ACCUMULATE = 4 };
void sc_mat_multiply(int threads, sc_mat product, sc_mat left, sc_mat right, unsigned how);

/* total = term(0) + ... + term(count - 1), added as a balanced tree. `count` is a power of two, and `spare`
 * has room for log2(count) totals. */
typedef void (*sc_term)(void *context, int64_t index, sc_mat out);
void sc_tree_sum(int threads, sc_mat total, int64_t count, sc_term term, void *context, sc_mat spare);

#endif
