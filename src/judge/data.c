/* Did each step see the same batch, and was it dealt to the ranks soundly? */
#include "align/weights/place.h"
#include "judge/trial.h"

typedef struct {
    sc_trial *trial;
    int step;
    sc_arena scratch;
    sc_batch ref, test;
    const sc_batch *other_step; /* the reference's, to tell data from constants such as positions */
} dealing;

static bool varies(const dealing *d, const sc_slot *slot) {
    const sc_slot *other = d->other_step ? sc_batch_slot(d->other_step, slot) : NULL;
    return !other || other->hash != slot->hash;
}

static const sc_slot *main_input(const dealing *d) {
    const sc_slot *first = NULL;
    SC_EACH (const sc_slot, slot, &d->ref) {
        if (slot->moment != SC_AT_INPUT || slot->local) continue;
        if (varies(d, slot)) return slot;
        first = first ? first : slot;
    }
    return first;
}

/* The test may hand the same data to another argument, or keep it in a variable. */
static const sc_slot *same_data(const sc_batch *batch, const sc_slot *wanted) {
    const sc_slot *namesake = sc_batch_slot(batch, wanted);
    if (namesake && sc_slot_overlap(wanted, namesake) == SC_SAME_ITEMS) return namesake;
    SC_EACH (const sc_slot, slot, batch)
        if (slot->integer == wanted->integer && sc_slot_overlap(wanted, slot) == SC_SAME_ITEMS) return slot;
    return NULL;
}

static const sc_slot *nearest_input(const sc_batch *batch, const sc_slot *like) {
    const sc_slot *found = sc_batch_slot(batch, like);
    SC_EACH (const sc_slot, slot, batch)
        if (!found && slot->moment == SC_AT_INPUT && !slot->local && slot->integer == like->integer)
            found = slot;
    return found;
}

static void note_groups(dealing *d, const sc_slot *input) {
    sc_step_evidence *evidence = &d->trial->evidence[d->step];
    sc_table seen = {0};
    for (int rank = 0; rank < d->trial->test->world; rank++) {
        evidence->data_keys[rank] = input->rank_hashes[rank];
        if (input->rank_hashes[rank]) sc_table_put(&d->scratch, &seen, input->rank_hashes[rank], d);
    }
    evidence->data_groups = (int)seen.count;
}

static bool is_cut_along_rows(const sc_slot *ref, const sc_slot *test) {
    const sc_shape *theirs = &ref->entries.items[0]->tensor.shape,
                   *ours = &test->entries.items[0]->tensor.shape;
    return ours->axes > 1 && theirs->axes > 1 && ours->size[1] < theirs->size[1] &&
           test->items.count == ref->items.count;
}

/* Two ranks that hold the same weights and got the same batch; -1 if there are none. */
static int rank_repeating_another(dealing *d) {
    const sc_trial *trial = d->trial;
    const sc_step_evidence *evidence = &trial->evidence[d->step];
    sc_table seen = {0};
    for (int rank = 0; rank < trial->test->world; rank++) {
        uint64_t key = evidence->data_keys[rank];
        SC_EACH (sc_piece *const, piece, &trial->layout.ranks[rank]) {
            if (!(*piece)->map.count || !(*piece)->used) continue;
            int whole = (*piece)->map.items[0].whole;
            bool joined_before_use = (*piece)->parameter->gathered && evidence->data_groups == 1;
            key +=
                sc_hash_pair((uint64_t)whole, joined_before_use ? 0 : sc_map_region(&(*piece)->map, whole));
        }
        if (evidence->data_keys[rank] && sc_table_get(&seen, key)) return rank;
        sc_table_put(&d->scratch, &seen, key, d);
    }
    return -1;
}

/* A matrix that is split for computing, where the ranks with one batch hold only part of it. */
static const sc_whole *split_over_batches(dealing *d) {
    const sc_trial *trial = d->trial;
    const uint64_t *keys = trial->evidence[d->step].data_keys;
    SC_EACH (const sc_whole, whole, &trial->reference->wholes) {
        if (whole->constant || whole->start.tensor.shape.axes != 2 || !whole->used) continue;
        sc_parts all = sc_whole_parts(&d->scratch, &trial->layout, whole->index, SC_AT_START, 0), group = {0};
        bool for_storage = false;
        SC_EACH (const sc_part, part, &all) {
            for_storage |= part->piece->parameter->gathered || part->values.tensor.shape.axes != 2;
            if (keys[part->piece->record->rank] == keys[all.items[0].piece->record->rank])
                SC_PUSH(&d->scratch, &group, *part);
        }
        if (for_storage || group.count == all.count || whole->index == 0)
            continue; /* big tables are split on purpose */
        int64_t held = sc_parts_cover(&d->scratch, &group, whole, NULL);
        if (held < sc_whole_count(whole) && held < sc_parts_cover(&d->scratch, &all, whole, NULL))
            return whole;
    }
    return NULL;
}

