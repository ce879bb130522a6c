/* Finds a piece in the reference by its values: a seed of a few, then the largest rectangle around it.
 * That covers fused, interleaved, transposed and uneven layouts with no rule for each. */
#include <math.h>

#include "align/place.h"

enum { SEED = 4, SAMPLED_ROWS = 8, MOST_CANDIDATES = 64, TRIES_BEFORE_SKIPPING = 3 };

/* A shard's corner nearly always lies in the first row or column of its whole. */
struct sc_edges {
    uint16_t *row, *column;
};

typedef struct {
    sc_placer *placer;
    const sc_piece *piece;
    const sc_tensor *values;
    int64_t rows, columns;
    int64_t row, column; /* of the seed */
    int failures, candidates;
    sc_block best, last;
} search;

static uint16_t key_of(const sc_tensor *tensor, int64_t at) {
    return sc_f32_to_bf16((float)sc_tensor_at(tensor, at));
}

static bool same_value(const sc_tensor *a, int64_t i, const sc_tensor *b, int64_t j) {
    if (j < 0 || j >= sc_tensor_count(b)) return false;
    double x = sc_tensor_at(a, i), y = sc_tensor_at(b, j);
    if (a->dtype == b->dtype) return x == y;
    return fabs(x - y) <= 1.01 * sc_dtypes[sc_coarser(a->dtype, b->dtype)].roundoff * fabs(y) + 0x1p-24;
}

/* How far row `row` of the block matches, up to `most` values. */
static int64_t run_length(const search *s, const sc_block *block, int64_t row, int64_t most) {
    const sc_tensor *whole = &s->placer->reference->wholes.items[block->whole].start.tensor;
    int64_t first = block->first + row * block->row_stride, at = block->at + row * block->at_row_stride,
            length = 0;
    while (length < most &&
           same_value(s->values, first + length, whole, at + length * block->at_column_stride))
        length++;
    return length;
}

static void grow_down(const search *s, sc_block *block, int64_t whole_columns) {
    const int64_t strides[] = {whole_columns, 1, 2 * whole_columns, 2, 3 * whole_columns, block->columns};
    int64_t seed = SC_MIN(block->columns, SEED);
    for (size_t i = 0; i < SC_COUNT(strides); i++) {
        sc_block tried = *block;
        tried.at_row_stride = strides[i];
        tried.rows = 1;
        while (s->row + tried.rows < s->rows && run_length(s, &tried, tried.rows, seed) == seed) tried.rows++;
        if (tried.rows > block->rows) *block = tried;
    }
    /* One row can run on by chance; several do not. */
    for (int64_t i = 1; i < SC_MIN(block->rows, SAMPLED_ROWS); i++)
        block->columns = run_length(s, block, i * (block->rows - 1) / (SC_MIN(block->rows, SAMPLED_ROWS) - 1),
                                    block->columns);
}

static int64_t area(const sc_block *block) { return block->rows * block->columns; }

static void try_seed(search *s, const sc_whole *whole, int64_t at) {
    int64_t whole_columns = sc_row_length(&whole->start.tensor.shape), left = s->columns - s->column;
    const int64_t strides[] = {1, whole_columns, 2, 2 * whole_columns};
    bool coarse = sc_dtypes[sc_coarser(s->values->dtype, whole->start.tensor.dtype)].roundoff > 1e-6;
    int64_t convincing = SC_MIN(sc_tensor_count(s->values), (int64_t)SEED << coarse);
    for (size_t i = 0; i < SC_COUNT(strides) && s->candidates < MOST_CANDIDATES; i++) {
        sc_block block = {whole->index,  1,         0, s->row * s->columns + s->column, s->columns, at,
                          whole_columns, strides[i]};
        block.columns = run_length(s, &block, 0, left);
        if (block.columns < SC_MIN(left, SEED)) continue;
        s->candidates++;
        grow_down(s, &block, whole_columns);
        if (area(&block) >= convincing && area(&block) > area(&s->best)) s->best = block;
    }
}

static const struct sc_edges *edges_of(sc_placer *placer, const sc_whole *whole) {
    if (placer->edges[whole->index]) return placer->edges[whole->index];
    const sc_tensor *values = &whole->start.tensor;
    int64_t columns = sc_row_length(&values->shape), rows = sc_tensor_count(values) / columns;
    struct sc_edges *edges = placer->edges[whole->index] = SC_NEW(placer->arena, struct sc_edges, 1);
    *edges =
        (struct sc_edges){SC_NEW(placer->arena, uint16_t, columns), SC_NEW(placer->arena, uint16_t, rows)};
    for (int64_t j = 0; j < columns; j++) edges->row[j] = key_of(values, j);
    for (int64_t i = 0; i < rows; i++) edges->column[i] = key_of(values, i * columns);
    if (whole->start.mapped) sc_file_release(values->data, sc_tensor_bytes(values));
    return edges;
}

static void search_whole(search *s, const sc_whole *whole, bool inside) {
    if (whole->constant) return;
    const sc_tensor *values = &whole->start.tensor;
    uint16_t key = key_of(s->values, s->row * s->columns + s->column);
    int64_t count = sc_tensor_count(values), columns = sc_row_length(&values->shape);
    if (inside) {
        for (int64_t at = 0; at < count && !s->best.rows; at++)
            if (key_of(values, at) == key) try_seed(s, whole, at);
        if (whole->start.mapped) sc_file_release(values->data, sc_tensor_bytes(values));
        return;
    }
    const struct sc_edges *edges = edges_of(s->placer, whole);
    for (int64_t i = 0; i < count / columns; i++)
        if (edges->column[i] == key) try_seed(s, whole, i * columns);
    for (int64_t j = 1; j < columns; j++)
        if (edges->row[j] == key) try_seed(s, whole, j);
}

