/* The weights that each step starts from: steering must have held, updates must agree, and so must copies. */
#include <math.h>

#include "align/weights/place.h"
#include "align/weights/steer.h"
#include "judge/settings.h"
#include "judge/sketches.h"

/* A copy that its rank never reads may fall behind: a bias that only rank 0 adds, a layer of another stage.
 */
static bool is_idle_copy(const sc_piece *piece, int step) {
    SC_EACH (const sc_entry *const, entry, &piece->tensors)
        if ((*entry)->moment == SC_AT_GRAD) return false;
    return !piece->used || (step > 1 && sc_group_of(piece, step - 1) != NULL);
}

static sc_parts live_weights(sc_arena *scratch, const sc_trial *trial, int whole, int step) {
    sc_parts all = sc_whole_parts(scratch, &trial->layout, whole, SC_AT_WEIGHT, step), live = {0};
    SC_EACH (const sc_part, part, &all)
        if (!is_idle_copy(part->piece, step)) SC_PUSH(scratch, &live, *part);
    return live.count ? live : all;
}

static void steering_failed(sc_trial *trial, const char *name, int lock_steps) {
    trial->lock_steps = SC_MIN(trial->lock_steps, lock_steps);
    trial->follow_up.unstirred |= trial->test->stir;
    if (sc_trial_first(trial, SC_GAP)) return;
    SC_FIND(trial, SC_GAP, SC_KIND_UNEXPLAINED, name, 1, SC_PHASE_INIT,
            "while the test ran it could not tell where this weight lies, so the runs were not in lock step")
        ->next = trial->test->stir ? "record all runs again with `--no-thorough`"
                                   : "give this weight starting values that are not all equal";
}

static void check_keys(sc_trial *trial, const sc_whole *whole, const sc_treatment *treatments) {
    sc_arena scratch = {0};
    sc_table by_region = {0};
    SC_EACH (sc_piece *const, listed, &trial->layout.by_whole[whole->index]) {
        const sc_piece *piece = *listed;
        if (!piece->used) continue;
        uint64_t key =
            sc_steering_key(&(sc_steering){piece->map, treatments}, sc_tensor_count(sc_piece_start(piece)));
        if (trial->same_start && piece->parameter->trainable && key != piece->parameter->key)
            steering_failed(trial, whole->name, 1);
        const sc_piece *copy = sc_table_get(&by_region, sc_map_region(&piece->map, whole->index));
        if (copy && copy->parameter->key != piece->parameter->key && copy->map.count == piece->map.count)
            trial->sound_steps = SC_MIN(trial->sound_steps, 1);
        sc_table_put(&scratch, &by_region, sc_map_region(&piece->map, whole->index), (void *)piece);
    }
    if (!sc_sketches_add_up(trial, whole)) {
        sc_arena_free(&scratch);
        return;
    }
    sc_parts parts = live_weights(&scratch, trial, whole->index, 1);
    sc_values ref;
    if (sc_copies_gap(&scratch, &parts, whole, NULL) > 0) trial->sound_steps = 0;
    if (trial->same_start && parts.count &&
        sc_whole_values(&scratch, trial->reference, whole->index, SC_AT_WEIGHT, 1, &ref)) {
        sc_diff diff = sc_parts_measure(&parts, whole->index, &ref, 1);
        sc_dtype own = parts.items[0].values.tensor.dtype;
        if (sc_diff_error(&diff) >
            (own == ref.tensor.dtype ? 0 : sc_dtypes[sc_coarser(own, ref.tensor.dtype)].roundoff))
            steering_failed(trial, whole->name, 0);
    }
    sc_arena_free(&scratch);
}

void sc_check_steering(sc_trial *trial) {
    trial->lock_steps = trial->steered ? trial->steps + 1 : 1;
    trial->sound_steps = trial->steps + 1;
    if (!trial->test->steer || !trial->steps) return;
    if (trial->ref->stir_doubts.count || trial->test->stir_doubts.count) {
        steering_failed(trial, NULL, 0);
        trial->sound_steps = 0;
    }
    const sc_treatment *treatments = sc_treatments_of(trial->arena, trial->reference);
    SC_EACH (const sc_whole, whole, &trial->reference->wholes)
        if (whole->used) check_keys(trial, whole, treatments);
}

