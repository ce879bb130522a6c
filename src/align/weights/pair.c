#include "align/weights/align.h"
#include "align/weights/pairing.h"

enum { MOST_FUSED = 3 }; /* Q, K and V */

size_t sc_unnumbered_length(const char *part) {
    size_t length = strcspn(part, "."), stem = sc_starts_with(part, "weight") ? strlen("weight")
                                               : sc_starts_with(part, "bias") ? strlen("bias")
                                                                              : 0;
    return stem + strspn(part + stem, "0123456789") == length ? stem : length;
}

uint64_t sc_name_role(const char *name) {
    uint64_t hash = 0;
    while (*name) {
        size_t length = strcspn(name, "."), stem = sc_unnumbered_length(name);
        if (stem) hash = sc_hash_pair(hash, sc_hash_bytes(name, stem));
        name += length + (name[length] == '.');
    }
    return hash;
}

static const sc_whole *whole_at(const sc_pairing *p, int index) { return &p->reference->wholes.items[index]; }
static const sc_shape *shape_of(const sc_whole *whole) { return &whole->start.tensor.shape; }
static bool is_matrix(const sc_piece *piece) {
    return !piece->constant && !sc_is_vector(&piece->parameter->whole);
}

#define EACH_PIECE(piece, layout)                                                                            \
    for (int rank = 0; rank < (layout)->trace->world; rank++)                                                \
        SC_EACH (sc_piece *, piece, &(layout)->ranks[rank])

static bool is_foreign(const sc_pairing *p, const sc_piece *piece) {
    uint64_t role = sc_name_role(piece->parameter->name);
    if (piece->placement != SC_BY_VALUE || piece->given || !sc_table_get(&p->roles, role)) return false;
    SC_EACH (const sc_block, block, &piece->map)
        if (sc_name_role(whole_at(p, block->whole)->name) == role) return false;
    return true;
}

/* A stream that is shifted runs off the end of one whole into the start of the next, or starts between
 * shards. */
static bool is_shifted(const sc_pairing *p, const sc_piece *piece) {
    if (!is_matrix(piece) || piece->given || piece->parameter->start.first >= 0) return false;
    for (size_t i = 1; i < piece->map.count; i++) {
        const sc_block *a = &piece->map.items[i - 1], *b = &piece->map.items[i];
        bool to_the_end = a->rows == 1 && a->at + a->columns == sc_whole_count(whole_at(p, a->whole));
        bool same_share = a->columns * sc_whole_count(whole_at(p, b->whole)) ==
                          b->rows * b->columns * sc_whole_count(whole_at(p, a->whole));
        if (a->whole != b->whole && to_the_end && b->at == 0 && !same_share) return true;
    }
    return false;
}

static bool is_complete(const sc_piece *piece) {
    return sc_map_count(&piece->map, -1) == sc_tensor_count(sc_piece_start(piece));
}

static void count_filled(sc_pairing *p) {
    sc_table seen = {0};
    for (size_t i = 0; i < p->reference->wholes.count; i++) p->fillings[i] = (sc_filling){0, -1};
    EACH_PIECE(piece, p->layout)
    SC_EACH (const sc_block, block, &(*piece)->map) {
        if (block > (*piece)->map.items && block[-1].whole == block->whole) continue;
        uint64_t key = sc_hash_pair((uint64_t)block->whole, sc_map_region(&(*piece)->map, block->whole));
        if (sc_table_add(p->arena, &seen, key))
            p->fillings[block->whole].filled += sc_map_count(&(*piece)->map, block->whole);
    }
}

/* Ranks with one seed draw the same experts. Where they number them as the reference does, that is another
 * start, and no slice that was loaded twice. */
