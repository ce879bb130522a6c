#include "judge/trial.h"

#include <math.h>

sc_verdict *sc_trial_stand(sc_trial *trial, sc_standing standing) {
    SC_PUSH(trial->arena, &trial->standings, standing);
    return trial->verdict;
}

sc_finding *sc_trial_first(const sc_trial *trial, sc_standing standing) {
    for (size_t i = 0; i < trial->standings.count; i++)
        if (trial->standings.items[i] == standing) return &trial->verdict->findings.items[i];
    return NULL;
}

void sc_finding_add_rank(sc_trial *trial, sc_finding *finding, int rank) {
    sc_ranks *ranks = &finding->ranks;
    size_t at = ranks->count;
    while (at && ranks->items[at - 1] > rank) at--;
    if (at && ranks->items[at - 1] == rank) return;
    SC_PUSH(&trial->verdict->arena, ranks, rank);
    memmove(ranks->items + at + 1, ranks->items + at, (ranks->count - 1 - at) * sizeof rank);
    ranks->items[at] = rank;
}

void sc_finding_add_holders(sc_trial *trial, sc_finding *finding, int whole) {
    SC_EACH (sc_piece *const, piece, &trial->layout.by_whole[whole])
        sc_finding_add_rank(trial, finding, (*piece)->record->rank);
}

int sc_micro_batches(const sc_trace *trace, int step) {
    int most = 1;
    for (int rank = 0; rank < trace->world && sc_trace_step(trace, rank, step); rank++) {
        int losses = 0;
        SC_EACH (const sc_entry, entry, &sc_trace_step(trace, rank, step)->entries)
            losses += entry->moment == SC_AT_LOSS && sc_entry_counts(trace, entry, false);
        most = SC_MAX(most, losses);
    }
    return most;
}

bool sc_layout_explains(const sc_trial *trial, double factor, double tolerance) {
    int64_t product = (int64_t)trial->test->world * sc_micro_batches(trial->test, 1) * trial->ref->world *
                      sc_micro_batches(trial->ref, 1);
    double large = factor < 1 ? 1 / factor : factor, whole = round(large);
    return factor > 0 && whole >= 2 && whole <= (double)product && product % (int64_t)whole == 0 &&
           fabs(large / whole - 1) <= tolerance;
}

static double badness(const sc_diff *diff) { return diff->non_finite_mismatch ? INFINITY : diff->diff2; }

sc_diff sc_parts_measure(const sc_parts *parts, int whole, const sc_values *ref, double factor) {
    sc_arena scratch = {0};
    sc_table by_region = {0}, seen = {0};
    SC_VEC(sc_diff *) worst = {0};
    SC_EACH (const sc_part, part, parts) {
        uint64_t region = sc_map_region(&part->map, whole),
                 same =
                     sc_hash_pair(sc_hash_pair(region, part->entry->hash), (uint64_t)part->map.items[0].at);
        if (part->values.mapped && sc_table_get(&seen, same)) continue; /* a copy, bit for bit */
        sc_table_put(&scratch, &seen, same, &seen);
        sc_values values = part->values;
        values.scale /= factor;
        sc_diff diff = sc_map_measure(&part->map, whole, ref, &values),
                *kept = SC_TABLE_ITEM(&scratch, &by_region, region, sc_diff);
        if (!kept->count) SC_PUSH(&scratch, &worst, kept);
        if (!kept->count || badness(&diff) > badness(kept)) *kept = diff;
    }
    sc_diff total = {0};
    SC_EACH (sc_diff *, diff, &worst) sc_diff_add(&total, *diff);
    sc_arena_free(&scratch);
    return total;
}

double sc_copies_gap(sc_arena *scratch, const sc_parts *parts, const sc_whole *whole, int *rank) {
    sc_table by_region = {0};
    sc_parts distinct = {0};
    int64_t held = 0;
    SC_EACH (const sc_part, part, parts) {
        uint64_t key = sc_hash_pair(sc_map_region(&part->map, whole->index), part->entry->hash);
        if (part->values.mapped && sc_table_get(&by_region, key)) continue;
        sc_table_put(scratch, &by_region, key, &by_region);
        SC_PUSH(scratch, &distinct, *part);
        held += sc_map_count(&part->map, whole->index);
    }
    sc_values joined;
    if (distinct.count < 2 || sc_parts_cover(scratch, &distinct, whole, NULL) == held) return 0;
    sc_parts_join(scratch, &distinct, whole->index, &whole->start.tensor.shape, &joined);
    double gap = 0;
    SC_EACH (const sc_part, part, &distinct) {
        sc_diff diff = sc_map_measure(&part->map, whole->index, &joined, &part->values);
        if (sqrt(badness(&diff)) <= gap) continue;
        gap = sqrt(badness(&diff));
        if (rank) *rank = part->piece->record->rank;
    }
    return gap;
}

double sc_round_near(double value, double tolerance) {
    static const double digits[] = {1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9, 10};
    double power = pow(10, floor(log10(value))), nearest = 1;
    for (size_t i = 0; i < SC_COUNT(digits); i++)
        if (fabs(value / power / digits[i] - 1) < fabs(value / power / nearest - 1)) nearest = digits[i];
    return fabs(value / power / nearest - 1) <= tolerance ? nearest * power : 0;
}

bool sc_is_tied_across_stages(const sc_trial *trial, int whole) {
    const sc_pieces *pieces = &trial->layout.by_whole[whole];
    SC_EACH (sc_piece *const, piece, pieces)
        if (!(*piece)->constant &&
            (!sc_equal((*piece)->parameter->name, pieces->items[0]->parameter->name) ||
             (*piece)->record->parameters.count != pieces->items[0]->record->parameters.count))
            return true;
    return false;
}