typedef struct {
    sc_parts parts;
    sc_diff diff;
    double update, limit; /* L2 norms */
} weight_reading;

/* Two runs that round alike part only where their drift carries a value over an edge, which happens with the
 * probability of drift over spacing. Chance may add a few of the largest values. */
static double flips_from(double drift, double unit, const sc_diff *weights) {
    double spacings = 2 * unit * sqrt(weights->ref2);
    return sqrt(drift * spacings + 64 * spacings * spacings / (double)weights->count);
}

/* State is quantised in blocks, and a shard has other blocks than the whole. Each step adds its error. */
static double quantised_share(const sc_optimizer_group *group, int step) {
    return group->state_bits ? step / (group->state_bits > 4 ? 32.0 : 8.0) : 0;
}

/* Kernels of one rule differ by a few roundings of the weight. Rules that look at a whole matrix sum in their
 * own order. */
static double update_limit(const sc_trial *trial, const sc_whole *whole, const weight_reading *reading,
                           int step) {
    const sc_optimizer_group *theirs = sc_group_of(whole->first, step), *ours = NULL;
    SC_EACH (const sc_part, part, &reading->parts) ours = ours ? ours : sc_group_of(part->piece, step);
    double unit =
        sc_dtypes[sc_coarser(reading->parts.items[0].values.tensor.dtype, whole->start.tensor.dtype)]
            .roundoff;
    double rounding = step * unit *
                      ((sc_is_wide(unit) ? 4 : 1) * sqrt(reading->diff.ref2) +
                       (sc_is_wide(unit) ? 256 : 4) * reading->update);
    if (!ours || !theirs) return rounding;
    bool draws = ours->draws || theirs->draws;
    if (draws) rounding *= 2; /* stochastic rounding errs by up to a whole spacing */
    bool rounds_alike = sc_same_kernel(ours, theirs) && !sc_is_wide(unit) && !draws;
    double share = fmax(quantised_share(ours, step), quantised_share(theirs, step));
    bool element_wise = sc_is_element_wise(ours) && sc_is_element_wise(theirs);
    if (element_wise && share == 0) return rounds_alike ? fmin(rounding, 0.25 * reading->update) : rounding;
    if (!element_wise)
        share += strstr(ours->class_name, "uon") ? 0.05 : 16 * trial->limits.unit; /* Muon iterates in bf16 */
    double drift = share * reading->update;
    if (rounds_alike && !sc_is_vector(&whole->start.tensor.shape))
        rounding = fmin(rounding, step * flips_from(drift, unit, &reading->diff));
    return rounding + drift;
}

static double update_of(sc_arena *scratch, const sc_trial *trial, const sc_whole *whole, int step) {
    sc_values before, after;
    bool known = sc_whole_values(scratch, trial->reference, whole->index, SC_AT_WEIGHT, step - 1, &before) &&
                 sc_whole_values(scratch, trial->reference, whole->index, SC_AT_WEIGHT, step, &after);
    return known ? sqrt(sc_values_measure(&before, &after).diff2) : 0;
}

static bool read_weights(sc_arena *scratch, const sc_trial *trial, const sc_whole *whole, int step,
                         weight_reading *out) {
    sc_values ref;
    out->parts = live_weights(scratch, trial, whole->index, step);
    if (!out->parts.count ||
        !sc_whole_values(scratch, trial->reference, whole->index, SC_AT_WEIGHT, step, &ref))
        return false;
    out->diff = sc_parts_measure(&out->parts, whole->index, &ref, 1);
    if (out->diff.diff2 == 0) return true;
    out->update = update_of(scratch, trial, whole, step);
    out->limit = update_limit(trial, whole, out, step - 1);
    return true;
}

