#include "judge/parts.h"

#include <math.h>

#include "align/weights/sketch.h"

double sc_distance(const sc_diff *diff) { return diff->non_finite_mismatch ? INFINITY : sqrt(diff->diff2); }

sc_diff sc_parts_measure(const sc_parts *parts, int whole, const sc_values *ref, double factor) {
    SC_SCRATCH(scratch);
    sc_table by_region = {0}, seen = {0};
    SC_VEC(sc_diff *) worst = {0};
    SC_EACH (const sc_part, part, parts) {
        uint64_t region = sc_map_region(&part->map, whole),
                 same =
                     sc_hash_pair(sc_hash_pair(region, part->entry->hash), (uint64_t)part->map.items[0].at);
        if (!sc_table_add(scratch, &seen, same) && part->values.mapped) continue; /* a copy, bit for bit */
        sc_values values = part->values;
        values.scale /= factor;
        sc_diff diff = sc_map_measure(&part->map, whole, ref, &values),
                *kept = SC_TABLE_ITEM(scratch, &by_region, region, sc_diff);
        if (!kept->count) SC_PUSH(scratch, &worst, kept);
        if (!kept->count || sc_distance(&diff) > sc_distance(kept)) *kept = diff;
    }
    sc_diff total = {0};
    SC_EACH (sc_diff *, diff, &worst) sc_diff_add(&total, *diff);
    return total;
}

double sc_copies_gap(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole, int *rank) {
    sc_table by_region = {0};
    sc_parts distinct = {0};
    int64_t held = 0;
    SC_EACH (const sc_part, part, parts) {
        uint64_t key = sc_hash_pair(sc_map_region(&part->map, whole->index), part->entry->hash);
        if (!sc_table_add(scratch, &by_region, key) && part->values.mapped) continue;
        SC_PUSH(scratch, &distinct, *part);
        held += sc_map_count(&part->map, whole->index);
    }
    sc_values joined;
    if (distinct.count < 2 || sc_parts_cover(scratch, &distinct, whole, NULL) == held) return 0;
    sc_parts_join(scratch, &distinct, whole->index, &whole->start.tensor.shape, &joined);
    double gap = 0;
    SC_EACH (const sc_part, part, &distinct) {
        sc_diff diff = sc_map_measure(&part->map, whole->index, &joined, &part->values);
        if (sc_distance(&diff) <= gap) continue;
        gap = sc_distance(&diff);
        if (rank) *rank = part->piece->record->rank;
    }
    return gap;
}

double sc_start_error(sc_arena *scratch, const sc_reference *reference, const sc_layout *layout,
                      const sc_whole *whole, sc_parts *parts) {
    sc_values ref;
    if (!sc_starts_to_compare(scratch, reference, layout, whole, parts, &ref)) return 0;
    sc_diff diff = sc_parts_measure(parts, whole->index, &ref, 1);
    double error = sc_diff_error(&diff);
    return error <= sc_cast_error(parts->items[0].values.tensor.dtype, ref.tensor.dtype) ? 0 : error;
}
