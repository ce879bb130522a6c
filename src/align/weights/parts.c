/* The values that pieces recorded, and putting them together. */
#include "align/weights/sketch.h"

/* The gradient that another rank recorded for the parameter of this name. */
static const sc_entry *counterpart(const sc_layout *layout, const sc_piece *piece, const sc_entry *own,
                                   int64_t rank) {
    if (rank < 0 || rank >= layout->trace->world) return NULL;
    const sc_pieces *others = &layout->ranks[rank];
    for (size_t i = 0; i < others->count; i++) {
        const sc_piece *other = others->items[((size_t)piece->parameter->id + i) % others->count];
        if (!sc_equal(other->parameter->name, piece->parameter->name) ||
            !sc_shape_equal(&other->parameter->whole, &piece->parameter->whole))
            continue;
        SC_EACH (const sc_entry *const, entry, &other->tensors)
            if ((*entry)->moment == own->moment && (*entry)->step == own->step) return *entry;
    }
    return NULL;
}

static sc_values summed(sc_arena *scratch, const sc_layout *layout, const sc_piece *piece,
                        const sc_entry *entry) {
    if (!entry->partial || entry->partial->count < 2) return sc_entry_values(entry);
    sc_tensor sum =
        sc_tensor_new(scratch, entry->tensor->dtype == SC_F64 ? SC_F64 : SC_F32, &entry->tensor->shape);
    SC_JSON_EACH (rank, entry->partial) {
        const sc_entry *term = counterpart(layout, piece, entry, sc_json_integer(rank, -1));
        if (term && sc_tensor_count(term->tensor) == sc_tensor_count(&sum)) sc_tensor_add(&sum, term->tensor);
    }
    return (sc_values){sum, 1, false};
}

/* A gradient that is sharded otherwise than its parameter, brought to the parameter's own region. */
static sc_values resharded(sc_arena *scratch, const sc_layout *layout, const sc_piece *piece,
                           const sc_entry *entry) {
    const sc_parameter *parameter = piece->parameter;
    sc_dtype dtype = entry->tensor->dtype == SC_F64 ? SC_F64 : SC_F32;
    sc_tensor whole = sc_tensor_new(scratch, dtype, &parameter->whole),
              own = sc_tensor_new(scratch, dtype, &parameter->start.tensor->shape);
    int world = layout->trace->world,
        others = sc_tensor_count(entry->tensor) == sc_tensor_count(&whole) ? 0 : world - 1;
    for (int away = others; away >= 0; away--) { /* this rank's own goes on top */
        const sc_entry *term = away ? counterpart(layout, piece, entry, (entry->rank + away) % world) : entry;
        if (!term || !term->ranges) continue;
        sc_map map = sc_map_declared(scratch, 0, &parameter->whole, term);
        sc_values values = summed(scratch, layout, piece, term);
        sc_map_scatter(&map, 0, &values.tensor, &whole);
    }
    sc_map map = sc_map_declared(scratch, 0, &parameter->whole, &parameter->start);
    sc_map_gather(&map, 0, &whole, &own);
    return (sc_values){own, 1, false};
}

void sc_piece_parts(sc_arena *scratch, const sc_layout *layout, const sc_piece *piece, sc_moment moment,
                    int step, sc_parts *out) {
    if (moment == SC_AT_START) {
        SC_PUSH(scratch, out,
                (sc_part){piece, &piece->parameter->start, sc_entry_values(&piece->parameter->start),
                          piece->map});
        return;
    }
    size_t before = out->count;
    SC_EACH (const sc_entry *const, listed, &piece->tensors) {
        const sc_entry *entry = *listed;
        if (entry->step > step) break;
        if (entry->moment != moment || entry->step != step) continue;
        sc_part part = {piece, entry,
                        entry->ranges ? resharded(scratch, layout, piece, entry)
                                      : summed(scratch, layout, piece, entry),
                        piece->map};
        if (entry->first >= 0 && !entry->ranges)
            part.map = sc_map_clip(scratch, &piece->map, entry->first, sc_tensor_count(entry->tensor));
        else
            out->count = before; /* a later reading of the whole piece replaces an earlier one */
        if (moment == SC_AT_GRAD)
            part.values.scale = 1 / (entry->scale * piece->record->steps.items[step - 1].loss_factor);
        SC_PUSH(scratch, out, part);
    }
}