static bool repeats_an_expert(const sc_pairing *p, const sc_piece *piece) {
    const char *name = piece->parameter->name;
    const sc_ids *namesakes = sc_wholes_named(p->reference, name);
    if (!piece->map.count || piece->given || !sc_names_an_expert(name) || namesakes->count != 1 ||
        p->fillings[namesakes->items[0]].filled)
        return false;
    EACH_PIECE(other, p->layout)
    if (sc_equal((*other)->parameter->name, whole_at(p, piece->map.items[0].whole)->name)) return true;
    return false;
}

/* One stream gives rows of one length the values of rows of another. `axes` is the product of their counts.
 */
static bool runs_across_rows(const sc_pairing *p, const sc_piece *piece, int axes) {
    const sc_shape *own = &sc_piece_start(piece)->shape;
    SC_EACH (const sc_block, b, &piece->map) {
        const sc_shape *theirs = shape_of(whole_at(p, b->whole));
        int64_t length = sc_shape_last(own), other = sc_shape_last(theirs);
        if (own->axes * theirs->axes == axes && length != other && b->at_column_stride == 1 &&
            b->columns > SC_MAX(length, other))
            return !piece->given;
    }
    return false;
}

/* Whether the values that matched did so because both runs start from the same weights. */
static bool start_from_same_weights(sc_pairing *p) {
    bool flawless = true, shifted = false, one_rank_matches = false;
    for (int rank = 0; rank < p->layout->trace->world; rank++) {
        int matrices = 0, matched = 0;
        SC_EACH (sc_piece *, piece, &p->layout->ranks[rank]) {
            if (!(*piece)->used || (*piece)->constant) continue;
            bool foreign = is_foreign(p, *piece);
            if (foreign && !p->layout->foreign) p->layout->foreign = *piece;
            /* A stack in one run, and a module for each expert in the other. */
            if (runs_across_rows(p, *piece, 2 * 3) && sc_names_an_expert((*piece)->parameter->name))
                return false;
            flawless &= is_complete(*piece);
            /* On a GPU, a small shard of columns that is drawn with its whole's seed is the whole's first
             * rows. */
            shifted = shifted || is_shifted(p, *piece) || repeats_an_expert(p, *piece) ||
                      runs_across_rows(p, *piece, 2 * 2);
            matrices += is_matrix(*piece);
            matched +=
                is_matrix(*piece) && (*piece)->map.count && (*piece)->placement == SC_BY_VALUE && !foreign;
        }
        one_rank_matches |= 2 * matched > matrices || matrices == 0;
    }
    SC_EACH (const sc_whole, whole, &p->reference->wholes)
        flawless &=
            !whole->used || whole->constant || p->fillings[whole->index].filled >= sc_whole_count(whole);
    return flawless || (one_rank_matches && !shifted && !p->layout->foreign);
}

/* The axis on which a piece could be a shard of a whole, padded or not; 0 for equal shapes, else -1. */
static int shard_axis(const sc_shape *part, const sc_shape *whole) {
    if (sc_shape_equal(part, whole)) return 0;
    int axis = sc_split_axis(part, whole);
    return axis >= 0 ? axis : sc_split_axis(whole, part);
}

bool sc_is_open(const sc_pairing *p, const sc_piece *piece, const sc_whole *whole) {
    const sc_filling *f = &p->fillings[whole->index];
    if (whole->constant || !whole->used || f->filled >= sc_whole_count(whole) ||
        f->last_rank == piece->record->rank)
        return false;
    return !sc_is_vector(shape_of(whole));
}

static bool could_hold(const sc_pairing *p, const sc_piece *piece, const sc_whole *whole) {
    return sc_is_open(p, piece, whole) && shard_axis(&piece->parameter->whole, shape_of(whole)) >= 0;
}

static const sc_whole *by_name_or_role(const sc_pairing *p, const sc_piece *piece) {
    SC_EACH (const int, index, sc_wholes_named(p->reference, piece->parameter->name))
        if (could_hold(p, piece, whole_at(p, *index))) return whole_at(p, *index);
    const sc_ids *alike = sc_table_get(&p->roles, sc_name_role(piece->parameter->name));
    for (size_t i = 0; alike && i < alike->count; i++)
        if (could_hold(p, piece, whole_at(p, alike->items[i]))) return whole_at(p, alike->items[i]);
    return NULL;
}

