#include "align/activations/rows.h"

#include <math.h>

#include "tensor/nearest.h"

sc_rows sc_rows_of(sc_arena *arena, const sc_tensor *tensors, size_t count, double scale) {
    sc_rows rows = {
        .width = SC_MAX(sc_shape_last(&tensors[0].shape), 1), .dtype = tensors[0].dtype, .scale = scale};
    int64_t most = 0;
    for (size_t i = 0; i < count; i++) {
        most += sc_tensor_count(&tensors[i]) / rows.width;
        if (tensors[i].dtype != tensors[0].dtype)
            rows.dtype = SC_F64; /* as under autocast, from call to call */
    }
    rows.row = SC_NEW(arena, const char *, most);
    for (size_t i = 0; i < count; i++) {
        sc_tensor tensor = tensors[i];
        if (sc_shape_last(&tensor.shape) != rows.width) continue;
        if (tensor.dtype != rows.dtype) {
            tensor = sc_tensor_new(arena, rows.dtype, &tensors[i].shape);
            sc_tensor_add(&tensor, &tensors[i]);
        }
        for (size_t at = 0; at < sc_tensor_bytes(&tensor);
             at += (size_t)rows.width * sc_dtypes[rows.dtype].size)
            rows.row[rows.count++] = (const char *)tensor.data + at;
    }
    return rows;
}

sc_diff sc_row_measure(const sc_rows *ref, int64_t ref_row, const sc_rows *test, int64_t row,
                       const sc_map *columns) {
    sc_values theirs = {{(void *)ref->row[ref_row], ref->dtype, {1, {ref->width}}}, ref->scale, false};
    sc_values ours = {{(void *)test->row[row], test->dtype, {1, {test->width}}}, test->scale, false};
    return sc_map_measure(columns, 0, &theirs, &ours);
}

/* The columns that are folded into a row's point. */
typedef struct {
    int64_t *at;
    int64_t count;
} column_list;

/* Scaled to length 1; left zero for a row that is zero or not finite. */
static void make_point(const sc_rows *rows, int64_t row, const column_list *columns, sc_point *point) {
    double values[SC_POINT_VALUES], size = 0;
    int used = (int)SC_MIN(columns->count, SC_POINT_VALUES);
    for (int j = 0; j < used; j++) {
        double sum = 0;
        for (int64_t k = j; k < columns->count; k += SC_POINT_VALUES)
            sum += sc_row_value(rows, row, columns->at[k]);
        values[j] = sum;
        size += sum * sum;
    }
    if (!(size > 0) || !isfinite(size)) return;
    double scale = used > 2 ? 1 / sqrt(size) : 1; /* one or two values have no direction to speak of */
    for (int j = 0; j < used; j++) point->at[j] = (float)(values[j] * scale);
}

static bool is_blank(const sc_point *point) { return sc_distance2(point, &(sc_point){0}, 0) == 0; }

typedef struct {
    sc_point *points;
    sc_kd_tree *tree;
} ref_points;

/* Every rank and micro-batch looks in the same rows, so these are made once. */
static const ref_points *points_of(sc_row_index *index, const column_list *columns) {
    uint64_t key = sc_hash_bytes(columns->at, (size_t)columns->count * sizeof *columns->at);
    ref_points *known = SC_TABLE_ITEM(index->arena, &index->by_columns, key, ref_points);
    if (known->tree) return known;
    known->points = SC_NEW(index->arena, sc_point, index->rows->count);
    for (int64_t row = 0; row < index->rows->count; row++)
        make_point(index->rows, row, columns, &known->points[row]);
    known->tree = sc_kd_tree_of(index->arena, known->points, index->rows->count);
    return known;
}

typedef struct {
    const sc_point *ref;
    sc_kd_tree *tree; /* of `ref` */
    sc_point *test;
    int64_t ref_count, budget;
    float near2;
} matching;

/* The expected row wins unless another is clearly nearer: equal tokens give equal rows. */
static int64_t find_row(matching *m, int64_t row, int64_t expected) {
    const sc_point *own = m->test + row;
    if (is_blank(own)) return -1;
    float best = m->near2;
    int64_t found = -1;
    if (expected >= 0 && expected < m->ref_count && sc_distance2(own, m->ref + expected, best) <= best) {
        found = expected;
        best = sc_distance2(own, m->ref + expected, best) * (float)SC_CLEARLY_BETTER;
    }
    if (m->budget < m->ref_count || best == 0 || (found >= 0 && m->budget < SC_ROW_SEARCH_BUDGET / 2))
        return found;
    sc_nearest nearest = {.distance2 = best};
    sc_kd_tree_search(m->tree, own, &nearest);
    /* Confirming a row is soon given up, and so is collecting mere neighbours, which any short row has.
     * Finding the same row is not: among equal tokens each needs a search. */
    bool neighbour = nearest.point && nearest.distance2 * (SC_ROW_REACH * SC_ROW_REACH) > m->near2;
    m->budget -= found >= 0 || neighbour ? m->ref_count : nearest.compared;
    return nearest.point ? nearest.point - m->ref : found;
}

