/* Probe 4: would the same rows give the same gradient, if they were dealt otherwise over micro-batches and
 * ranks? For PyTorch's own losses backward shows each label's weight. rows.c judges rows that were dealt
 * again. */
#include "audit/probes.h"
#include "diagnose/source.h"

/* One call of a loss function. */
typedef struct {
    const sc_audit_rank *rank;
    double labels, weight, rows;
} share;

typedef struct {
    SC_VEC(share) shares;  /* without those that a lower rank has too */
    int ranks;             /* that have any */
    bool alone;            /* they are the whole loss */
    const char *of_values; /* the loss function, if each value of its target is a label */
    double factor, scale;  /* ours on the loss, and the program's */
} weighting;

/* Several views of one batch have its labels. Labels that other steps have too tell nothing. */
static bool repeats_its_labels(const sc_audit_rank *rank, const sc_event *call) {
    bool repeats = false;
    SC_EACH_EVENT (other, rank, "weighting") {
        if (other == call || other->dropped ||
            !sc_equal(sc_text_in(other->json, "target"), sc_text_in(call->json, "target")))
            continue;
        if (other->step != call->step) return false;
        repeats = true;
    }
    return repeats;
}

/* None unless they all come from one line and one head, and weigh their own tokens alike. Several in one
 * backward are the losses of several heads or tasks too, and no parts of a batch. */
static weighting weighting_at(const sc_audited *run, int step) {
    weighting found = {.alone = true};
    sc_table seen = {0};
    const char *caller = NULL;
    SC_EACH_RANK (rank, run) {
        double explained = 0, loss = 0;
        size_t before = found.shares.count;
        int calls = 0, backwards = 0;
        const char *head = NULL;
        SC_EACH_EVENT (event, rank, "weighting") {
            const sc_json *json = event->json;
            if (event->step != step || event->dropped) continue;
            if (!caller) caller = sc_text_in(json, "caller");
            if (!head) head = sc_text_in(json, "head");
            if (!sc_equal(caller, sc_text_in(json, "caller")) || !sc_equal(head, sc_text_in(json, "head")) ||
                (!calls && repeats_its_labels(rank, event)) ||
                !sc_near(sc_number_in(json, "least"), sc_number_in(json, "most"), 1e-6))
                return (weighting){0};
            found.of_values = sc_text_in(json, "of_values");
            found.alone &= !sc_true_in(json, "masked"); /* its mean may be over the masked labels too */
            explained += sc_number_in(json, "share");
            if (sc_table_add(run->arena, &seen,
                             sc_hash_pair(sc_hash_string(sc_text_in(json, "value")), (uint64_t)calls++)))
                SC_PUSH(run->arena, &found.shares,
                        (share){rank, sc_number_in(json, "labels"), sc_number_in(json, "most"),
                                sc_number_in(json, "rows")});
        }
        SC_EACH_EVENT (event, rank, "backward") {
            if (event->step != step || event->dropped || !calls || sc_number_in(event->json, "loss") == 0)
                continue;
            loss += sc_number_in(event->json, "loss");
            backwards++;
            found.factor = sc_number_in(event->json, "factor");
            found.scale = sc_json_number(sc_json_get(event->json, "scale"), 1);
        }
        if (backwards && calls > backwards) return (weighting){0};
        found.ranks += found.shares.count > before;
        found.alone &= calls == backwards && sc_near(explained, loss, SC_EXACT_WEIGHT);
    }
    return found;
}

/* Each part has the same weight in all, whatever its count. With one row in each, that is a mean for each
 * row. So it is with as many pictures of another size. */
static bool test_means(sc_probing *self, const weighting *found, int step) {
    const share *first = found->shares.items;
    double widest = 0, within_a_rank = 0;
    SC_EACH (const share, one, &found->shares) {
        if (!sc_near(one->weight * one->labels, first->weight * first->labels, SC_EXACT_WEIGHT) ||
            one->rows < 2)
            return true;
        if (*found->of_values && one->rows == first->rows) continue;
        widest = fmax(widest, fabs(one->weight / first->weight - 1));
        if (one != first && one->rank == one[-1].rank)
            within_a_rank = fmax(within_a_rank, fabs(one->weight / one[-1].weight - 1));
    }
    if (widest <= SC_UNEVEN_WEIGHT) return true;
    bool accumulated = within_a_rank > SC_UNEVEN_WEIGHT;
    sc_finding *finding = sc_find(
        self->out, accumulated && !isnan(self->slopes.factor) ? SC_PROVES_BUG : SC_NOT_COMPARED,
        SC_KIND_MEAN_OF_MEANS, "loss", step, SC_PHASE_LOSS,
        "each %s divides by its own count of labels, so a token's weight depends on where it was dealt",
        accumulated ? "micro-batch" : "rank");
    finding->error = widest;
    return false;
}

/* The gradient is that of the mean loss times a total, which must not be a count of ranks or micro-batches.
 */
