#include "judge/updates.h"

#include "align/weights/place.h"
#include "judge/gather.h"
#include "judge/parts.h"

enum { UNCHANGED_RUN = 256 }; /* an update leaves no longer run of values as they were */

/* A copy that its rank never reads may fall behind: a bias that only rank 0 adds, another stage's layer. */
static bool is_idle_copy(const sc_piece *piece, int step) {
    SC_EACH (const sc_entry *const, entry, &piece->tensors)
        if ((*entry)->moment == SC_AT_GRAD) return false;
    return !piece->used || (step > 1 && sc_group_of(piece, step - 1) != NULL);
}

sc_parts sc_live_weights(sc_arena *scratch, const sc_facts *facts, int whole, int step) {
    sc_parts all = sc_whole_parts(scratch, &facts->layout, whole, SC_AT_WEIGHT, step), live = {0};
    SC_EACH (const sc_part, part, &all)
        if (!is_idle_copy(part->piece, step)) SC_PUSH(scratch, &live, *part);
    return live.count ? live : all;
}

double sc_update_size(sc_arena *scratch, const sc_facts *facts, const sc_whole *whole, int step) {
    sc_values before, after;
    bool known = sc_whole_values(scratch, facts->reference, whole->index, SC_AT_WEIGHT, step, &before) &&
                 sc_whole_values(scratch, facts->reference, whole->index, SC_AT_WEIGHT, step + 1, &after);
    return known ? sqrt(sc_values_measure(&before, &after).diff2) : 0;
}

static double limit_of(const sc_facts *facts, const sc_whole *whole, const sc_update *update, int step) {
    const sc_optimizer_group *theirs = sc_group_of(whole->first, step), *ours = NULL;
    SC_EACH (const sc_part, part, &update->parts) ours = ours ? ours : sc_group_of(part->piece, step);
    sc_dtype type = sc_coarser(update->parts.items[0].values.tensor.dtype, whole->start.tensor.dtype);
    sc_update_evidence seen = {.weights = sc_type_precision(type),
                               .arithmetic = facts->arithmetic,
                               .steps = facts->ref->seam.after + step,
                               .size = sqrt(update->diff.ref2),
                               .update = update->size,
                               .values = update->diff.count,
                               .is_vector = sc_is_vector(&whole->start.tensor.shape)};
    if (ours && theirs) {
        int fewer = SC_MIN(ours->state_bits, theirs->state_bits);
        seen.rule = SC_MAX(sc_rule_of(ours), sc_rule_of(theirs));
        seen.same_kernel = sc_same_kernel(ours, theirs);
        seen.draws = ours->draws || theirs->draws;
        seen.state_bits = fewer ? fewer : SC_MAX(ours->state_bits, theirs->state_bits);
    }
    return sc_update_limit(&seen);
}

sc_update sc_compare_update(sc_arena *scratch, const sc_facts *facts, const sc_whole *whole, int step) {
    sc_values ref;
    sc_update update = {sc_live_weights(scratch, facts, whole->index, step + 1)};
    if (!update.parts.count ||
        !sc_whole_values(scratch, facts->reference, whole->index, SC_AT_WEIGHT, step + 1, &ref))
        return (sc_update){0};
    update.diff = sc_parts_measure(&update.parts, whole->index, &ref, 1);
    if (update.diff.diff2 == 0) return update;
    update.size = sc_update_size(scratch, facts, whole, step);
    update.limit = limit_of(facts, whole, &update, step);
    return update;
}

bool sc_kept_old_values(sc_arena *scratch, const sc_facts *facts, int whole, int step, int rank) {
    sc_parts parts = {0};
    SC_EACH (sc_piece *const, piece, &facts->layout.by_whole[whole]) {
        if ((*piece)->record->rank != rank) continue;
        sc_piece_parts(scratch, &facts->layout, *piece, SC_AT_WEIGHT, step, &parts);
        sc_piece_parts(scratch, &facts->layout, *piece, SC_AT_WEIGHT, step + 1, &parts);
        break;
    }
    if (parts.count != 2) return false;
    if (parts.items[0].entry->absent) return parts.items[0].entry->hash == parts.items[1].entry->hash;
    const sc_tensor *before = &parts.items[0].values.tensor, *after = &parts.items[1].values.tensor;
    int64_t count = sc_tensor_count(after), enough = SC_MIN(count, UNCHANGED_RUN), run = 0;
    for (int64_t i = 0; i < count && run < enough; i++)
        run = sc_tensor_at(before, i) == sc_tensor_at(after, i) ? run + 1 : 0;
    return run >= enough;
}

void sc_gather_update(sc_facts *facts, int step) {
    sc_step_update *all = &facts->at[step].update;
    sc_diff total = {0};
    all->compared = true;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        if (!whole->used) continue;
        sc_arena scratch = {0};
        sc_update update = sc_compare_update(&scratch, facts, whole, step);
        all->recorded |= update.parts.count > 0;
        sc_diff_add(&total, &update.diff);
        if (sc_distance(&update.diff) > update.limit && !all->wrong++) all->first_wrong = whole->index;
        sc_arena_free(&scratch);
    }
    if (total.ref2 > 0)
        facts->at[step + 1].weight_noise = sqrt(total.diff2 / total.ref2) / facts->arithmetic->roundoff;
}

double sc_seam_drift(const sc_facts *facts) {
    int last = SC_MIN(facts->test->seam.next->seam.after - facts->test->seam.after, facts->steps);
    double drift = facts->seam_drift;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        SC_SCRATCH(scratch);
        sc_update update = {0};
        /* The last weights are missing where a forward would have gathered them. */
        for (int step = last; step >= 1 && whole->used && !update.parts.count; step--)
            update = sc_compare_update(scratch, facts, whole, step);
        if (update.diff.ref2 > 0) drift = fmax(drift, 2 * sqrt(update.diff.diff2 / update.diff.ref2));
    }
    /* An optimizer may turn its weights into others for saving, and back. */
    return fmax(drift, 2 * sc_dtypes[SC_F32].roundoff);
}