/* Adds lines of the whole along `axis` as the piece's lines from `own` on. Lines past the whole's end are
 * padding. */
static void add_lines(sc_pairing *p, sc_piece *piece, const sc_whole *whole, int axis, int64_t own,
                      int64_t first, int64_t count) {
    const sc_shape *part = &sc_piece_start(piece)->shape;
    sc_map lines = sc_map_slice(p->arena, whole->index, shape_of(whole), axis, first,
                                SC_MIN(count, shape_of(whole)->size[axis] - first));
    if (!lines.count) return;
    sc_block block = lines.items[0], mine = sc_map_slice(p->arena, 0, part, axis, own, count).items[0];
    block.first = mine.at;
    block.row_stride = mine.at_row_stride;
    SC_PUSH(p->arena, &piece->map, block);
    p->fillings[whole->index].filled += block.rows * block.columns;
    p->fillings[whole->index].last_rank = piece->record->rank;
}

static int64_t lines_filled(const sc_pairing *p, const sc_whole *whole, int axis) {
    return p->fillings[whole->index].filled / (sc_whole_count(whole) / shape_of(whole)->size[axis]);
}

static const sc_whole *matrix_beside(const sc_pairing *p, const sc_whole *whole, int direction) {
    for (int i = whole->index + direction; i >= 0 && (size_t)i < p->reference->wholes.count; i += direction)
        if (shape_of(whole_at(p, i))->axes == 2) return whole_at(p, i);
    return NULL;
}

static size_t parent_length(const char *name) {
    size_t length = strlen(name);
    for (int dots = 0; length > 0 && dots < 2;) dots += name[--length] == '.';
    return length;
}

/* Whether `axis` takes the features that a sibling made. By shapes alone, such a down projection before a
 * fused weight would pass for a fused one, transposed. */
static bool takes_features(const sc_pairing *p, const sc_whole *whole, int axis) {
    const sc_whole *before = matrix_beside(p, whole, -1);
    size_t parent = parent_length(whole->name);
    if (!before || !before->index || parent_length(before->name) != parent ||
        strncmp(before->name, whole->name, parent) != 0)
        return false;
    int64_t made = shape_of(before)->size[1 - axis], taken = shape_of(whole)->size[axis];
    return shape_of(before)->size[axis] == shape_of(whole)->size[1 - axis] &&
           (made == taken || made == 2 * taken);
}

/* A weight that makes more features than the next one takes is fused. Gives the lengths of its parts. */
static int fused_parts(const sc_pairing *p, sc_piece *piece, const sc_whole *whole, int axis,
                       int64_t parts[MOST_FUSED]) {
    const sc_whole *next = matrix_beside(p, whole, 1);
    parts[0] = shape_of(whole)->size[axis];
    if (!next || shape_of(whole)->axes != 2) return 1;
    int64_t made = parts[0], width = shape_of(whole)->size[1 - axis], taken = shape_of(next)->size[1 - axis];
    if (shape_of(next)->size[axis] != width || made <= taken || made > 3 * taken || (made - taken) % 2 ||
        whole->index == 0 || takes_features(p, whole, axis))
        return 1;
    bool gated = made == 2 * taken && taken != width;
    int64_t stride = sc_json_integer(sc_json_get(piece->parameter->split, "stride"), 0);
    piece->ambiguous |= SC_AMBIGUOUS_FUSION;
    if ((stride == 1) != ((p->fusions & (gated ? SC_OTHER_GATE_SPLIT : SC_OTHER_QKV_SPLIT)) != 0)) return 1;
    parts[0] = taken;
    parts[1] = parts[2] = gated ? taken : (made - taken) / 2;
    return gated ? 2 : 3;
}

