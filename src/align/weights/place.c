#include "align/weights/place.h"

#include <math.h>

#include "align/weights/given.h"
#include "align/weights/outline.h"

int64_t sc_row_length(const sc_shape *shape) {
    int64_t count = SC_MAX(sc_shape_count(shape), 1);
    if (sc_shape_last(shape) >= SC_SEED_VALUES && shape->axes < 4) return sc_shape_last(shape);
    return shape->axes && shape->size[0] && count / shape->size[0] >= SC_SEED_VALUES ? count / shape->size[0]
                                                                                     : count;
}

bool sc_is_vector(const sc_shape *shape) {
    int long_axes = 0;
    for (int axis = 0; axis < shape->axes; axis++) long_axes += shape->size[axis] > 1;
    return long_axes <= 1;
}

int sc_split_axis(const sc_shape *part, const sc_shape *whole) {
    int found = -1;
    for (int axis = 0; part->axes == whole->axes && axis < part->axes; axis++) {
        if (part->size[axis] == whole->size[axis]) continue;
        if (found >= 0 || part->size[axis] > whole->size[axis] || part->size[axis] == 0) return -1;
        found = axis;
    }
    return found;
}

sc_map sc_map_shard(sc_arena *arena, const sc_whole *whole, const sc_shape *part, int64_t index) {
    const sc_shape *shape = &whole->start.tensor.shape;
    int axis = sc_split_axis(part, shape);
    if (axis < 0 || index * part->size[axis] >= shape->size[axis]) return (sc_map){0};
    int64_t size = part->size[axis];
    return sc_map_slice(arena, whole->index, shape, axis, SC_MIN(index * size, shape->size[axis] - size),
                        size);
}

static bool has_values(const sc_whole *whole, const sc_piece *piece, sc_block *block, bool trained) {
    sc_values own = sc_entry_values(&piece->parameter->start);
    own.mapped = !piece->parameter->start.absent;
    sc_diff diff = sc_map_measure(&(sc_map){block, 1, 1}, block->whole, &whole->start, &own);
    double allowed = fmax(sc_cast_error(whole->start.tensor.dtype, own.tensor.dtype),
                          trained ? SC_SEAM_SLACK * sc_dtypes[own.tensor.dtype].roundoff : 0);
    return !diff.non_finite_mismatch && sqrt(diff.diff2) <= allowed * sqrt(diff.ref2);
}

/* Then their signs need not be read. */
static bool has_the_same_bytes(const sc_reference *reference, const sc_piece *piece, const sc_block *block) {
    if (block->rows != 1 || block->first || block->at || block->at_column_stride != 1) return false;
    SC_EACH (const int, whole, sc_wholes_like(reference, sc_start_hash(&piece->parameter->start)))
        if (*whole == block->whole) return true;
    return false;
}

bool sc_map_fits(const sc_reference *reference, const sc_piece *piece, const sc_map *map) {
    SC_SCRATCH(scratch);
    const uint8_t *signs = NULL;
    SC_EACH (sc_block, block, map) {
        const sc_whole *whole = &reference->wholes.items[block->whole];
        if (whole->outlined ? piece->constant
                            : !has_values(whole, piece, block, reference->layout.trace->seam.after))
            return false;
        if (!whole->outlined || has_the_same_bytes(reference, piece, block)) continue;
        if (!signs) signs = sc_signs_of(scratch, sc_piece_start(piece));
        for (int64_t row = 0; row < block->rows; row++)
            if (sc_sign_run(reference, signs, block, row, block->columns) != block->columns) return false;
    }
    return true;
}

sc_placer sc_placer_new(sc_arena *arena, const sc_reference *reference) {
    return (sc_placer){.arena = arena, .reference = reference};
}

static bool is_open(const sc_piece *piece) {
    return piece->placement == SC_UNPLACED && sc_tensor_count(sc_piece_start(piece)) > 0;
}

static void place_by_values(sc_placer *placer, sc_piece *piece) {
    const sc_tensor *start = sc_piece_start(piece);
    if (!is_open(piece) || piece->constant) return;
    if (sc_place_equal(placer, piece) || sc_place_after_matrix(placer, piece) ||
        sc_place_by_value(placer, piece) || sc_place_interleaved(placer, piece))
        piece->placement = SC_BY_VALUE;
    if (!piece->parameter->start.absent) sc_tensor_release(start);
    SC_EACH (const sc_block, block, &piece->map) {
        const sc_values *read = &placer->reference->wholes.items[block->whole].start;
        bool again = block > piece->map.items && block[-1].whole == block->whole;
        if (read->mapped && !again) sc_tensor_release(&read->tensor);
    }
}

void sc_place_rank(sc_placer *placer, const sc_pieces *pieces) {
    placer->by_id = *pieces;
    placer->in_order = sc_pieces_in_order(placer->arena, pieces);
    placer->claims = (sc_table){0};
    placer->search_budget = SC_SEARCH_BUDGET;
    sc_place_given(placer);
    /* Each kind of piece leans on the kinds before it. */
    for (int vectors = 0; vectors < 2; vectors++)
        SC_EACH (sc_piece *, piece, &placer->in_order)
            if (sc_is_vector(&sc_piece_start(*piece)->shape) == vectors) place_by_values(placer, *piece);
    sc_place_rest(placer, pieces);
}

static bool has_turn(const sc_piece *piece, bool vectors) {
    return sc_is_vector(&sc_piece_start(piece)->shape) ? vectors : !vectors && piece->constant;
}

void sc_place_rest(sc_placer *placer, const sc_pieces *pieces) {
    placer->by_id = *pieces;
    placer->in_order = sc_pieces_in_order(placer->arena, pieces);
    for (int vectors = 0; vectors < 2; vectors++) {
        SC_EACH (sc_piece *, piece, &placer->in_order)
            if (is_open(*piece) && has_turn(*piece, vectors) && sc_place_after_matrix(placer, *piece))
                (*piece)->placement = SC_BY_STRUCTURE;
        SC_EACH (sc_piece *, piece, &placer->in_order)
            if (is_open(*piece) && has_turn(*piece, vectors)) sc_place_by_neighbours(placer, *piece);
    }
}