sc_parts sc_whole_parts(sc_arena *scratch, const sc_layout *layout, int whole, sc_moment moment, int step) {
    sc_parts parts = {0};
    SC_EACH (sc_piece *const, piece, &layout->by_whole[whole])
        sc_piece_parts(scratch, layout, *piece, moment, step, &parts);
    size_t kept = 0;
    SC_EACH (const sc_part, part, &parts)
        if (sc_map_count(&part->map, whole)) parts.items[kept++] = *part;
    parts.count = kept;
    bool sketched = layout->wholes[whole].sketched;
    SC_EACH (const sc_part, part, &parts) sketched |= part->entry->absent;
    return sketched && moment != SC_AT_START ? sc_sketch_copies(scratch, &parts, &layout->wholes[whole])
                                             : parts;
}

static bool is_identity(const sc_part *part, int64_t count) {
    const sc_block *block = part->map.items;
    return part->map.count == 1 && block->rows == 1 && block->columns == count && block->first == 0 &&
           block->at_column_stride == 1 && sc_tensor_count(&part->values.tensor) == count;
}

bool sc_parts_join(sc_arena *scratch, const sc_parts *parts, int whole, const sc_shape *shape,
                   sc_values *out) {
    if (!parts->count) return false;
    *out = parts->items[0].values;
    out->tensor.shape = *shape;
    if (is_identity(&parts->items[0], sc_shape_count(shape))) return true;
    out->tensor = sc_tensor_new(scratch, out->tensor.dtype, shape);
    out->mapped = false;
    for (size_t i = parts->count; i-- > 0;) {
        const sc_values *values = &parts->items[i].values;
        sc_map_scatter(&parts->items[i].map, whole, &values->tensor, &out->tensor);
        if (values->mapped) sc_tensor_release(&values->tensor);
    }
    return true;
}

bool sc_whole_values(sc_arena *scratch, const sc_reference *reference, int whole, sc_moment moment, int step,
                     sc_values *out) {
    const sc_values *start = &reference->wholes.items[whole].start;
    *out = *start;
    if (moment == SC_AT_START) return true;
    sc_parts parts = sc_whole_parts(scratch, &reference->layout, whole, moment, step);
    return sc_parts_join(scratch, &parts, whole, &start->tensor.shape, out);
}

static int64_t mark_run(uint8_t *mask, int64_t at, int64_t stride, int64_t count) {
    int64_t added = 0;
    for (int64_t i = 0; i < count;) {
        int64_t place = at + i * stride;
        bool whole_byte = stride == 1 && place % 8 == 0 && i + 8 <= count;
        unsigned bits = whole_byte ? 0xffU : 1U << (place % 8);
        added += mask[place / 8] ? __builtin_popcount(bits & ~(unsigned)mask[place / 8]) : 1 + 7 * whole_byte;
        mask[place / 8] |= (uint8_t)bits;
        i += whole_byte ? 8 : 1;
    }
    return added;
}

int64_t sc_parts_cover(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole,
                       const uint8_t **mask) {
    if (!mask && parts->count && is_identity(parts->items, sc_whole_count(whole)))
        return sc_whole_count(whole);
    uint8_t *bits = sc_alloc(scratch, (size_t)sc_whole_count(whole) / 8 + 1, 1);
    int64_t covered = 0;
    for (size_t i = 0; i < parts->count && covered < sc_whole_count(whole); i++)
        SC_EACH (const sc_block, block, &parts->items[i].map)
            for (int64_t row = 0; block->whole == whole->index && row < block->rows; row++)
                covered += mark_run(bits, block->at + row * block->at_row_stride, block->at_column_stride,
                                    block->columns);
    if (mask) *mask = bits;
    return covered;
}