static void take_shard(sc_pairing *p, sc_piece *piece, const sc_whole *whole) {
    const sc_parameter *parameter = piece->parameter;
    if (sc_piece_declared(piece)) {
        if (!sc_shape_equal(&parameter->whole, shape_of(whole))) return;
        piece->map = sc_map_declared(p->arena, whole->index, &parameter->whole, &parameter->start);
        p->fillings[whole->index] = (sc_filling){
            p->fillings[whole->index].filled + sc_map_count(&piece->map, -1), piece->record->rank};
        return;
    }
    int axis = shard_axis(&parameter->whole, shape_of(whole));
    int64_t size = parameter->whole.size[axis], length = shape_of(whole)->size[axis],
            filled = lines_filled(p, whole, axis), parts[MOST_FUSED] = {length};
    int count = size < length ? fused_parts(p, piece, whole, axis, parts) : 1;
    for (int i = 0; i < count; i++)
        if (parts[i] * size % length) count = 0;
    if (count < 2) add_lines(p, piece, whole, axis, 0, filled, size);
    for (int64_t i = 0, start = 0; count > 1 && i < count; start += parts[i++])
        add_lines(p, piece, whole, axis, start * size / length, start + filled * parts[i] / length,
                  parts[i] * size / length);
}

/* A fused piece against separate wholes: `count` open ones in a row, each cut into `shards`. */
static bool take_fused(sc_pairing *p, sc_piece *piece, const sc_whole *const *open, int count,
                       int64_t shards) {
    const sc_shape *part = &sc_piece_start(piece)->shape;
    for (int axis = 0; axis < 2 && part->axes == 2 && !sc_piece_declared(piece); axis++) {
        int64_t total = 0;
        for (int i = 0; i < count && total >= 0; i++) {
            const sc_shape *shape = shape_of(open[i]);
            bool fits = shape->axes == 2 && shape->size[1 - axis] == part->size[1 - axis] &&
                        shape->size[axis] % shards == 0;
            total = fits ? total + shape->size[axis] / shards : -1;
        }
        if (total != part->size[axis]) continue;
        for (int64_t i = 0, own = 0; i < count; own += shape_of(open[i++])->size[axis] / shards)
            add_lines(p, piece, open[i], axis, own, lines_filled(p, open[i], axis),
                      shape_of(open[i])->size[axis] / shards);
        return true;
    }
    return false;
}

static void pair_by_order(sc_pairing *p, sc_piece *piece) {
    const sc_whole *open[SC_LOOK_AHEAD];
    int count = 0;
    SC_EACH (const sc_whole, whole, &p->reference->wholes)
        if (count < SC_LOOK_AHEAD && sc_is_open(p, piece, whole)) open[count++] = whole;
    int64_t size = sc_shape_count(&piece->parameter->whole);
    const int64_t cuts[] = {p->shards, 1};
    for (size_t cut = 0; cut < SC_COUNT(cuts) && count && !piece->map.count; cut++) {
        if (could_hold(p, piece, open[0]) && sc_whole_count(open[0]) == size * cuts[cut])
            take_shard(p, piece, open[0]);
        for (int fused = 2; fused <= SC_MIN(count, MOST_FUSED) && !piece->map.count; fused++)
            take_fused(p, piece, open, fused, cuts[cut]);
    }
    for (int i = 0; i < count && !piece->map.count; i++)
        if (could_hold(p, piece, open[i])) take_shard(p, piece, open[i]);
    piece->ambiguous |= SC_AMBIGUOUS_ORDER;
}

static uint64_t name_key(const sc_piece *piece) {
    SC_SCRATCH(scratch);
    sc_map declared = sc_map_declared(scratch, 0, &piece->parameter->whole, &piece->parameter->start);
    return sc_hash_pair(sc_hash_string(piece->parameter->name), sc_map_region(&declared, 0));
}

