/* Activations as rows of features, and which of the reference's rows a test's rows are. */
#ifndef SC_ALIGN_ACTIVATIONS_ROWS_H
#define SC_ALIGN_ACTIVATIONS_ROWS_H

#include "align/weights/map.h"
#include "base/hash.h"

/* Tensors of one width, stacked. */
typedef struct {
    int64_t count, width;
    const char **row;
    sc_dtype dtype;
    double scale;
} sc_rows;

/* Tensors of another width or type than the first are left out. */
sc_rows sc_rows_of(sc_arena *arena, const sc_tensor *tensors, size_t count, double scale);
static inline double sc_row_value(const sc_rows *rows, int64_t row, int64_t column) {
    return rows->scale * sc_load(rows->row[row], rows->dtype, column);
}

/* `columns` maps a test row's features to the reference's, as runs in whole 0. */
sc_diff sc_row_measure(const sc_rows *ref, int64_t ref_row, const sc_rows *test, int64_t row,
                       const sc_map *columns);

/* The reference's rows, and what searches in them have built. Give it `rows` and `arena`. */
typedef struct {
    const sc_rows *rows;
    sc_arena *arena;
    sc_table by_columns;
} sc_row_index;

/* Finds each test row in the reference by its direction, so that a factor does not matter. Rows that are not
 * there continue their neighbours' order. NULL if most are not there. A few values of each row are
 * enough, unless it is `sparse`: in the gradient of logits only the label's value tells two rows apart. */
const int64_t *sc_rows_match(sc_arena *arena, sc_row_index *ref, const sc_rows *test, const sc_map *columns,
                             double tolerance, bool sparse);

#endif
