
#include "align/weights/sketch.h"

sc_parts sc_start_parts(sc_arena *scratch, const sc_layout *layout, int whole) {
    sc_parts all = sc_whole_parts(scratch, layout, whole, SC_AT_START, 0), used = {0};
    SC_EACH (const sc_part, part, &all)
        if (part->piece->used) SC_PUSH(scratch, &used, *part);
    return used;
}

bool sc_starts_to_compare(sc_arena *scratch, const sc_reference *reference, const sc_layout *layout,
                          const sc_whole *whole, sc_parts *parts, sc_values *ref) {
    sc_parts read = {0}, in_full = {0};
    SC_EACH (const sc_part, part, parts)
        sc_piece_parts(scratch, layout, part->piece, part->entry->absent ? SC_AT_WEIGHT : SC_AT_START, 1,
                       &read);
    SC_EACH (const sc_part, part, &read)
        if (!part->entry->absent) SC_PUSH(scratch, &in_full, *part);
    *ref = whole->start;
    *parts = in_full;
    if (!whole->outlined && in_full.count == read.count) return in_full.count > 0;
    if (!read.count || !sc_parts_tile(scratch, &read, whole)) return !whole->outlined && in_full.count;
    *parts = sc_sketch_copies(scratch, &read, whole);
    return !whole->sketched || sc_whole_values(scratch, reference, whole->index, SC_AT_WEIGHT, 1, ref);
}