static void report_other_data(dealing *d, const sc_slot *ref, const sc_slot *test) {
    sc_trial *trial = d->trial;
    size_t theirs = ref->items.count, ours = test->items.count;
    int repeating = ours < theirs && theirs % SC_MAX(ours, 1) == 0 ? rank_repeating_another(d) : -1;
    if (repeating >= 0) {
        sc_finding *finding =
            SC_FIND(trial, SC_PROOF, SC_KIND_BATCH_WRONG_RANK, "input", d->step, SC_PHASE_INPUT,
                    "data-parallel ranks got the same batch, so the step saw 1/%zu of its data",
                    theirs / SC_MAX(ours, 1));
        sc_finding_add_rank(trial, finding, repeating);
        return;
    }
    /* Unless the same argument is plainly different, the test may only be passing its data in another form.
     */
    sc_standing standing = test->key == ref->key && ours == theirs ? SC_DIFFERENCE : SC_SUSPICION;
    if (ours == theirs) {
        SC_FIND(trial, standing, SC_KIND_DATA_ORDER, "input", d->step, SC_PHASE_INPUT,
                "the runs read different samples");
        return;
    }
    sc_finding *finding = SC_FIND(trial, standing, SC_KIND_GLOBAL_BATCH, "input", d->step, SC_PHASE_INPUT,
                                  "the step has %zu input %s in the test and %zu in the reference", ours,
                                  ref->integer ? "tokens" : "rows", theirs);
    finding->factor = (double)ours / (double)theirs;
}

static bool check_labels(dealing *d, const sc_slot *input, bool sequence_split) {
    SC_EACH (const sc_slot, ref, &d->ref) {
        const sc_slot *test = sc_batch_slot(&d->test, ref);
        if (ref == input || !test || !varies(d, ref) || same_data(&d->test, ref)) continue;
        if ((ref->local && !ref->integer) ||
            (ref->moment != SC_AT_LABEL && test->items.count != ref->items.count))
            continue;
        if (test->entries.items[0]->classes < ref->entries.items[0]->classes)
            continue; /* labels within one shard of the vocabulary */
        if (ref->moment == SC_AT_LABEL && !ref->integer &&
            sc_shape_last(&ref->entries.items[0]->tensor.shape) > 64)
            continue; /* a teacher's output, which rounding moves */
        if (sequence_split && ref->integer)
            SC_FIND(d->trial, ref->local ? SC_OMEN : SC_PROOF, SC_KIND_LABEL_SHIFT_AFTER_SPLIT, "loss",
                    d->step, SC_PHASE_LOSS,
                    "the tokens are the same, but the sequence shards' labels are not the reference's");
        else
            SC_FIND(d->trial, SC_SUSPICION, SC_KIND_DATA_ORDER,
                    ref->moment == SC_AT_LABEL ? "labels" : "input", d->step, SC_PHASE_INPUT,
                    "the inputs are the same, but `%s` differs",
                    ref->moment == SC_AT_LABEL ? "labels" : ref->name + (ref->local ? strlen("local:") : 0))
                ->next = "give both runs the same labels and masks";
        return false;
    }
    return true;
}

static bool lost_micro_batches(dealing *d, const sc_slot *input) {
    sc_batch with_cleared = sc_batch_of(&d->scratch, d->trial->test, d->step, true);
    if (sc_trace_step(d->trial->test, 0, d->step)->overflows || !same_data(&with_cleared, input))
        return false;
    SC_FIND(d->trial, SC_PROOF, SC_KIND_ACCUMULATION_LOST,
            sc_trial_wholes(d->trial) ? sc_trial_whole(d->trial, 0)->name : NULL, d->step, SC_PHASE_GRAD,
            "the gradients were cleared between micro-batches, so the optimizer got only the last ones'");
    return true;
}

