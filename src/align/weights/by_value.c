/* Finds a piece in the reference by its values: a seed of a few, then the largest rectangle around it.
 * That covers fused, interleaved, transposed and uneven layouts with no rule for each. */
#include <math.h>
#include <stdlib.h>

#include "align/weights/outline.h"
#include "align/weights/place.h"

typedef struct {
    sc_placer *placer;
    const sc_piece *piece;
    const sc_tensor *values;
    int64_t rows, columns;
    int64_t row, column; /* of the seed */
    int failures, candidates, searches_inside;
    sc_block best, last;
    sc_arena scratch;
    const uint8_t *signs; /* of the values, once they are needed */
} search;

static const uint8_t *own_signs(search *s) {
    if (!s->signs) s->signs = sc_signs_of(&s->scratch, s->values);
    return s->signs;
}

static bool same_value(const search *s, int64_t i, const sc_tensor *b, int64_t j) {
    const sc_tensor *a = s->values;
    bool trained = s->placer->reference->layout.trace->seam.after;
    if (j < 0 || j >= sc_tensor_count(b)) return false;
    double x = sc_tensor_at(a, i), y = sc_tensor_at(b, j);
    if (a->dtype == b->dtype && !trained) return x == y;
    return fabs(x - y) <= (trained ? SC_SEAM_SLACK : SC_CAST_SLACK) *
                                  sc_dtypes[sc_coarser(a->dtype, b->dtype)].roundoff * fabs(y) +
                              SC_CAST_FLOOR;
}

/* How far row `row` of the block matches, up to `most` values. */
static int64_t run_length(search *s, const sc_block *block, int64_t row, int64_t most) {
    if (s->placer->reference->wholes.items[block->whole].outlined)
        return sc_sign_run(s->placer->reference, own_signs(s), block, row, most);
    const sc_tensor *whole = &s->placer->reference->wholes.items[block->whole].start.tensor;
    int64_t first = block->first + row * block->row_stride, at = block->at + row * block->at_row_stride,
            length = 0;
    while (length < most && same_value(s, first + length, whole, at + length * block->at_column_stride))
        length++;
    return length;
}

static int64_t area(const sc_block *block) { return block->rows * block->columns; }

static sc_block grown_by_values(search *s, sc_block block) {
    int64_t seed = SC_MIN(block.columns, SC_SEED_VALUES);
    while (s->row + block.rows < s->rows && run_length(s, &block, block.rows, seed) == seed) block.rows++;
    return block;
}

/* Every second sign matches by chance, so each row is read whole, and the largest rectangle is taken. */
static sc_block grown_by_signs(search *s, sc_block block) {
    sc_block best = block;
    while (s->row + block.rows < s->rows && block.columns >= SC_SEED_VALUES) {
        block.columns = run_length(s, &block, block.rows, block.columns);
        block.rows++;
        if (area(&block) > area(&best)) best = block;
    }
    return best;
}

static void grow_down(search *s, sc_block *block, const sc_whole *whole) {
    int64_t whole_columns = sc_row_length(&whole->start.tensor.shape);
    const int64_t strides[] = {whole_columns, 1, 2 * whole_columns, 2, 3 * whole_columns, block->columns};
    sc_block first_row = *block;
    for (size_t i = 0; i < SC_COUNT(strides) && s->row + block->rows < s->rows; i++) {
        first_row.at_row_stride = strides[i];
        sc_block tried = (whole->outlined ? grown_by_signs : grown_by_values)(s, first_row);
        if (area(&tried) > area(block)) *block = tried;
    }
    for (int64_t i = 1; i < SC_MIN(block->rows, SC_SAMPLED_ROWS); i++)
        block->columns = run_length(
            s, block, i * (block->rows - 1) / (SC_MIN(block->rows, SC_SAMPLED_ROWS) - 1), block->columns);
}

static void try_seed(search *s, const sc_whole *whole, int64_t at) {
    int64_t whole_columns = sc_row_length(&whole->start.tensor.shape), left = s->columns - s->column;
    const int64_t strides[] = {1, whole_columns, 2, 2 * whole_columns};
    bool coarse = !sc_is_wide(sc_dtypes[sc_coarser(s->values->dtype, whole->start.tensor.dtype)].roundoff);
    int64_t convincing = whole->outlined
                             ? SC_SEED_SIGNS
                             : SC_MIN(sc_tensor_count(s->values), (int64_t)SC_SEED_VALUES << coarse);
    for (size_t i = 0; i < SC_COUNT(strides) && s->candidates < SC_MOST_CANDIDATES; i++) {
        sc_block block = {whole->index,  1,         0, s->row * s->columns + s->column, s->columns, at,
                          whole_columns, strides[i]};
        block.columns = run_length(s, &block, 0, left);
        if (block.columns < SC_MIN(left, SC_SEED_VALUES)) continue;
        grow_down(s, &block, whole);
        s->candidates += !whole->outlined || area(&block) >= convincing;
        if (area(&block) >= convincing && area(&block) > area(&s->best)) s->best = block;
    }
}

/* Up to 16 signs from the seed on, each `stride` after the last. `mask` gets a bit for each. */
static unsigned seed_signs(search *s, int64_t stride, int64_t most, unsigned *mask) {
    unsigned bits = 0;
    int64_t count = most >= SC_LONG_LINE ? 16 : SC_MIN(most, 8);
    for (int64_t i = 0; i < count; i++)
        bits |= sc_sign_at(own_signs(s), s->row * s->columns + s->column + i * stride) << i;
    *mask = (1U << count) - 1;
    return bits;
}