/* A shard of a table that is already full lies past its end. */
static bool take_as_padding(const sc_pairing *p, sc_piece *piece) {
    const sc_piece *shard = sc_table_get(&p->by_name, name_key(piece));
    if (!shard || sc_piece_declared(piece)) return false;
    const sc_whole *whole = whole_at(p, shard->map.items[0].whole);
    bool is_shard = sc_tensor_count(sc_piece_start(piece)) < sc_whole_count(whole) ||
                    sc_json_integer(sc_json_get(piece->parameter->split, "index"), 0) > 0;
    if (!whole->table || !is_shard || p->fillings[whole->index].filled < sc_whole_count(whole)) return false;
    piece->placement = SC_BY_SHAPE;
    piece->padding_of = 1 + whole->index;
    return true;
}

/* A reference that is itself split has several wholes of one name, which a larger piece spans. */
static void take_further_shards(sc_pairing *p, sc_piece *piece, const sc_whole *first) {
    int axis = sc_split_axis(shape_of(first), &piece->parameter->whole);
    int64_t own = axis < 0 ? 0 : shape_of(first)->size[axis];
    SC_EACH (const int, index, sc_wholes_named(p->reference, first->name)) {
        const sc_whole *whole = whole_at(p, *index);
        if (axis < 0 || sc_piece_declared(piece) || own >= piece->parameter->whole.size[axis] ||
            !sc_is_open(p, piece, whole) || !sc_shape_equal(shape_of(whole), shape_of(first)))
            continue;
        add_lines(p, piece, whole, axis, own, 0, piece->parameter->whole.size[axis] - own);
        own += shape_of(whole)->size[axis];
        if (axis == 0 && !whole->table) piece->ambiguous |= SC_AMBIGUOUS_ORDER;
    }
}

void sc_settle(sc_pairing *p, sc_piece *piece, uint64_t values) {
    SC_EACH (const sc_block, block, &piece->map) p->fillings[block->whole].last_rank = piece->record->rank;
    if (!piece->map.count) return;
    piece->placement = SC_BY_SHAPE;
    sc_table_put(p->arena, &p->by_values, values, piece);
    sc_table_put(p->arena, &p->by_name, name_key(piece), piece);
}

/* Equal values make no copy of a layer or expert with another number, if the reference has both. */
static bool has_own_number(const sc_pairing *p, const char *name, const char *other) {
    return !sc_equal(name, other) && sc_name_role(name) == sc_name_role(other) &&
           sc_wholes_named(p->reference, name)->count;
}

static void pair_without_name(sc_pairing *p, sc_piece *piece) {
    p->placer->any_values = true;
    bool is_stack_of_biases = sc_place_after_matrix(p->placer, piece);
    p->placer->any_values = false;
    if (!is_stack_of_biases) sc_pair_stacked(p, piece);
    if (!piece->map.count) pair_by_order(p, piece);
}

static void pair_matrix(sc_pairing *p, sc_piece *piece) {
    uint64_t values = sc_start_hash(&piece->parameter->start);
    const sc_piece *copy = sc_table_get(&p->by_values, values);
    for (int repeat = 0; copy && repeat < piece->parameter->id;
         repeat++) { /* layers that were copied within a rank */
        const sc_piece *earlier = p->layout->ranks[piece->record->rank].items[repeat];
        if (earlier->map.items == copy->map.items)
            copy = sc_table_get(&p->by_values, values = sc_mix(values));
    }
    if (copy && has_own_number(p, piece->parameter->name, copy->parameter->name))
        copy = sc_table_get(&p->by_values,
                            values = sc_hash_pair(values, sc_hash_string(piece->parameter->name)));
    const sc_whole *whole = copy ? NULL : by_name_or_role(p, piece);
    bool known_role = sc_table_get(&p->roles, sc_name_role(piece->parameter->name));
    if (whole)
        take_shard(p, piece, whole);
    else if (!copy && !known_role)
        pair_without_name(p, piece);
    if (whole && !sc_equal(whole->name, piece->parameter->name)) piece->ambiguous |= SC_AMBIGUOUS_ORDER;
    if (whole && piece->map.count) take_further_shards(p, piece, whole);
    if (!copy && !piece->map.count && take_as_padding(p, piece)) return;
    /* Nothing is left for it: a replica of its namesake, with other values. */
    if (!copy && !piece->map.count) copy = sc_table_get(&p->by_name, name_key(piece));
    if (copy) piece->map = copy->map;
    if (copy) piece->ambiguous = copy->ambiguous;
    sc_settle(p, piece, values);
}

