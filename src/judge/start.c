/* How the runs start, and for how many steps steering keeps them in lock step. */
#include "align/weights/sketch.h"
#include "align/weights/steer.h"
#include "base/progress.h"
#include "judge/gather.h"
#include "judge/parts.h"
#include "judge/updates.h"

static bool sketches_fit(sc_arena *scratch, const sc_facts *facts, const sc_whole *whole) {
    sc_parts starts = {0}, gradients = {0};
    bool sketched = whole->sketched, keyed = true;
    SC_EACH (sc_piece *const, piece, &facts->layout.by_whole[whole->index]) {
        sketched |= (*piece)->parameter->sketched;
        keyed &= sc_piece_keeps_its_keys(*piece);
        sc_piece_parts(scratch, &facts->layout, *piece, SC_AT_START, 0, &starts);
        sc_piece_parts(scratch, &facts->layout, *piece, SC_AT_GRAD, 1, &gradients);
    }
    int64_t held = 0;
    SC_EACH (const sc_part, part, &gradients) held += sc_map_count(&part->map, whole->index);
    /* A whole that no rank holds is unmatched, and a missing gradient is zero, as in a full trace. */
    return !sketched || !starts.count ||
           (keyed && sc_parts_tile(scratch, &starts, whole) &&
            (held < sc_whole_count(whole) || sc_parts_tile(scratch, &gradients, whole)));
}

static sc_start start_of(const sc_facts *facts, const sc_whole *whole) {
    SC_SCRATCH(scratch);
    sc_parts parts = sc_start_parts(scratch, &facts->layout, whole->index);
    sc_start start = {.covered = sc_parts_cover(scratch, &parts, whole, NULL)};
    start.error = sc_start_error(scratch, facts->reference, &facts->layout, whole, &parts);
    if (start.error <= facts->seam_drift) start.error = 0;
    start.sketches_fit = !facts->sketched || sketches_fit(scratch, facts, whole);
    return start;
}

static void steering_failed(sc_facts *facts, const char *name, int lock_steps) {
    facts->lock_steps = SC_MIN(facts->lock_steps, lock_steps);
    if (!facts->steering_failed) facts->misplaced = name;
    facts->steering_failed = true;
}

/* Each rank placed its own pieces while it ran. The judge, with every rank's record, may know better. */
static void compare_keys(sc_arena *scratch, sc_facts *facts, const sc_whole *whole,
                         const sc_treatment *treatments) {
    sc_table by_region = {0};
    SC_EACH (sc_piece *const, listed, &facts->layout.by_whole[whole->index]) {
        const sc_piece *piece = *listed;
        if (!piece->used) continue;
        uint64_t region = sc_map_region(&piece->map, whole->index),
                 key = sc_steering_key(&(sc_steering){piece->map, treatments},
                                       sc_tensor_count(sc_piece_start(piece)));
        if (facts->same_start && piece->parameter->trainable && key != piece->parameter->key)
            steering_failed(facts, whole->name, 1);
        const sc_piece *copy = sc_table_get(&by_region, region);
        if (copy && copy->parameter->key != piece->parameter->key && copy->map.count == piece->map.count)
            facts->copy_steps = SC_MIN(facts->copy_steps, 1);
        sc_table_put(scratch, &by_region, region, (void *)piece);
    }
}

static void compare_stirred(sc_arena *scratch, sc_facts *facts, const sc_whole *whole) {
    sc_parts parts = sc_live_weights(scratch, facts, whole->index, 1);
    sc_values ref;
    if (sc_copies_gap(scratch, &parts, whole, NULL) > 0) facts->copy_steps = 0;
    if (!facts->same_start || !parts.count ||
        !sc_whole_values(scratch, facts->reference, whole->index, SC_AT_WEIGHT, 1, &ref))
        return;
    sc_diff diff = sc_parts_measure(&parts, whole->index, &ref, 1);
    if (sc_diff_error(&diff) >
        fmax(sc_cast_error(parts.items[0].values.tensor.dtype, ref.tensor.dtype), facts->seam_drift))
        steering_failed(facts, whole->name, 0);
}

static void gather_steering(sc_facts *facts) {
    if (facts->ref->stir_doubts.count || facts->test->stir_doubts.count) {
        steering_failed(facts, NULL, 0);
        facts->copy_steps = 0;
    }
    const sc_treatment *treatments = sc_treatments_of(facts->arena, facts->reference);
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        if (!whole->used) continue;
        SC_SCRATCH(scratch);
        compare_keys(scratch, facts, whole, treatments);
        if (facts->starts[whole->index].sketches_fit) compare_stirred(scratch, facts, whole);
    }
}

void sc_gather_start(sc_facts *facts) {
    double total = 0, covered = 0;
    facts->starts = SC_NEW(facts->arena, sc_start, facts->wholes);
    facts->same_start = true;
    facts->lock_steps = facts->steered ? facts->steps + 1 : 1;
    facts->copy_steps = facts->steps + 1;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        sc_progress("comparing starting weights", (size_t)whole->index, (size_t)facts->wholes);
        sc_start *start = &facts->starts[whole->index];
        *start = whole->used ? start_of(facts, whole) : (sc_start){.sketches_fit = true};
        total += whole->used ? (double)sc_whole_count(whole) : 0;
        covered += (double)start->covered;
        facts->same_start &= start->error == 0;
        if (!start->sketches_fit) facts->lock_steps = facts->copy_steps = 0;
    }
    facts->coverage = total > 0 ? covered / total : NAN;
    if (facts->test->steer && facts->steps) gather_steering(facts);
}