static void search_everywhere(search *s, bool inside) {
    const sc_reference *reference = s->placer->reference;
    if (s->last.rows) search_whole(s, &reference->wholes.items[s->last.whole], inside);
    SC_EACH (const int, named, sc_wholes_named(reference, s->piece->parameter->name))
        if (!s->best.rows) search_whole(s, &reference->wholes.items[*named], inside);
    SC_EACH (const sc_whole, whole, &reference->wholes) {
        if (s->best.rows) return;
        if (inside && sc_whole_count(whole) > s->placer->search_budget) continue;
        s->placer->search_budget -= inside ? sc_whole_count(whole) : 0;
        search_whole(s, whole, inside);
    }
}

/* Among wholes with equal values, as in layers that were copied: the namesake, else the first not yet taken.
 */
static int deal_out(sc_placer *placer, const sc_piece *piece, const sc_ids *alike, int64_t at) {
    int chosen = -1;
    SC_EACH (const int, index, alike) {
        if (sc_table_get(&placer->claims, sc_hash_pair((uint64_t)*index, (uint64_t)at))) continue;
        if (chosen < 0 || sc_equal(placer->reference->wholes.items[*index].name, piece->parameter->name))
            chosen = *index;
    }
    if (chosen < 0) chosen = alike->items[0];
    sc_table_put(placer->arena, &placer->claims, sc_hash_pair((uint64_t)chosen, (uint64_t)at), (void *)piece);
    return chosen;
}

static bool find_block(search *s) {
    const sc_reference *reference = s->placer->reference;
    s->best = (sc_block){0};
    s->candidates = 0;
    if (s->last.rows == 1) { /* a flat shard goes on in the next row */
        const sc_whole *whole = &reference->wholes.items[s->last.whole];
        try_seed(s, whole, s->last.at + sc_row_length(&whole->start.tensor.shape));
    }
    if (!s->best.rows) search_everywhere(s, false);
    if (!s->best.rows && s->failures < 2) search_everywhere(s, true);
    s->failures += !s->best.rows;
    if (!s->best.rows) return false;
    s->last = s->best;
    s->best.whole =
        deal_out(s->placer, s->piece, sc_wholes_like(reference, reference->wholes.items[s->best.whole].hash),
                 s->best.at);
    return true;
}

/* A seed of equal values, as in a row of padding, would match anywhere. */
static bool seed_is_blank(const search *s) {
    int64_t first = s->row * s->columns + s->column, length = SC_MIN(s->columns - s->column, SEED);
    for (int64_t i = 1; i < length; i++)
        if (!same_value(s->values, first, s->values, first + i)) return false;
    return length > 1;
}

/* The blocks that lie side by side from the seed's row down, cut to one height. Returns that height. */
static int64_t find_band(search *s, sc_map *map, int64_t free_from) {
    size_t start = map->count;
    int64_t height = s->rows - s->row, above = s->row - free_from;
    for (s->column = 0; s->column < s->columns;) {
        if (s->rows == 1 && seed_is_blank(s)) {
            s->column++;
            continue;
        }
        if (seed_is_blank(s) || !find_block(s)) break;
        SC_PUSH(s->placer->arena, map, s->best);
        s->column += s->best.columns;
        height = SC_MIN(height, s->best.rows);
        int64_t up = 0;
        while (up < above && run_length(s, &s->best, -up - 1, s->best.columns) == s->best.columns) up++;
        above = up;
    }
    for (size_t i = start; i < map->count; i++) {
        sc_block *block = &map->items[i];
        block->rows = above + height;
        block->first -= above * block->row_stride;
        block->at -= above * block->at_row_stride;
        if (block->columns == s->columns && block->at_row_stride == s->columns &&
            block->at_column_stride == 1)
            *block = sc_block_run(block->whole, block->first, block->at, area(block));
    }
    return map->count > start ? height : 0;
}

bool sc_place_by_value(sc_placer *placer, sc_piece *piece) {
    search s = {.placer = placer, .piece = piece, .values = sc_piece_start(piece)};
    if (piece->constant || sc_tensor_count(s.values) < SEED) return false;
    s.columns = sc_row_length(&s.values->shape);
    s.rows = sc_tensor_count(s.values) / s.columns;
    for (int64_t free_from = 0; s.row < s.rows;) {
        int64_t height = find_band(&s, &piece->map, free_from);
        if (height)
            free_from = s.row + height;
        else
            height = s.failures < TRIES_BEFORE_SKIPPING
                         ? 1
                         : 1 + s.rows / 16; /* a block found later grows back up */
        s.row += height;
    }
    return piece->map.count > 0;
}

bool sc_place_equal(sc_placer *placer, sc_piece *piece) {
    const sc_ids *alike = sc_wholes_like(placer->reference, sc_start_hash(&piece->parameter->start));
    if (piece->constant || !alike->count) return false;
    SC_PUSH(placer->arena, &piece->map,
            sc_block_run(deal_out(placer, piece, alike, 0), 0, 0, sc_tensor_count(sc_piece_start(piece))));
    return true;
}