static bool kept_old_values(sc_arena *scratch, const sc_trial *trial, const sc_whole *whole, int step,
                            int rank) {
    sc_parts parts = {0};
    SC_EACH (sc_piece *const, piece, &trial->layout.by_whole[whole->index]) {
        if ((*piece)->record->rank != rank) continue;
        sc_piece_parts(scratch, &trial->layout, *piece, SC_AT_WEIGHT, step - 1, &parts);
        sc_piece_parts(scratch, &trial->layout, *piece, SC_AT_WEIGHT, step, &parts);
        break;
    }
    if (parts.count != 2) return false;
    if (parts.items[0].entry->absent) return parts.items[0].entry->hash == parts.items[1].entry->hash;
    const sc_tensor *before = &parts.items[0].values.tensor, *after = &parts.items[1].values.tensor;
    int64_t count = sc_tensor_count(after), run = 0;
    for (int64_t i = 0; i < count && run < SC_MIN(count, 256); i++)
        run = sc_tensor_at(before, i) == sc_tensor_at(after, i) ? run + 1 : 0;
    return run >= SC_MIN(count, 256);
}

static sc_finding *report_update(sc_arena *scratch, sc_trial *trial, const sc_whole *whole, int step,
                                 const weight_reading *reading) {
    sc_kind kind = SC_KIND_UNEXPLAINED;
    const char *what = "the same gradient gave another update";
    const sc_optimizer_group *group = sc_group_of(whole->first, step - 1);
    if (group && !sc_is_element_wise(group)) kind = SC_KIND_OPTIMIZER_SEES_SHARD;
    SC_EACH (const sc_part, part, &reading->parts)
        if (kept_old_values(scratch, trial, whole, step, part->piece->record->rank)) {
            kind = SC_KIND_STALE_PARAMS;
            what = "some of it still has the values from before the step";
        }
    bool is_noise =
        group && group->draws && !(kind == SC_KIND_STALE_PARAMS) && !reading->diff.non_finite_mismatch;
    if (is_noise) {
        kind = SC_KIND_UNEXPLAINED;
        what = "the optimizer draws random numbers, so its other update proves nothing";
    }
    sc_finding *finding = SC_FIND(trial, is_noise ? SC_GAP : SC_FAILURE, kind, whole->name, step - 1,
                                  SC_PHASE_UPDATE, "%s", what);
    double size = reading->update > 0 ? reading->update : sqrt(reading->diff.ref2);
    finding->error = reading->diff.non_finite_mismatch ? INFINITY : sqrt(reading->diff.diff2) / size;
    finding->limit = reading->limit / size;
    if ((kind == SC_KIND_UNEXPLAINED))
        finding->next = is_noise
                            ? "switch the optimizer's noise off for the check"
                            : "compare the optimizers, and any code that changes this weight between steps";
    sc_finding_add_holders(trial, finding, whole->index);
    return finding;
}

static bool update_is_coarse(const sc_whole *whole, int step) {
    const sc_optimizer_group *group = sc_group_of(whole->first, step);
    bool narrow = !sc_is_wide(sc_dtypes[whole->start.tensor.dtype].roundoff);
    return group && (group->state_bits || (narrow && (group->draws || !sc_is_element_wise(group))));
}

bool sc_check_weights(sc_trial *trial, int step) {
    int failures = 0, read = 0;
    sc_finding *first = NULL;
    double apart2 = 0, size2 = 0;
    SC_EACH (const sc_whole, whole, &trial->reference->wholes) {
        sc_arena scratch = {0};
        weight_reading reading = {0};
        if (whole->used && read_weights(&scratch, trial, whole, step, &reading)) {
            read++;
            trial->updates_are_coarse |= update_is_coarse(whole, step - 1);
            apart2 += reading.diff.diff2;
            size2 += reading.diff.ref2;
            bool wrong = reading.diff.non_finite_mismatch || sqrt(reading.diff.diff2) > reading.limit;
            if (wrong && !failures++) first = report_update(&scratch, trial, whole, step, &reading);
        }
        sc_arena_free(&scratch);
    }
    if (first) first->consequences += failures - 1;
    if (!read && step <= 2)
        SC_FIND(trial, SC_GAP, SC_KIND_UNEXPLAINED, NULL, step - 1, SC_PHASE_UPDATE,
                "the weights after this step were not recorded")
            ->next = "let the program run for one more step";
    if (!read && step > 2)
        sc_verdict_note(trial->verdict, "the update of step %d was not compared; the earlier ones were",
                        step - 1);
    if (size2 > 0) trial->evidence[step].weight_noise = sqrt(apart2 / size2) / trial->limits.unit;
    return !failures;
}

