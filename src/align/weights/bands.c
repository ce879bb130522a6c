#include "align/weights/bands.h"

#include "align/weights/sketch.h"

static int64_t steps_to_reach(int64_t from, int64_t target, int64_t step) {
    return target <= from ? 0 : (target - from + step - 1) / step;
}

/* A block whose rows lie along the matrix's rows, or down its columns. */
static bool cut_rectangle(sc_arena *arena, const sc_block *b, const sc_shape *matrix, sc_map *out) {
    int64_t width = matrix->size[1], column = b->at % width;
    bool upright = (b->rows == 1 || b->at_row_stride % width == 0) &&
                   column + (b->columns - 1) * b->at_column_stride < width,
         transposed = b->at_column_stride % width == 0 && column + (b->rows - 1) * b->at_row_stride < width;
    if (!upright && !transposed) return false;
    int axis = sc_band_axis(matrix);
    bool by_rows = upright == (axis == 0);
    int64_t line = axis ? column : b->at / width, count = by_rows ? b->rows : b->columns,
            step = SC_MAX((by_rows ? b->at_row_stride : b->at_column_stride) / (axis ? 1 : width), 1);
    for (int band = 0; band < sc_band_count(matrix); band++) {
        int64_t from = steps_to_reach(line, sc_band_first(matrix, band), step),
                to = SC_MIN(steps_to_reach(line, sc_band_first(matrix, band + 1), step), count);
        if (from >= to) continue;
        sc_block part = by_rows ? sc_block_part(b, from, to - from, 0, b->columns)
                                : sc_block_part(b, 0, b->rows, from, to - from);
        part.whole = b->whole * SC_MOST_BANDS + band;
        SC_PUSH(arena, out, part);
    }
    return true;
}

/* A run is the end of a row, whole rows, and the start of a row. */
static void cut_run(sc_arena *arena, sc_block run, const sc_shape *matrix, sc_map *out) {
    for (int64_t width = matrix->size[1]; run.columns > 0;) {
        int64_t columns = SC_MIN(run.columns, width - run.at % width),
                rows = columns == width ? run.columns / width : 1;
        cut_rectangle(arena, &(sc_block){run.whole, rows, columns, run.first, width, run.at, width, 1},
                      matrix, out);
        run = sc_block_part(&run, 0, 1, rows * columns, run.columns - rows * columns);
    }
}

sc_map sc_map_bands(sc_arena *arena, const sc_map *map, const sc_whole *wholes, const sc_shape *own) {
    sc_map cut = {0};
    SC_EACH (const sc_block, b, map) {
        const sc_shape *matrix = wholes ? &wholes[b->whole].start.tensor.shape : own;
        if (!matrix || matrix->axes != 2) return (sc_map){0};
        if (cut_rectangle(arena, b, matrix, &cut)) continue;
        if (b->at_column_stride != 1) return (sc_map){0};
        for (int64_t row = 0; row < b->rows; row++)
            cut_run(arena, sc_block_part(b, row, 1, 0, b->columns), matrix, &cut);
    }
    return cut;
}

static const sc_entry *stored_bands(const sc_part *part) {
    const sc_entry *found = NULL;
    SC_EACH (const sc_entry *const, entry, &part->piece->tensors)
        if ((*entry)->moment == SC_AT_BANDS && (*entry)->first == part->entry->first &&
            (*entry)->buckets == SC_BAND_BUCKETS)
            found = *entry;
    return found;
}

static bool add_bands(sc_arena *scratch, const sc_layout *layout, const sc_part *part, int whole,
                      double *sums) {
    sc_map cut = sc_map_bands(scratch, &part->map, layout->wholes, NULL);
    sc_ids rows = sc_map_wholes(scratch, &cut);
    const sc_entry *stored = part->entry->absent ? stored_bands(part) : NULL;
    if (!cut.count || (part->entry->absent && (!stored || (size_t)stored->sketch_rows != rows.count)))
        return false;
    for (size_t row = 0; row < rows.count; row++) {
        if (rows.items[row] / SC_MOST_BANDS != whole) continue;
        sc_sketch band = {0};
        if (stored)
            sc_sketch_add_stored(&band, stored, (int)row, 1);
        else
            sc_sketch_add_map(&band, &cut, rows.items[row], &part->values.tensor);
        double *own = sums + (size_t)(rows.items[row] % SC_MOST_BANDS) * SC_BAND_BUCKETS;
        for (int i = 0; i < SC_BUCKETS; i++) own[i % SC_BAND_BUCKETS] += part->values.scale * band.buckets[i];
    }
    return true;
}

bool sc_gradient_bands(sc_arena *scratch, const sc_layout *layout, const sc_whole *whole, sc_values *out) {
    const sc_shape *matrix = &whole->start.tensor.shape;
    if (matrix->axes != 2) return false;
    *out = (sc_values){
        sc_tensor_new(scratch, SC_F64, &(sc_shape){2, {sc_band_count(matrix), SC_BAND_BUCKETS}}), 1};
    sc_parts parts = {0};
    sc_table seen = {0};
    int64_t covered = 0;
    SC_EACH (sc_piece *const, piece, &layout->by_whole[whole->index])
        sc_piece_parts(scratch, layout, *piece, SC_AT_GRAD, SC_BANDED_STEP, &parts);
    SC_EACH (const sc_part, part, &parts) {
        uint64_t region = sc_map_region(&part->map, whole->index);
        if (!sc_map_count(&part->map, whole->index) || !sc_table_add(scratch, &seen, region)) continue;
        covered += sc_map_count(&part->map, whole->index);
        if (!add_bands(scratch, layout, part, whole->index, out->tensor.data)) return false;
    }
    return covered == sc_whole_count(whole);
}
