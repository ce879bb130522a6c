/* Finds the whole parameters of a reference that may itself be parallel. */
#include "align/weights/layout.h"
#include "trace/sketches.h"

typedef struct {
    sc_arena *arena;
    sc_reference *reference;
    sc_table variants; /* a region's key to the different pieces seen there (sc_pieces) */
    sc_table families; /* a declared tensor's key to its wholes, one for each variant (sc_ids) */
} builder;

static uint64_t shape_hash(const sc_shape *shape) {
    return sc_hash_bytes(shape->size, (size_t)shape->axes * sizeof *shape->size);
}

uint64_t sc_start_hash(const sc_entry *start) {
    return sc_hash_pair(start->hash, shape_hash(&start->tensor->shape));
}

static const sc_entry *first_gradient(const sc_piece *piece) {
    SC_EACH (const sc_entry *const, entry, &piece->tensors)
        if ((*entry)->moment == SC_AT_GRAD)
            return (*entry)->first < 0 && !(*entry)->partial && !(*entry)->ranges ? *entry : NULL;
    return NULL;
}

/* Equal values do not make copies: shards of a zero bias are equal too. Their gradients tell. */
static bool are_copies(const sc_piece *a, const sc_piece *b) {
    if (a->record == b->record || a->parameter->start.hash != b->parameter->start.hash) return false;
    const sc_entry *x = first_gradient(a), *y = first_gradient(b);
    bool same_name = sc_equal(a->parameter->name, b->parameter->name);
    if (!x || !y || (a->constant && !same_name)) return same_name;
    if (x->hash == y->hash) return true;
    sc_values first = sc_entry_values(x), second = sc_entry_values(y);
    sc_diff diff = sc_values_measure(&first, &second);
    return sc_diff_error(&diff) < SC_COPY_ERROR;
}

static int new_whole(builder *b, const sc_piece *piece) {
    int index = (int)b->reference->wholes.count;
    SC_PUSH(b->arena, &b->reference->wholes,
            (sc_whole){.index = index, .name = piece->parameter->name, .first = piece});
    return index;
}

static int whole_of(builder *b, sc_piece *piece) {
    const sc_parameter *parameter = piece->parameter;
    uint64_t family = sc_start_hash(&parameter->start), region = 0;
    if (sc_piece_declared(piece) || piece->constant)
        family = sc_hash_pair(sc_hash_string(parameter->name), shape_hash(&parameter->whole));
    if (sc_piece_declared(piece)) region = sc_map_region(&piece->map, 0);
    sc_pieces *variants = SC_TABLE_ITEM(b->arena, &b->variants, sc_hash_pair(family, region), sc_pieces);
    sc_ids *wholes = SC_TABLE_ITEM(b->arena, &b->families, family, sc_ids);
    size_t variant = 0;
    while (variant < variants->count && !are_copies(variants->items[variant], piece)) variant++;
    if (variant == variants->count) SC_PUSH(b->arena, variants, piece);
    if (variant == wholes->count) SC_PUSH(b->arena, wholes, new_whole(b, piece));
    return wholes->items[variant];
}

/* It needs no values, so it is the same whether the reference kept them or their outline. */
static uint64_t hash_of_parts(const sc_parts *parts, int whole) {
    SC_SCRATCH(scratch);
    sc_table seen = {0};
    uint64_t hash = 0;
    SC_EACH (const sc_part, part, parts) {
        uint64_t region = sc_map_region(&part->map, whole);
        if (sc_table_add(scratch, &seen, region)) hash += sc_hash_pair(region, part->entry->hash);
    }
    return hash;
}

static void join_start(sc_arena *arena, const sc_parts *parts, sc_whole *whole) {
    const sc_parameter *first = whole->first->parameter;
    sc_tensor all = {NULL, first->start.tensor->dtype, first->whole};
    sc_entry joined = {&all, first->start.hash};
    bool in_one = sc_tensor_count(first->start.tensor) == sc_tensor_count(&all);
    if (whole->outlined) {
        all.data = in_one && first->start.absent ? first->start.tensor->data
                                                 : sc_zeros(arena, sc_tensor_bytes(&all));
        whole->start = (sc_values){all, 1, true};
    } else {
        sc_parts_join(arena, parts, whole->index, &first->whole, &whole->start);
        whole->constant = whole->start.mapped ? whole->first->constant : sc_is_constant(&whole->start.tensor);
    }
    if (whole->sketched && !in_one)
        joined.hash = hash_of_parts(parts, whole->index);
    else if (!whole->start.mapped)
        joined.hash = sc_trace_hash(&whole->start.tensor, false);
    whole->hash = sc_start_hash(&joined);
}

