/* Probe 1: what ranks must share is equal, and what they must not share differs. */
#include "audit/probes.h"

enum { FEWEST_DROPPED = 16, FEWEST_LAYERS = 3 };
static const double STATE_GAP = 1e-4;

static bool communicates(const sc_audit_rank *rank) {
    SC_EACH_EVENT (event, rank, "leak")
        if (sc_true_in(event->json, "communicates")) return true;
    return false;
}

/* All that a rank computes, as one value. 0 if it could still be one part of a split computation. */
static uint64_t work_of(const sc_audited *run, const sc_audit_rank *rank) {
    uint64_t work = 0;
    bool gathers = false;
    for (int step = 1; step <= run->steps; step++) {
        if (!rank->batch[step]) return 0;
        work = sc_hash_pair(work, rank->batch[step]);
    }
    SC_EACH (const sc_held, weight, &rank->weights) {
        gathers |= sc_true_in(weight->json, "gathered");
        if (!sc_true_in(weight->json, "gathered")) work = sc_hash_pair(work, weight->start.hash);
    }
    int outputs = 0;
    SC_EACH (const sc_layer, layer, &rank->layers) {
        outputs += layer->out.hash != 0;
        work = sc_hash_pair(work, layer->out.hash);
    }
    SC_EACH_EVENT (event, rank, "digest")
        if (sc_equal(sc_text_in(event->json, "phase"), "loss") && event->step == 1)
            work = sc_hash_pair(work, sc_digest_of(event->json).hash);
    return run->steps < 2 || (gathers ? outputs < FEWEST_LAYERS : communicates(rank)) ? 0 : work;
}

static void test_batches(sc_probing *self) {
    SC_SCRATCH(scratch);
    sc_table seen = {0}, batches = {0};
    SC_EACH (sc_audit_rank, rank, &self->run->ranks) {
        uint64_t work = work_of(self->run, rank);
        const sc_audit_rank *other = work ? sc_table_get(&seen, work) : NULL;
        sc_table_put(scratch, &seen, work, rank);
        if (rank->batch[1]) sc_table_add(scratch, &batches, rank->batch[1]);
        if (!other) continue;
        sc_add_ranks(self->out,
                     sc_find(self->out, SC_PROVES_BUG, SC_KIND_BATCH_WRONG_RANK, "input", 1, SC_PHASE_INPUT,
                             "two ranks read the same samples in every step, and compute the same from them"),
                     other, rank);
        return;
    }
    if (batches.count > 1)
        sc_add_clause(&self->passed, "the ranks read %zu different batches", batches.count);
}

/* Terms of a sum rightly share a mask, but have both signs. */
static void test_masks(sc_probing *self, const sc_audit_rank *a, const sc_audit_rank *b) {
    for (size_t id = 0; id < SC_MIN(a->layers.count, b->layers.count); id++) {
        const sc_layer *x = &a->layers.items[id], *y = &b->layers.items[id];
        if (!(sc_number_in(x->out_json, "zeros") - sc_number_in(x->in_json, "zeros") >= FEWEST_DROPPED) ||
            !sc_equal(x->name, y->name) || !y->out_json)
            continue;
        bool same_mask = sc_equal(sc_text_in(x->out_json, "mask"), sc_text_in(y->out_json, "mask"));
        bool same_batch = a->batch[1] == b->batch[1], replicated = x->in.hash == y->in.hash;
        if (same_mask == replicated) continue;
        /* Each rank may also drop its own way from a replicated input of its own shard. */
        bool sure = same_batch && same_mask && !sc_true_in(x->in_json, "signed");
        sc_finding *finding =
            sc_find(self->out,
                    sure                       ? SC_PROVES_BUG
                    : replicated && same_batch ? SC_LIKELY_CAUSE
                                               : SC_NOTE,
                    SC_KIND_DROPOUT_SEED_WRONG_GROUP, x->name, 1, SC_PHASE_FORWARD,
                    replicated   ? "ranks drop different elements of one replicated activation in `%s`"
                    : same_batch ? "every shard of the activation in `%s` gets the same dropout mask"
                                 : "ranks with different samples draw the same dropout mask in `%s`",
                    x->name);
        sc_add_ranks(self->out, finding, a, b);
        if (finding->effect != SC_NOTE || !same_batch) return;
    }
}

static int overflows(const sc_audit_rank *rank, int step) {
    int count = 0;
    SC_EACH_EVENT (event, rank, "cleared")
        count += event->step == step && sc_true_in(event->json, "overflow");
    return count;
}

static bool test_skips(sc_probing *self) {
    const sc_audit_rank *first = self->run->ranks.items;
    for (int step = 1; step <= self->run->steps; step++)
        SC_EACH_RANK (rank, self->run)
            if (overflows(rank, step) != overflows(first, step)) {
                sc_add_ranks(self->out,
                             sc_find(self->out, SC_PROVES_BUG, SC_KIND_OVERFLOW_SKIP_NOT_SHARED, "loss", step,
                                     SC_PHASE_UPDATE,
                                     "some ranks skipped a step for an overflow, and others took it"),
                             first, rank);
                return false;
            }
    return true;
}

/* The ledger's entries that start alike on two ranks and end apart. A program may mean that. */
static void note_buffers(sc_probing *self, const sc_audit_rank *a, const sc_audit_rank *b) {
    const sc_events *ours = sc_events_of(a, "state"), *theirs = sc_events_of(b, "state");
    for (size_t i = 0; i < SC_MIN(ours->count, theirs->count); i++) {
        const sc_json *x = ours->items[i].json, *y = theirs->items[i].json;
        double sums[4][3];
        for (int j = 0; j < 4; j++) sc_numbers_in(j % 2 ? y : x, j < 2 ? "start" : "sums", sums[j], 3);
        if (!sc_equal(sc_text_in(x, "name"), sc_text_in(y, "name")) || !sc_json_get(x, "start") ||
            sums[0][2] != sums[1][2] || sc_near(sums[2][2], sums[3][2], STATE_GAP))
            continue;
        SC_NOTE_THAT(self->out,
                     "`%s` starts equal on ranks %d and %d and then parts, which is right only for each "
                     "rank's own statistics",
                     sc_text_in(x, "name"), a->index, b->index);
        return;
    }
}

void sc_probe_copies(sc_probing *self) {
    const sc_audited *run = self->run;
    if (run->ranks.count == 1) {
        sc_add_clause(&self->skipped, "there is one rank");
        return;
    }
    if (!test_skips(self)) return; /* the ranks' steps no longer match */
    const sc_audit_rank *first = run->ranks.items;
    bool seen[2] = {false, false}; /* a rank with the first one's batch, and one with another */
    SC_EACH_RANK (rank, run) {
        bool same_batch = rank->batch[1] == first->batch[1];
        if (rank == first || rank->stage != first->stage || seen[same_batch]) continue;
        seen[same_batch] = true;
        test_masks(self, first, rank);
        note_buffers(self, first, rank);
    }
    sc_probe_weights(self);
    if (!sc_earliest(self->out, SC_PROVES_BUG)) test_batches(self);
    sc_finding *cause = sc_earliest(self->out, SC_LIKELY_CAUSE);
    if (cause) cause->effect = sc_earliest(self->out, SC_PROVES_BUG) ? SC_PROVES_BUG : SC_NOTE;
    if (!self->passed.size) sc_add_clause(&self->passed, "no rank repeats another's shard");
}