/* False if this step's data differs. */
static bool check_dealing(dealing *d) {
    sc_trial *trial = d->trial;
    const sc_slot *input = main_input(d), *same = input ? same_data(&d->test, input) : NULL;
    const sc_slot *test = same || !input ? same : nearest_input(&d->test, input);
    if (!test) {
        sc_verdict_note(trial->verdict, "the batch was not seen in both runs, so it was not compared");
        if (input)
            SC_FIND(trial, SC_IN_DOUBT, SC_KIND_UNEXPLAINED, "input", d->step, SC_PHASE_INPUT,
                    "the test's batch was not seen, so the runs may have read other data")
                ->next = "pass the batch to a module as an argument";
        return false;
    }
    trial->evidence[d->step].tokens = (int64_t)input->items.count;
    trial->evidence[d->step].sequence_split = is_cut_along_rows(input, test);
    note_groups(d, test);
    const sc_whole *torn = is_cut_along_rows(input, test) ? NULL : split_over_batches(d);
    if (torn) {
        bool sure = !same && sc_slot_overlap(input, test) == SC_MORE_ITEMS;
        sc_finding *finding =
            SC_FIND(trial, sure ? SC_PROOF : SC_OMEN, SC_KIND_BATCH_WRONG_RANK, "input", d->step,
                    SC_PHASE_INPUT, "ranks that split `%s` between them got different batches", torn->name);
        sc_finding_add_holders(trial, finding, torn->index);
    }
    if (same) return check_labels(d, input, is_cut_along_rows(input, test)) && !torn;
    if (!lost_micro_batches(d, input)) report_other_data(d, input, test);
    return false;
}

/* A skipped fp16 step uses up a batch. All ranks must skip together, and a run that skips alone falls out of
 * line. */
static bool check_skips(sc_trial *trial, int step) {
    int ours = sc_trace_step(trial->test, 0, step)->overflows,
        theirs = sc_trace_step(trial->ref, 0, step)->overflows;
    for (int rank = 1; rank < trial->test->world; rank++) {
        if (sc_trace_step(trial->test, rank, step)->overflows == ours) continue;
        sc_finding *finding =
            SC_FIND(trial, SC_PROOF, SC_KIND_OVERFLOW_SKIP_NOT_SHARED, "loss", step, SC_PHASE_UPDATE,
                    "some ranks skipped the step for an overflow, and others took it");
        sc_finding_add_rank(trial, finding, 0);
        sc_finding_add_rank(trial, finding, rank);
        return false;
    }
    if (ours == theirs) return true;
    trial->comparable_steps = step - 1;
    SC_FIND(trial, SC_GAP, SC_KIND_LOSS_SCALE_SKIP, "loss", step, SC_PHASE_UPDATE,
            "the test skipped %d steps for overflow here and the reference %d, so they went on with "
            "different batches",
            ours, theirs)
        ->next = "start both runs from a loss scale that does not overflow";
    return false;
}

void sc_check_batches(sc_trial *trial) {
    int steps = SC_MAX(trial->steps, 1);
    bool same_so_far = true;
    trial->comparable_steps = steps;
    for (int step = 1; step <= steps; step++) {
        trial->evidence[step].data_keys = SC_NEW(trial->arena, uint64_t, trial->test->world);
        if (!same_so_far || !check_skips(trial, step)) {
            same_so_far = false;
            if (step > 1) trial->evidence[step] = trial->evidence[step - 1];
            continue;
        }
        dealing d = {.trial = trial, .step = step};
        sc_batch other = sc_batch_of(&d.scratch, trial->ref, step > 1 ? step - 1 : 2, false);
        d.other_step = steps > 1 ? &other : NULL;
        d.ref = sc_batch_of(&d.scratch, trial->ref, step, false);
        d.test = sc_batch_of(&d.scratch, trial->test, step, false);
        same_so_far = check_dealing(&d);
        sc_arena_free(&d.scratch);
    }
}

static double unmasked_labels(const sc_trace *trace, int step) {
    sc_arena scratch = {0};
    sc_batch batch = sc_batch_of(&scratch, trace, step, false);
    double count = 0;
    SC_EACH (const sc_slot, slot, &batch) {
        double masked = 0;
        SC_EACH (const sc_entry *const, entry, &slot->entries)
            for (int64_t i = 0; slot->integer && i < sc_tensor_count(&(*entry)->tensor); i++)
                masked += sc_tensor_at(&(*entry)->tensor, i) < 0;
        if (masked > 0 && (count == 0 || slot->moment == SC_AT_LABEL))
            count = (double)slot->items.count - masked;
    }
    sc_arena_free(&scratch);
    return count;
}

double sc_stale_count_factor(const sc_trial *trial, int step) {
    double before = trial->unpinned ? unmasked_labels(trial->unpinned, step) : 0,
           after = before > 0 ? unmasked_labels(trial->test, step) : 0;
    return after > 0 ? after / before : 1;
}