static void finish_whole(sc_arena *arena, sc_reference *reference, sc_whole *whole) {
    sc_parts parts = sc_whole_parts(arena, &reference->layout, whole->index, SC_AT_START, 0);
    SC_EACH (const sc_part, part, &parts) {
        whole->stirred |= part->piece->parameter->stirred;
        whole->used |= part->piece->used;
        whole->sketched |= part->piece->parameter->sketched;
        whole->outlined |= part->piece->parameter->outline != NULL;
    }
    whole->read = SC_NEW(arena, struct sc_read, 1);
    join_start(arena, &parts, whole);
    sc_ids *named = SC_TABLE_ITEM(arena, &reference->by_name, sc_hash_string(whole->name), sc_ids);
    sc_ids *alike = SC_TABLE_ITEM(arena, &reference->by_hash, whole->hash, sc_ids);
    SC_PUSH(arena, named, whole->index);
    SC_PUSH(arena, alike, whole->index);
}

static void mark_tables(sc_reference *reference) {
    const sc_whole *tables[3] = {NULL, NULL, NULL};
    SC_EACH (const sc_whole, whole, &reference->wholes) {
        if (whole->start.tensor.shape.axes != 2 || !whole->used) continue;
        if (!tables[0]) tables[0] = whole;
        if (!tables[1] || sc_whole_count(whole) > sc_whole_count(tables[1])) tables[1] = whole;
        tables[2] = whole;
    }
    for (size_t i = 0; tables[0] && i < SC_COUNT(tables); i++)
        SC_EACH (const int, index, sc_wholes_named(reference, tables[i]->name))
            reference->wholes.items[*index].table = true;
}

sc_reference *sc_reference_build(sc_arena *arena, const sc_trace *trace) {
    builder b = {.arena = arena, .reference = SC_NEW(arena, sc_reference, 1)};
    sc_reference *reference = b.reference;
    reference->arena = arena;
    reference->layout = sc_layout_new(arena, trace);
    for (int rank = 0; rank < trace->world; rank++) {
        sc_pieces pieces = sc_pieces_in_order(arena, &reference->layout.ranks[rank]);
        SC_EACH (sc_piece *, listed, &pieces) {
            sc_piece *piece = *listed;
            piece->placement = SC_BY_VALUE;
            piece->map = sc_map_declared(arena, 0, &piece->parameter->whole, &piece->parameter->start);
            int whole = piece->map.count ? whole_of(&b, piece) : 0;
            SC_EACH (sc_block, block, &piece->map) block->whole = whole;
        }
    }
    sc_layout_index(arena, &reference->layout, reference);
    SC_EACH (sc_whole, whole, &reference->wholes) finish_whole(arena, reference, whole);
    mark_tables(reference);
    return reference;
}

static const sc_ids *ids_at(const sc_table *table, uint64_t key) {
    static const sc_ids none;
    const sc_ids *ids = sc_table_get(table, key);
    return ids ? ids : &none;
}

const sc_ids *sc_wholes_named(const sc_reference *reference, const char *name) {
    return ids_at(&reference->by_name, sc_hash_string(name));
}

const sc_ids *sc_wholes_like(const sc_reference *reference, uint64_t hash) {
    return ids_at(&reference->by_hash, hash);
}

bool sc_block_is_inside(const sc_reference *reference, const sc_block *b, int64_t count) {
    if (b->whole < 0 || (size_t)b->whole >= reference->wholes.count) return false;
    if (b->rows < 1 || b->columns < 1 || b->first < 0 || b->row_stride < 1 || b->at < 0 ||
        b->at_row_stride < 0 || b->at_column_stride < 0)
        return false;
    double rows = (double)b->rows - 1, columns = (double)b->columns - 1; /* so that nothing overflows */
    return (double)b->first + rows * (double)b->row_stride + columns < (double)count &&
           (double)b->at + rows * (double)b->at_row_stride + columns * (double)b->at_column_stride <
               (double)sc_whole_count(&reference->wholes.items[b->whole]);
}