/* The whole's rows run along the piece's, or down its columns if it is transposed. */
static void search_signs_inside(search *s, const sc_whole *whole) {
    const uint8_t *signs = sc_whole_signs(s->placer->reference, whole);
    unsigned along_mask = 0, down_mask = 0, along = seed_signs(s, 1, s->columns - s->column, &along_mask),
             down = seed_signs(s, s->columns, s->rows - s->row, &down_mask);
    if (down_mask < 0xff) down = down_mask + 1; /* too few to filter by: it matches nothing */
    for (int64_t at = 0, count = sc_whole_count(whole); at < count && !s->best.rows; at += 8) {
        uint32_t window = 0;
        memcpy(&window, signs + at / 8, sizeof window);
        for (int bit = 0; bit < 8; bit++, window >>= 1)
            if ((window & along_mask) == along || (window & down_mask) == down) try_seed(s, whole, at + bit);
    }
}

/* Keys are bf16, and a value that was cast to fp16 first may round to the next. */
static bool keys_match(uint16_t a, uint16_t b, bool rounded_twice) { return abs(a - b) <= rounded_twice; }

static void search_whole(search *s, const sc_whole *whole, bool inside) {
    if (whole->constant || (whole->outlined && sc_tensor_count(s->values) < SC_SEED_SIGNS)) return;
    const sc_tensor *values = &whole->start.tensor;
    uint16_t key = sc_edge_key(s->values, s->row * s->columns + s->column);
    int64_t count = sc_tensor_count(values), columns = sc_row_length(&values->shape);
    bool twice = (values->dtype == SC_F16) != (s->values->dtype == SC_F16);
    if (inside && whole->outlined) {
        if (s->searches_inside <= SC_MOST_SIGN_SEARCHES) search_signs_inside(s, whole);
    } else if (inside) {
        for (int64_t at = 0; at < count && !s->best.rows; at++)
            if (keys_match(sc_edge_key(values, at), key, twice)) try_seed(s, whole, at);
        if (whole->start.mapped) sc_tensor_release(values);
    } else {
        const sc_edges *edges = sc_whole_edges(s->placer->reference, whole);
        for (int64_t i = 0; i < count / columns; i++)
            if (keys_match(edges->column[i], key, twice)) try_seed(s, whole, i * columns);
        for (int64_t j = 1; j < columns; j++)
            if (keys_match(edges->row[j], key, twice)) try_seed(s, whole, j);
    }
}

static void search_everywhere(search *s, bool inside) {
    const sc_reference *reference = s->placer->reference;
    s->searches_inside += inside;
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

/* Among wholes with equal values, as in layers that were copied: the namesake, else the first not yet taken,
 * and a frozen model's last.
 */
static int pick_among_equals(sc_placer *placer, const sc_piece *piece, const sc_ids *alike, int64_t at) {
    int chosen = -1, best = -1;
    SC_EACH (const int, index, alike) {
        if (sc_table_get(&placer->claims, sc_hash_pair((uint64_t)*index, (uint64_t)at))) continue;
        const sc_whole *whole = &placer->reference->wholes.items[*index];
        int fit = sc_equal(whole->name, piece->parameter->name) ? 2 : !whole->first->parameter->frozen;
        if (fit > best || fit == 2) chosen = *index;
        best = SC_MAX(best, fit);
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
    if (!s->best.rows && s->failures < SC_MISSES_INSIDE) search_everywhere(s, true);
    s->failures += !s->best.rows;
    if (!s->best.rows) return false;
    s->last = s->best;
    s->best.whole =
        pick_among_equals(s->placer, s->piece,
                          sc_wholes_like(reference, reference->wholes.items[s->best.whole].hash), s->best.at);
    return true;
}

/* A seed of equal values, as in a row of padding, would match anywhere. */
static bool seed_is_blank(const search *s) {
    int64_t first = s->row * s->columns + s->column, length = SC_MIN(s->columns - s->column, SC_SEED_VALUES);
    for (int64_t i = 1; i < length; i++)
        if (!same_value(s, first, s->values, first + i)) return false;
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
    if (piece->constant || sc_tensor_count(s.values) < SC_SEED_VALUES) return false;
    s.columns = sc_row_length(&s.values->shape);
    s.rows = sc_tensor_count(s.values) / s.columns;
    for (int64_t free_from = 0; s.row < s.rows;) {
        int64_t height = find_band(&s, &piece->map, free_from);
        if (height)
            free_from = s.row + height;
        else
            height = s.failures < SC_MISSES_BEFORE_SKIPPING ? 1 : 1 + s.rows / SC_SKIP_PARTS;
        s.row += height;
    }
    sc_arena_free(&s.scratch);
    return piece->map.count > 0;
}

bool sc_place_equal(sc_placer *placer, sc_piece *piece) {
    const sc_ids *alike = sc_wholes_like(placer->reference, sc_start_hash(&piece->parameter->start));
    if (piece->constant || !alike->count) return false;
    SC_PUSH(placer->arena, &piece->map,
            sc_block_run(pick_among_equals(placer, piece, alike, 0), 0, 0,
                         sc_tensor_count(sc_piece_start(piece))));
    return true;
}