/* In a run that was only watched, copies may drift by rounding unless their gradients were the same bits. */
static bool copies_must_be_equal(const sc_trial *trial, const sc_whole *whole, int step) {
    for (int earlier = 1; earlier < step && !trial->test->steer; earlier++)
        if (trial->evidence[earlier].gradients[whole->index].copies_gap > 0) return false;
    return true;
}

static bool surely_copies(const sc_trial *trial, const sc_whole *whole) {
    const sc_pieces *pieces = &trial->layout.by_whole[whole->index];
    SC_EACH (sc_piece *const, piece, pieces) {
        bool same_name = sc_equal((*piece)->parameter->name, pieces->items[0]->parameter->name);
        if ((*piece)->placement == SC_BY_GUESS || ((*piece)->constant && !same_name) ||
            (!trial->same_start && (*piece)->constant && !sc_equal((*piece)->parameter->name, whole->name)))
            return false;
    }
    return whole->used;
}

/* Copies in flat buffers may meet different paths of one kernel, and round differently here and there. */
static void check_weight_copies(sc_trial *trial, const sc_whole *whole, int step) {
    sc_arena scratch = {0};
    int rank = 0;
    sc_parts parts = live_weights(&scratch, trial, whole->index, step);
    double gap = sc_copies_gap(&scratch, &parts, whole, &rank),
           unit = sc_dtypes[whole->start.tensor.dtype].roundoff;
    double size = gap > 0 ? sqrt(sc_values_measure(&parts.items[0].values, &parts.items[0].values).ref2) : 0;
    if (gap > 0 &&
        gap > fmin(sc_is_wide(unit) ? 2 * unit * size : 0, 0.01 * update_of(&scratch, trial, whole, step)) &&
        copies_must_be_equal(trial, whole, step)) {
        int first = parts.items[0].piece->record->rank;
        bool stale = kept_old_values(&scratch, trial, whole, step, rank) ||
                     kept_old_values(&scratch, trial, whole, step, first);
        sc_finding *finding =
            SC_FIND(trial, SC_SPLIT, stale ? SC_KIND_STALE_PARAMS : SC_KIND_UNEXPLAINED, whole->name,
                    step - 1, SC_PHASE_UPDATE, "its copies differ between ranks after the step");
        finding->error = gap / size;
        sc_finding_add_rank(trial, finding, first);
        sc_finding_add_rank(trial, finding, rank);
    }
    sc_arena_free(&scratch);
}

static void check_gradient_copies(sc_trial *trial, const sc_whole *whole, int step) {
    const sc_gradient *gradient = &trial->evidence[step].gradients[whole->index];
    /* The test may be another job, so the limit follows its own gradient's size. */
    double size = sqrt(sc_diff_test2(&gradient->diff)), limit = gradient->copies_limit / gradient->size;
    if (trial->maybe_unreduced || !gradient->telling || !(gradient->copies_gap > limit * size)) return;
    sc_kind kind = trial->evidence[step].data_groups > 1 ? SC_KIND_DP_GRAD_NOT_SYNCED
                                                         : SC_KIND_REPLICATED_GRAD_NOT_REDUCED;
    if (sc_is_tied_across_stages(trial, whole->index)) kind = SC_KIND_TIED_GRAD_NOT_SYNCED;
    sc_finding *finding = SC_FIND(trial, SC_SPLIT, kind, whole->name, step, SC_PHASE_GRAD,
                                  "the ranks' copies of its gradient disagree");
    finding->error = gradient->copies_gap / size;
    finding->limit = limit;
    sc_finding_add_holders(trial, finding, whole->index);
}

void sc_check_copies(sc_trial *trial, int step) {
    if (step > trial->sound_steps || sc_trial_first(trial, SC_IN_DOUBT)) return;
    for (int gradients = step == 1; gradients < (step > trial->steps ? 1 : 2); gradients++)
        for (int index = sc_trial_wholes(trial); index-- > 0 && !sc_trial_first(trial, SC_SPLIT);) {
            const sc_whole *whole = sc_trial_whole(trial, index);
            if (surely_copies(trial, whole))
                (gradients ? check_gradient_copies : check_weight_copies)(trial, whole, step);
        }
}
