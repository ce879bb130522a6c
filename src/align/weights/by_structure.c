/* Places pieces whose values say nothing, such as zero biases and norm weights of one. */
#include <stdlib.h>

#include "align/weights/place.h"

static const sc_whole *whole_at(const sc_placer *placer, int index) {
    return &placer->reference->wholes.items[index];
}

static bool fits(const sc_placer *placer, const sc_piece *piece, const sc_map *map) {
    return placer->any_values || sc_map_fits(placer->reference, piece, map);
}

static const char *leaf_name(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

static size_t common_prefix(const char *a, const char *b) {
    size_t length = 0;
    while (a[length] && a[length] == b[length]) length++;
    return length;
}

/* The vector of this length that the reference keeps beside a matrix. A tied matrix is in several modules.
 * Beside a stack of matrices it is a stack of vectors. */
static int vector_beside(const sc_placer *placer, const sc_piece *piece, const sc_whole *matrix,
                         int64_t stack, int64_t length) {
    int best = -1, best_distance = 0;
    const sc_piece *held = matrix->first;
    const sc_pieces *pieces = &placer->reference->layout.ranks[held->record->rank];
    SC_EACH (const sc_module, module, &held->record->modules) {
        bool holds = false;
        SC_EACH (const int, id, &module->parameters) holds |= *id == held->parameter->id;
        for (size_t i = 0; holds && i < module->parameters.count; i++) {
            const sc_piece *other = pieces->items[module->parameters.items[i]];
            const sc_whole *whole = other->map.count ? whole_at(placer, other->map.items[0].whole) : matrix;
            const sc_shape *shape = &whole->start.tensor.shape;
            if (whole == matrix || sc_whole_count(whole) != stack * length ||
                !(stack > 1 ? shape->axes == 2 && shape->size[0] == stack : sc_is_vector(shape)))
                continue;
            int away = other->parameter->id - held->parameter->id,
                distance = away > 0 ? away : (int)pieces->count - away;
            if (sc_equal(leaf_name(whole->name), leaf_name(piece->parameter->name))) distance = 0;
            if (best >= 0 && distance >= best_distance) continue;
            best = whole->index;
            best_distance = distance;
        }
    }
    return best;
}

/* How many matrices a whole is, each with a vector of its own. A convolution's kernel is one. */
static int64_t stack_of(const sc_placer *placer, const sc_piece *piece, const sc_whole *whole) {
    const sc_shape *shape = &whole->start.tensor.shape;
    for (int axis = 1; shape->axes == 3 && axis < 3; axis++)
        if (vector_beside(placer, piece, whole, shape->size[0], shape->size[axis]) >= 0)
            return shape->size[0];
    return 1;
}

/* The rows or columns of a matrix, or of each in a stack. `along` steps between lines, `across` within one.
 */
typedef struct {
    int64_t count, length, along, across;
} lines;

/* Element i of the vector goes where line i of the matrix goes. */
static sc_map follow_lines(sc_placer *placer, const sc_piece *piece, const sc_piece *matrix, lines own) {
    sc_map map = {0};
    sc_place vector = {-1, 0};
    int seen = -1;
    int64_t seen_length = 0, stack = 1;
    for (int64_t i = 0; i < sc_tensor_count(sc_piece_start(piece)); i++) {
        int64_t start = i / own.count * own.count * own.length + i % own.count * own.along;
        sc_place first = sc_map_find(&matrix->map, start),
                 second = sc_map_find(&matrix->map, start + own.across);
        if (first.whole < 0) continue;
        const sc_whole *whole = whole_at(placer, first.whole), *other_end = whole;
        if (first.whole != seen) stack = stack_of(placer, piece, whole);
        int64_t rows = whole->start.tensor.shape.size[stack > 1], size = sc_whole_count(whole) / stack,
                columns = size / SC_MAX(rows, 1);
        bool is_row = own.length == 1 || first.at / columns == second.at / columns;
        if (first.whole != seen || seen_length != (is_row ? rows : columns)) {
            seen = first.whole;
            seen_length = is_row ? rows : columns;
            vector.whole = vector_beside(placer, piece, whole, stack, seen_length);
            sc_place last = sc_map_find(&matrix->map, start + (own.length - 1) * own.across);
            if (last.whole >= 0) other_end = whole_at(placer, last.whole);
            if (other_end != whole &&
                vector_beside(placer, piece, other_end, stack, seen_length) != vector.whole)
                return (sc_map){0};
        }
        if (vector.whole < 0) return (sc_map){0};
        vector.at = first.at / size * seen_length + (is_row ? first.at % size / columns : first.at % columns);
        sc_map_extend(placer->arena, &map, i, vector);
    }
    return map;
}

/* The reference's name for a piece, going by how a placed neighbour's name changed. */
static const char *translated_name(const sc_placer *placer, const sc_piece *piece,
                                   const sc_piece *neighbour) {
    const char *own = piece->parameter->name;
    if (!neighbour) return own;
    const char *ours = neighbour->parameter->name,
               *theirs = whole_at(placer, neighbour->map.items[0].whole)->name;
    size_t our_end = strlen(ours), their_end = strlen(theirs);
    while (our_end && their_end && ours[our_end - 1] == theirs[their_end - 1]) our_end--, their_end--;
    while (ours[our_end] && our_end && their_end && ours[our_end] != '.') our_end++, their_end++;
    if (strncmp(own, ours, our_end) != 0) return NULL;
    return sc_format(placer->arena, "%.*s%s", (int)their_end, theirs, own + our_end);
}

static bool is_placed_surely(const sc_piece *piece) {
    return (piece->placement == SC_BY_VALUE || piece->placement == SC_BY_SHAPE) && !piece->constant &&
           piece->map.count;
}

static size_t position_of(const sc_placer *placer, const sc_piece *piece) {
    size_t at = 0;
    while (placer->in_order.items[at] != piece) at++;
    return at;
}

static const sc_piece *nearest_placed(const sc_placer *placer, size_t position, int direction) {
    for (size_t at = position + (size_t)direction; at < placer->in_order.count; at += (size_t)direction)
        if (is_placed_surely(placer->in_order.items[at])) return placer->in_order.items[at];
    return NULL;
}

static const sc_ids *namesakes(const sc_placer *placer, const sc_piece *piece) {
    size_t position = position_of(placer, piece);
    const sc_piece *before = nearest_placed(placer, position, -1),
                   *after = nearest_placed(placer, position, 1);
    const char *own = piece->parameter->name;
    bool closer_before = before && (!after || common_prefix(own, before->parameter->name) >
                                                  common_prefix(own, after->parameter->name));
    const char *name = translated_name(placer, piece, closer_before ? before : after);
    if (!name && own && !strpbrk(own, "0123456789")) name = own; /* only numbers mislead */
    return sc_wholes_named(placer->reference, name);
}

/* A module may hold several vectors that would fit. A namesake that is large enough has the first claim. */
static bool belongs_elsewhere(const sc_placer *placer, const sc_piece *piece, const sc_map *map) {
    bool has_namesake = false;
    SC_EACH (const int, index, namesakes(placer, piece)) {
        const sc_whole *whole = whole_at(placer, *index), *landed = whole_at(placer, map->items[0].whole);
        if (sc_map_count(map, *index)) return false;
        has_namesake |=
            sc_whole_count(whole) == sc_shape_count(&piece->parameter->whole) ||
            (whole->first->record == landed->first->record && whole->first->module == landed->first->module);
    }
    return has_namesake;
}

static bool follow_matrix(sc_placer *placer, sc_piece *piece, const sc_piece *matrix) {
    const sc_shape *shape = &sc_piece_start(matrix)->shape;
    if (matrix == piece || !matrix->map.count || shape->axes < 2) return false;
    const sc_shape *own = &sc_piece_start(piece)->shape;
    bool stacked = shape->axes == 3 && own->axes == 2 && own->size[0] == shape->size[0] && own->size[1] > 1;
    if (!stacked && !sc_is_vector(own)) return false;
    int64_t stack = stacked ? own->size[0] : 1, rows = shape->size[stacked],
            columns = sc_shape_count(shape) / stack / rows;
    const lines axes[] = {{rows, columns, columns, 1}, {columns, rows, 1, columns}};
    for (int axis = 0; axis < 2; axis++) {
        if (sc_shape_count(own) != stack * axes[axis].count) continue;
        sc_map map = follow_lines(placer, piece, matrix, axes[axis]);
        if (!map.count || !fits(placer, piece, &map) || belongs_elsewhere(placer, piece, &map)) continue;
        piece->map = map;
        return true;
    }
    return false;
}

bool sc_place_after_matrix(sc_placer *placer, sc_piece *piece) {
    if (piece->module < 0) return false;
    const sc_ids *siblings = &piece->record->modules.items[piece->module].parameters;
    size_t own = 0;
    while (siblings->items[own] != piece->parameter->id) own++;
    for (size_t back = 1; back < siblings->count; back++) { /* the nearest earlier one first */
        size_t id = (size_t)siblings->items[(own + siblings->count - back) % siblings->count];
        if (id < placer->by_id.count && follow_matrix(placer, piece, placer->by_id.items[id])) return true;
    }
    return false;
}

/* Which shard an undeclared piece is likely to be: that of the nearest piece that is the same fraction of its
 * whole. */
static int64_t likely_shard(const sc_placer *placer, const sc_piece *piece, int64_t shards) {
    size_t position = position_of(placer, piece);
    for (size_t away = 1; away < SC_NEIGHBOURS_ASKED; away++) {
        size_t at = away % 2 ? position - (away + 1) / 2 : position + away / 2;
        if (at >= placer->in_order.count || !is_placed_surely(placer->in_order.items[at])) continue;
        const sc_map *map = &placer->in_order.items[at]->map;
        int64_t size = sc_map_count(map, -1), first = map->items[0].at;
        if (map->count == 1 && size * shards == sc_whole_count(whole_at(placer, map->items[0].whole)))
            return first / map->items[0].columns % shards;
    }
    return piece->record->rank % shards;
}

/* Tries the piece as the whole itself, as its declared part, or as one of its shards. */
static bool try_whole(sc_placer *placer, sc_piece *piece, const sc_whole *whole) {
    const sc_parameter *parameter = piece->parameter;
    const sc_shape *shape = &whole->start.tensor.shape;
    if (sc_shape_count(&parameter->whole) == sc_whole_count(whole)) {
        sc_map map = sc_map_declared(placer->arena, whole->index, &parameter->whole, &parameter->start);
        if (!fits(placer, piece, &map)) return false;
        piece->map = map;
        piece->placement = SC_BY_STRUCTURE;
        return true;
    }
    int axis = sc_split_axis(&parameter->whole, shape);
    if (axis < 0 || sc_piece_declared(piece)) return false;
    int64_t size = parameter->whole.size[axis], shards = (shape->size[axis] + size - 1) / size;
    int64_t likely =
        sc_json_integer(sc_json_get(parameter->split, "index"), likely_shard(placer, piece, shards));
    for (int64_t tried = 0; tried < SC_MIN(shards, SC_MOST_SHARDS); tried++) {
        sc_map map = sc_map_shard(placer->arena, whole, &parameter->whole, (llabs(likely) + tried) % shards);
        if (!map.count || !fits(placer, piece, &map)) continue;
        piece->map = map;
        piece->placement = whole->constant || placer->any_values ? SC_BY_GUESS : SC_BY_STRUCTURE;
        return true;
    }
    return false;
}

static bool is_taken(const sc_placer *placer, int whole) {
    SC_EACH (sc_piece *const, other, &placer->in_order)
        if (sc_map_count(&(*other)->map, whole)) return true;
    return false;
}

/* The nearest free whole that fits, in the reference's order of calls, up to the next one that values placed.
 */
static bool try_beside(sc_placer *placer, sc_piece *piece, const sc_piece *placed, int direction,
                       bool same_size) {
    int index = placed ? placed->map.items[direction > 0 ? placed->map.count - 1 : 0].whole : -1;
    for (int passed = 0; passed < SC_MATRICES_PASSED;) {
        index += direction;
        if (index < 0 || (size_t)index >= placer->reference->wholes.count) return false;
        const sc_whole *whole = whole_at(placer, index);
        passed += !whole->constant && !sc_is_vector(&whole->start.tensor.shape);
        bool sized = (sc_whole_count(whole) == sc_shape_count(&piece->parameter->whole)) == same_size;
        if (sized && !is_taken(placer, index) && try_whole(placer, piece, whole)) return true;
    }
    return false;
}

bool sc_place_by_neighbours(sc_placer *placer, sc_piece *piece) {
    const sc_ids *named = namesakes(placer, piece);
    size_t position = position_of(placer, piece);
    const sc_piece *before = nearest_placed(placer, position, -1),
                   *after = nearest_placed(placer, position, 1);
    if (named->count <= 1 ||
        (!before && !after)) /* else renumbered stages share the name, and order must tell */
        SC_EACH (const int, index, named)
            if (!is_taken(placer, *index) && try_whole(placer, piece, whole_at(placer, *index))) return true;
    if (!piece->constant && !placer->any_values && sc_tensor_count(sc_piece_start(piece)) > SC_FEW_VALUES)
        return false;
    for (int same_size = 1; same_size >= 0; same_size--) {
        if (before && try_beside(placer, piece, before, 1, same_size)) return true;
        if (after && try_beside(placer, piece, after, -1, same_size)) return true;
    }
    SC_EACH (const sc_whole, whole,
             &placer->reference->wholes) /* any will do for steering; the gradient tells later */
        if (sc_whole_count(whole) == sc_shape_count(&piece->parameter->whole) &&
            !is_taken(placer, whole->index) && try_whole(placer, piece, whole))
            return true;
    return false;
}
