/* A run's pieces. */
#include "align/weights/layout.h"

#include <stdlib.h>

bool sc_is_constant(const sc_tensor *tensor) {
    int64_t count = sc_tensor_count(tensor);
    if (count == 0) return true;
    double first = sc_tensor_at(tensor, 0);
    if (count == 1) return first == 0 || first == 1;
    for (int64_t i = 1; i < count; i++)
        if (sc_tensor_at(tensor, i) != first) return false;
    return true;
}

/* A module that is never called itself, as inside compiled code, keeps its place after its predecessor. */
static void order_by_calls(sc_arena *arena, const sc_trace *trace, const sc_record *record,
                           sc_pieces *pieces) {
    int *first_call = SC_NEW(arena, int, record->modules.count), calls = 0;
    SC_EACH (const sc_step, step, &record->steps)
        SC_EACH (const sc_entry, entry, &step->entries) {
            bool counts = entry->moment == SC_AT_FORWARD &&
                          (record->passes.items[entry->pass].training || trace->steps == 0);
            if (counts && !first_call[entry->module]) first_call[entry->module] = ++calls;
        }
    SC_EACH (const sc_module, module, &record->modules) {
        bool inside_a_call = first_call[module->id] != 0;
        for (int up = module->parent; up >= 0 && !inside_a_call; up = record->modules.items[up].parent)
            inside_a_call = first_call[up] != 0;
        SC_EACH (const int, id, &module->parameters) {
            if (!pieces->items || (size_t)*id >= pieces->count) continue;
            sc_piece *piece = pieces->items[*id];
            int call = first_call[module->id];
            if (piece->module < 0 || (call && (!piece->order || call < piece->order))) {
                piece->module = module->id;
                piece->order = call;
            }
            piece->used |= inside_a_call;
        }
    }
    for (size_t i = 1; i < pieces->count; i++)
        if (!pieces->items[i]->order) pieces->items[i]->order = pieces->items[i - 1]->order;
}

sc_pieces sc_pieces_of(sc_arena *arena, const sc_trace *trace, const sc_record *record) {
    sc_pieces pieces = {SC_NEW(arena, sc_piece *, record->parameters.count), 0, record->parameters.count};
    SC_EACH (const sc_parameter, parameter, &record->parameters) {
        sc_piece *piece = SC_NEW(arena, sc_piece, 1);
        const sc_tensor *start = parameter->start.tensor;
        *piece = (sc_piece){.record = record,
                            .parameter = parameter,
                            .constant = !parameter->start.absent && sc_is_constant(start),
                            .module = -1};
        if (!parameter->start.absent) sc_tensor_release(start);
        SC_PUSH(arena, &pieces, piece);
    }
    order_by_calls(arena, trace, record, &pieces);
    SC_EACH (const sc_step, step, &record->steps)
        SC_EACH (const sc_entry, entry, &step->entries) {
            if ((entry->moment != SC_AT_WEIGHT && entry->moment != SC_AT_GRAD &&
                 entry->moment != SC_AT_BANDS) ||
                (size_t)entry->parameter >= pieces.count)
                continue;
            SC_PUSH(arena, &pieces.items[entry->parameter]->tensors, entry);
            pieces.items[entry->parameter]->used |= entry->moment == SC_AT_GRAD;
        }
    return pieces;
}

static int by_order(const void *a, const void *b) {
    const sc_piece *x = *(sc_piece *const *)a, *y = *(sc_piece *const *)b;
    return x->order != y->order ? x->order - y->order : x->parameter->id - y->parameter->id;
}

sc_pieces sc_pieces_in_order(sc_arena *arena, const sc_pieces *pieces) {
    sc_pieces sorted = {SC_COPY(arena, pieces->items, pieces->count), pieces->count};
    if (sorted.count) qsort((void *)sorted.items, sorted.count, sizeof(sc_piece *), by_order);
    return sorted;
}

sc_layout sc_layout_new(sc_arena *arena, const sc_trace *trace) {
    sc_layout layout = {.trace = trace, .ranks = SC_NEW(arena, sc_pieces, trace->world)};
    for (int rank = 0; rank < trace->world; rank++) {
        layout.ranks[rank] = sc_pieces_of(arena, trace, &trace->ranks[rank]);
        sc_record_release(&trace->ranks[rank]);
    }
    return layout;
}

void sc_layout_index(sc_arena *arena, sc_layout *layout, const sc_reference *reference) {
    layout->wholes = reference->wholes.items;
    layout->by_whole = SC_NEW(arena, sc_pieces, reference->wholes.count);
    for (int rank = 0; rank < layout->trace->world; rank++)
        SC_EACH (sc_piece *, piece, &layout->ranks[rank])
            SC_EACH (const sc_block, block, &(*piece)->map) {
                sc_pieces *list = &layout->by_whole[block->whole];
                if (!list->count || list->items[list->count - 1] != *piece) SC_PUSH(arena, list, *piece);
            }
}

bool sc_layout_copy(sc_arena *arena, const sc_reference *reference, const sc_layout *layout,
                    const sc_trace *trace, sc_layout *out) {
    if (trace->world != layout->trace->world) return false;
    *out = sc_layout_new(arena, trace);
    for (int rank = 0; rank < trace->world; rank++) {
        const sc_pieces *theirs = &layout->ranks[rank];
        if (theirs->count != out->ranks[rank].count) return false;
        for (size_t id = 0; id < theirs->count; id++) {
            sc_piece *piece = out->ranks[rank].items[id];
            if (!sc_shape_equal(&sc_piece_start(piece)->shape, &sc_piece_start(theirs->items[id])->shape))
                return false;
            piece->map = theirs->items[id]->map;
            piece->placement = theirs->items[id]->placement;
        }
    }
    sc_layout_index(arena, out, reference);
    return true;
}
