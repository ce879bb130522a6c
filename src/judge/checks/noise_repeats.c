/* Do ranks with different samples draw the same noise for them? Pinning the noise would hide that. */
#include "judge/checks/check.h"

enum { READ_VALUES = 32, FEWEST_DRAWN = 256 }; /* a smaller mask may repeat by chance */

static size_t distinct_items(const sc_slot *slot) {
    size_t count = slot->items.count > 0;
    for (size_t i = 1; i < slot->items.count; i++) count += slot->items.items[i] != slot->items.items[i - 1];
    return count;
}

/* Masks and labels may agree by chance, and hold few values. */
static bool looks_drawn(const sc_facts *facts, const sc_slot *slot) {
    const sc_tensor *tensor = slot->entries.items[0]->tensor;
    if (slot->integer || !tensor->data || sc_tensor_count(tensor) < READ_VALUES / 4) return false;
    sc_table seen = {0};
    int64_t count = SC_MIN(sc_tensor_count(tensor), READ_VALUES);
    for (int64_t i = 0; i < count; i++) {
        double value = sc_tensor_at(tensor, i);
        sc_table_add(facts->arena, &seen, sc_hash_bytes(&value, sizeof value));
    }
    return 4 * (int64_t)seen.count > 3 * count;
}

/* A rank whose samples are not the first rank's, but whose `hashes` are; or 0. */
static int rank_sharing(const sc_facts *facts, const uint64_t *keys, const uint64_t *hashes) {
    int first = 0;
    while (first < facts->test->world && !(hashes[first] && keys[first])) first++;
    for (int rank = first + 1; rank < facts->test->world; rank++)
        if (keys[rank] && keys[rank] != keys[first] && hashes[rank] == hashes[first]) return rank;
    return 0;
}

/* What the reference too has only once, such as one noise level for a step, is shared by design. */
static int rank_repeating(const sc_facts *facts, int step, const sc_slot *like) {
    const sc_step_batch *batch = &facts->at[step].batch;
    const sc_slot *ours = sc_batch_slot(&batch->test, like), *theirs = sc_batch_slot(&batch->ref, like);
    if (!ours || !theirs || !looks_drawn(facts, ours) || distinct_items(theirs) <= distinct_items(ours) ||
        !sc_slot_varies(facts, step, theirs))
        return 0;
    return rank_sharing(facts, batch->keys, ours->rank_hashes);
}

/* The first value of a rank's that was drawn in training with a row for each sample; or NULL. */
static const sc_entry *first_draw(const sc_trace *trace, int rank) {
    const sc_step *step = sc_trace_step(trace, rank, 1);
    SC_EACH (const sc_entry, entry, &step->entries)
        if (entry->moment == SC_AT_DRAW && entry->output && entry->pass >= 0 && entry > step->entries.items &&
            entry[-1].tensor->shape.axes == 1 && sc_tensor_count(entry->tensor) >= FEWEST_DRAWN)
            return entry;
    return NULL;
}

/* Most trainers seed all ranks alike, and so share dropout's masks. That is no bug, but it is another job. */
static void check_draws(const sc_facts *facts, sc_findings *out) {
    uint64_t *hashes = SC_NEW(facts->arena, uint64_t, facts->test->world);
    for (int rank = 0; rank < facts->test->world; rank++) {
        const sc_entry *draw = first_draw(facts->test, rank);
        hashes[rank] = draw ? draw->hash : 0;
    }
    int rank = rank_sharing(facts, facts->at[1].batch.keys, hashes);
    const sc_entry *theirs = first_draw(facts->ref, 0);
    if (!rank || facts->draws.same || !theirs || theirs->hash == hashes[rank]) return;
    sc_finding *finding = sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_NOISE_REPEATS, NULL, 1, SC_PHASE_FORWARD,
                                  "ranks with different samples draw the same random numbers for them");
    finding->scope.phases =
        facts->ref->random_forward || facts->test->random_forward ? SC_IN(FORWARD) : SC_IN(LOSS);
    sc_add_rank(out, finding, rank);
}

sc_outcome sc_check_noise_repeats(const sc_facts *facts, sc_findings *out) {
    if (facts->at[1].batch.groups < 2) return SC_NOT_TESTED;
    SC_EACH (const sc_slot, slot, &facts->at[1].batch.test) {
        int rank = rank_repeating(facts, 1, slot);
        for (int step = 2; rank && step <= facts->same_batch_steps; step++)
            if (!rank_repeating(facts, step, slot)) rank = 0;
        if (!rank) continue;
        const char *name = slot->moment == SC_AT_LABEL
                               ? sc_format(facts->arena, "the target of `%s`", slot->name)
                           : slot->local ? sc_format(facts->arena, "`%s`", strchr(slot->name, ':') + 1)
                                         : sc_format(facts->arena, "the argument `%s`", slot->name);
        sc_add_rank(out,
                    sc_find(out, SC_PROVES_BUG, SC_KIND_NOISE_REPEATS, "input", 1, SC_PHASE_INPUT,
                            "ranks with different samples have the same values in %s; in the reference each "
                            "sample has its own",
                            name),
                    rank);
        return SC_FAILED;
    }
    check_draws(facts, out);
    return sc_outcome_of(out);
}