/* The step between most neighbours, by majority vote. It is not 1 where the sequence is the outer axis. */
static int64_t usual_step(const int64_t *map, int64_t count) {
    int64_t step = 1, lead = 0, votes = 0, pairs = 0;
    for (int64_t row = 1; row < count; row++) {
        if (map[row] < 0 || map[row - 1] < 0) continue;
        step = lead ? step : map[row] - map[row - 1];
        lead += map[row] - map[row - 1] == step ? 1 : -1;
        pairs++;
    }
    for (int64_t row = 1; row < count; row++) votes += map[row - 1] >= 0 && map[row] - map[row - 1] == step;
    return step > 0 && 2 * votes > pairs ? step : 1;
}

/* Samples that begin alike have equal rows until they part, so a run may have been found in the wrong
 * sample. It moves to just before the next run, if all of it fits there too. */
static void join_runs(const matching *m, int64_t *map, int64_t count, int64_t step) {
    int64_t end = count - 1;
    while (end > 0 && map[end] == map[end - 1] + step) end--;
    while (end > 0) {
        int64_t start = end - 1;
        while (start > 0 && map[start - 1] >= 0 && map[start] == map[start - 1] + step) start--;
        int64_t origin = map[end] - end * step;
        bool fits = map[start] >= 0 && origin + start * step >= 0;
        for (int64_t row = start; row < end && fits; row++) {
            const sc_point *own = m->test + row;
            fits = sc_distance2(own, m->ref + (origin + row * step), INFINITY) <=
                   sc_distance2(own, m->ref + map[row], INFINITY) / SC_CLEARLY_BETTER;
        }
        for (int64_t row = start; row < end && fits; row++) map[row] = origin + row * step;
        end = start;
    }
}

static void fill_gaps(int64_t *map, int64_t count, int64_t ref_count, int64_t step) {
    int64_t first = 0;
    while (map[first] < 0) first++;
    for (int64_t row = first; row-- > 0;) map[row] = SC_MAX(map[row + 1] - step, 0);
    for (int64_t row = first + 1; row < count; row++)
        if (map[row] < 0) map[row] = SC_MIN(map[row - 1] + step, ref_count - 1);
}

/* Padding gives rows of zeros, which have no direction. Any such row of the reference will do for one. */
static void pair_blanks(const matching *m, int64_t *map, int64_t count) {
    int64_t blank = 0;
    while (blank < m->ref_count && !is_blank(m->ref + blank)) blank++;
    for (int64_t row = 0; row < count && blank < m->ref_count; row++)
        if (is_blank(m->test + row) && !is_blank(m->ref + map[row])) map[row] = blank;
}

const int64_t *sc_rows_match(sc_arena *arena, sc_row_index *ref, const sc_rows *test, const sc_map *columns,
                             double tolerance, bool sparse) {
    SC_SCRATCH(scratch);
    int64_t mapped = sc_map_count(columns, 0), skipped = 0,
            wanted = sparse ? mapped : SC_MIN(mapped, SC_POINT_VALUES);
    column_list ours = {SC_NEW(scratch, int64_t, wanted), wanted},
                theirs = {SC_NEW(scratch, int64_t, wanted), wanted};
    int64_t count = 0;
    SC_EACH (const sc_block, block, columns) {
        for (; count < wanted && count * mapped / wanted < skipped + block->columns; count++) {
            ours.at[count] = block->first + count * mapped / wanted - skipped;
            theirs.at[count] = block->at + count * mapped / wanted - skipped;
        }
        skipped += block->columns;
    }
    const ref_points *known = points_of(ref, &theirs);
    double reach = fmin(fmax(SC_ROW_REACH * tolerance, SC_LEAST_ROW_REACH), SC_MOST_ROW_REACH);
    matching m = {known->points,    known->tree,          SC_NEW(scratch, sc_point, test->count),
                  ref->rows->count, SC_ROW_SEARCH_BUDGET, (float)(reach * reach)};
    int64_t *map = SC_NEW(scratch, int64_t, test->count), found = 0, missed = 0, last = -1;
    for (int64_t row = 0; row < test->count && missed <= 2 * found + SC_MISSED_ROWS; row++) {
        make_point(test, row, &ours, m.test + row);
        map[row] = find_row(&m, row, last + 1);
        last = map[row] >= 0 ? map[row] : last + 1;
        found += map[row] >= 0;
        missed += map[row] < 0 && !is_blank(m.test + row);
    }
    if (!found || found < missed) return NULL;
    int64_t step = usual_step(map, test->count);
    join_runs(&m, map, test->count, step);
    fill_gaps(map, test->count, m.ref_count, step);
    pair_blanks(&m, map, test->count);
    return SC_COPY(arena, map, (size_t)test->count);
}