static void test_total(sc_probing *self, const weighting *found) {
    const sc_slopes *slopes = &self->slopes;
    const share *first = found->shares.items;
    double total = 0, on_a_token = slopes->factor * first->weight / found->factor;
    int measuring = 0;
    SC_EACH (const share, one, &found->shares) {
        total += slopes->factor * one->weight * one->labels / found->factor;
        if (one == first || one->rank != one[-1].rank) measuring++;
    }
    SC_EACH_RANK (rank, self->run)
        measuring -= sc_events_of(rank, "weighting")->count && !slopes->repeats[rank->index];
    bool is_sum = sc_near(on_a_token, 1, SC_EXACT_WEIGHT) ||
                  sc_near(first->weight / found->factor / found->scale, 1, SC_EXACT_WEIGHT);
    if (sc_ranks_step_alone(self->run, slopes->step) || !found->alone || measuring || slopes->inexact ||
        is_sum)
        return;
    double near = self->run->narrow ? 0.05 : SC_EXACT_WEIGHT, ranks = found->ranks,
           parts = (double)found->shares.count, micro = parts / ranks;
    sc_finding *finding = NULL;
    bool halved =
        sc_equal(found->of_values, "mse_loss") && sc_near(total, 0.5, near); /* as textbooks have it */
    if (sc_near(total, 1, near) || halved)
        sc_add_clause(&self->passed, "the gradient is that of the mean over all labels");
    else if (sc_near(total, first->labels / first->rows, near))
        return; /* a sum for each row */
    else if (sc_near(total, micro, near) || (micro > 1 && sc_near(total, parts, near)))
        finding = sc_find(
            self->out, SC_PROVES_BUG, SC_KIND_LOSS_NOT_DIVIDED, "loss", slopes->step, SC_PHASE_LOSS,
            "the mean losses of %.0f micro-batches are added up, so the gradient grows with their number",
            micro);
    else if (sc_near(total, ranks, near))
        finding = sc_find(
            self->out, SC_NOT_COMPARED, SC_KIND_GRAD_WRONG_DIVISOR, "gradients", slopes->step, SC_PHASE_GRAD,
            "the gradients of %.0f ranks' mean losses are added up, so the gradient grows with their number",
            ranks);
    else if (sc_near(1 / total, ranks, near) || sc_near(1 / total, micro, near) ||
             sc_near(1 / total, parts, near))
        finding = sc_find(
            self->out, SC_PROVES_BUG, SC_KIND_GRAD_WRONG_DIVISOR, "gradients", slopes->step, SC_PHASE_GRAD,
            "the gradient is the mean loss's divided by %.0f once more, so it shrinks with the number of %s",
            1 / total, sc_near(1 / total, ranks, near) ? "ranks" : "micro-batches");
    if (finding) finding->factor = total;
}

/* A warm-up, or a backward that only serves to change the input, is called from elsewhere or has the same
 * batch. */
static bool loses_a_micro_batch(const sc_audit_rank *rank, int step) {
    const char *dropped = NULL, *kept = NULL;
    double before = 0;
    SC_EACH_EVENT (event, rank, "cleared") {
        if (event->step != step) continue;
        if (sc_true_in(event->json, "overflow")) return false;
        before = sc_number_in(event->json, "before");
    }
    SC_EACH_EVENT (event, rank, "backward")
        if (event->step == step) *(event->dropped ? &dropped : &kept) = sc_text_in(event->json, "caller");
    if (!dropped || !sc_equal(dropped, kept)) return false;
    SC_SCRATCH(scratch);
    sc_table used = {0};
    for (int lost = 0; lost < 2; lost++)
        SC_EACH_EVENT (event, rank, "batch")
            if (event->step == step && (sc_number_in(event->json, "pass") < before) == lost &&
                sc_table_add(scratch, &used, sc_hash_string(sc_text_in(event->json, "hash"))) && lost)
                return true;
    return false;
}

/* Several models may each have a backward and a clip of their own, but not from one line. */
static bool clips_a_partial_sum(const sc_probing *self) {
    const sc_record *record = self->code ? self->code->ranks : NULL;
    const char *first = NULL;
    SC_EACH_EVENT (event, self->run->ranks.items, "backward") {
        if (!first) first = sc_text_in(event->json, "caller");
        if (event->step == 1 && (event->dropped || !sc_equal(first, sc_text_in(event->json, "caller"))))
            return false;
    }
    return record && sc_call_within_window(record, "clip", 1);
}

void sc_probe_dealing(sc_probing *self) {
    const sc_audited *run = self->run;
    if (clips_a_partial_sum(self))
        sc_find(self->out, SC_NOT_COMPARED, SC_KIND_CLIP_BEFORE_SUM, "grad_norm", 1, SC_PHASE_NORM,
                "the gradients are clipped after each micro-batch, so the early ones count for less");
    SC_EACH_RANK (rank, run)
        /* A program that puts the gradient together by hand has read those that it clears. */
        if (run->steps > 1 && loses_a_micro_batch(rank, 1) && loses_a_micro_batch(rank, 2) &&
            !sc_edited_gradient(run, 2)) {
            sc_find(
                self->out, SC_PROVES_BUG, SC_KIND_ACCUMULATION_LOST, "gradients", 1, SC_PHASE_GRAD,
                "the gradients are cleared between the micro-batches of a step, so only the last ones count");
            return;
        }
    size_t most = 0;
    bool even = true;
    for (int step = 1; step <= run->steps; step++) {
        weighting found = weighting_at(run, step);
        most = SC_MAX(most, found.shares.count);
        if (found.shares.count < 2) continue;
        if (!test_means(self, &found, step)) return;
        SC_EACH (const share, one, &found.shares)
            even &= sc_near(one->weight, found.shares.items[0].weight, SC_UNEVEN_WEIGHT);
        if (step == self->slopes.step && !isnan(self->slopes.factor)) test_total(self, &found);
    }
    if (!sc_earliest(self->out, SC_PROVES_BUG)) sc_probe_rows(self);
    if (most > 1 && even)
        sc_add_clause(&self->passed, "every label has the same weight in all %zu parts of a step", most);
    else
        sc_add_clause(&self->skipped,
                      most == 1 ? "the batch is in one part"
                      : most    ? "the parts of the batch are weighted by a rule of the program's own"
                                : "this loss does not show what weight each label has");
}