/* How many ranks hold different values under one name and shape, unless a namesake's size says. */
static int64_t usual_shards(const sc_pairing *p) {
    SC_EACH (sc_piece *const, piece, &p->layout->ranks[0])
        SC_EACH (const int, index, sc_wholes_named(p->reference, (*piece)->parameter->name)) {
            int64_t whole = sc_whole_count(whole_at(p, *index)),
                    own = sc_shape_count(&(*piece)->parameter->whole);
            if (own && whole > own && whole % own == 0) return whole / own;
        }
    return SC_MAX(p->layout->trace->world / p->reference->layout.trace->world, 1);
}

static void unplace(sc_piece *piece) {
    if (piece->given) return;
    *piece = (sc_piece){
        piece->record,         piece->parameter,    .constant = piece->constant, .module = piece->module,
        .order = piece->order, .used = piece->used, .tensors = piece->tensors};
}

/* Constants were placed beside the few matrices that values found, such as a later stage's tied table. */
static void unplace_constants(const sc_pieces *pieces) {
    SC_EACH (sc_piece *const, piece, pieces)
        if ((*piece)->constant && sc_is_vector(&(*piece)->parameter->whole)) unplace(*piece);
}

void sc_pair_the_rest(sc_placer *placer, sc_layout *layout, unsigned fusions) {
    sc_pairing p = {.arena = placer->arena,
                    .placer = placer,
                    .reference = placer->reference,
                    .layout = layout,
                    .fusions = fusions,
                    .fillings = SC_NEW(placer->arena, sc_filling, placer->reference->wholes.count)};
    SC_EACH (const sc_whole, whole, &p.reference->wholes) {
        sc_ids *alike = SC_TABLE_ITEM(p.arena, &p.roles, sc_name_role(whole->name), sc_ids);
        SC_PUSH(p.arena, alike, whole->index);
    }
    count_filled(&p);
    bool same_start = !(fusions & SC_IGNORE_VALUES) && start_from_same_weights(&p), any_open = false;
    EACH_PIECE(piece, layout) {
        if (!same_start) unplace(*piece);
        any_open |= (*piece)->used && (*piece)->placement == SC_UNPLACED && !is_complete(*piece);
    }
    if (!any_open) return;
    EACH_PIECE(piece, layout)
    if ((*piece)->map.count && is_matrix(*piece)) sc_table_put(p.arena, &p.by_name, name_key(*piece), *piece);
    if (!same_start) layout->foreign = NULL;
    count_filled(&p);
    p.shards = usual_shards(&p);
    for (int rank = 0; rank < layout->trace->world; rank++) {
        sc_pieces in_order = sc_pieces_in_order(p.arena, &layout->ranks[rank]);
        placer->by_id = layout->ranks[rank];
        placer->in_order = in_order;
        bool paired = false;
        SC_EACH (sc_piece *, piece, &in_order) {
            if (!(*piece)->used || (*piece)->placement != SC_UNPLACED) continue;
            if (is_matrix(*piece))
                pair_matrix(&p, *piece);
            else if ((*piece)->parameter->whole.axes == 2)
                take_as_padding(&p, *piece);
            paired |= (*piece)->placement == SC_BY_SHAPE;
        }
        if (paired) unplace_constants(&in_order);
        sc_place_rest(placer, &layout->ranks[rank]);
        placer->any_values = true;
        sc_place_rest(placer, &layout->ranks[rank]);
        placer->any_values = false;
    }
}
