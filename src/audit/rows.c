/* Probe 4, by trial: the last step began with a batch of rows from the step before, at the same weights. Did
 * each give the same output, and get the same gradient back? A factor on all of them says nothing, since the
 * program may have counted its labels before they were dealt. Their factors beside each other do. */
#include "audit/probes.h"

enum { MOST_ROWS = 8 };

/* A micro-batch that rows came from. */
typedef struct {
    double backward, labels; /* `labels`: as many as got a gradient, times some constant */
    double weight;           /* of its rows there, over their weight side by side with the others' */
} source;

typedef struct {
    source items[MOST_ROWS];
    int count, rows;
} sources;

/* None unless each row's gradient is the same up to one factor for its source. */
static sources sources_on(const sc_audited *run, const sc_audit_rank *rank) {
    sources found = {0};
    SC_EACH_EVENT (event, rank, "dealt_row") {
        double before[SC_DIGEST_SUMS], now[SC_DIGEST_SUMS], backward = sc_number_in(event->json, "backward"),
                                                            weight;
        sc_numbers_in(event->json, "before", before, SC_DIGEST_SUMS);
        sc_numbers_in(event->json, "sums", now, SC_DIGEST_SUMS);
        double misfit = sc_digest_fit(before, now, &weight);
        if (isnan(weight) && sc_digest_fit(before, before, &(double){0}) == 1) continue; /* it has no label */
        int at = 0;
        while (at < found.count && found.items[at].backward != backward) at++;
        if (at == MOST_ROWS || !(misfit <= sc_copy_limit(run) && weight > 0)) return (sources){0};
        if (at == found.count)
            found.items[found.count++] = (source){backward, sc_number_in(event->json, "labels"), weight};
        if (!sc_near(weight, found.items[at].weight, fmax(SC_EXACT_WEIGHT, sc_copy_limit(run))))
            return (sources){0};
        found.rows++;
    }
    return found;
}

/* Returns whether the micro-batches gave their rows the same weight. */
static bool test_weights(sc_probing *self, const sources *found) {
    const source *first = found->items, *odd = first;
    bool by_count = true;
    for (const source *one = first; one < first + found->count; one++) {
        by_count &= sc_near(one->weight * one->labels, first->weight * first->labels, SC_EXACT_WEIGHT);
        if (fabs(log(one->weight / first->weight)) > fabs(log(odd->weight / first->weight))) odd = one;
    }
    double ratio = fmax(odd->weight / first->weight, first->weight / odd->weight);
    if (ratio - 1 <= fmax(SC_UNEVEN_WEIGHT, sc_copy_limit(self->run))) return true;
    if (by_count)
        sc_find(
            self->out, isnan(self->slopes.factor) ? SC_NOT_COMPARED : SC_PROVES_BUG, SC_KIND_MEAN_OF_MEANS,
            "loss", SC_AUDIT_STEPS - 1, SC_PHASE_LOSS,
            "each micro-batch divides by its own count of labels, so a row's gradient changed when it was "
            "dealt again")
            ->error = ratio - 1;
    else if (found->rows > found->count && sc_near(ratio, round(ratio), SC_EXACT_WEIGHT))
        sc_find(self->out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, "loss", SC_AUDIT_STEPS - 1, SC_PHASE_LOSS,
                "a row counts %.0f times as much in one micro-batch as in another", ratio)
            ->next = "scale the loss of every micro-batch alike, the last one too";
    else
        sc_add_clause(&self->skipped,
                      "a row's weight depends on its micro-batch, as in a loss over a whole batch");
    return false;
}

/* In its place, while the rows moved: a draw, or a tensor that was not dealt. */
static bool something_stayed(const sc_audit_rank *rank) {
    bool stayed = false;
    SC_EACH_EVENT (event, rank, "dealt") stayed |= sc_true_in(event->json, "stayed");
    for (int host = 0; host < 2; host++)
        SC_EACH_EVENT (event, rank, host ? "host_random" : "random")
            stayed |= event->step >= SC_AUDIT_STEPS - 1;
    return stayed;
}

/* Returns whether a row's output stayed the same in another place. The row that kept its place shows that all
 * of a row's data was dealt, and that nothing is carried over. */
static bool test_places(sc_probing *self, const sc_audit_rank *rank) {
    double noise = sc_forward_noise(self->run);
    const sc_json *first = NULL, *last = NULL;
    SC_EACH_EVENT (event, rank, "dealt_call") {
        const sc_json *call = last = event->json;
        if (!first && sc_number_in(call, "kept") <= noise && sc_number_in(call, "moved") > 10 * noise &&
            sc_number_in(call, "changed") > noise)
            first = call;
    }
    if (!last || sc_number_in(last, "moved") <= 10 * noise) return true;
    bool causal = false;
    if (!first || !(sc_number_in(last, "kept") <= noise) || something_stayed(rank) ||
        !sc_rows_are_apart(self->run, rank, &causal))
        return false;
    /* Experts with a capacity favour early rows, and change only the tokens that they drop. */
    if (!(sc_number_in(first, "typical") > noise) || sc_mixes_by_design(first)) return false;
    /* Any other module may have a setting for each row that is in no tensor, such as its adapter. */
    static const char *const words[] = {"position", "pos_", "embed", "rotary", "rope", NULL};
    bool sure = causal && (sc_mentions(sc_text_in(first, "module"), words) ||
                           sc_mentions(sc_text_in(first, "class"), words));
    const char *name = *sc_text_in(first, "module") ? sc_text_in(first, "module") : "model";
    sc_finding *finding = sc_find(
        self->out, sure ? SC_PROVES_BUG : SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, name, SC_AUDIT_STEPS,
        SC_PHASE_FORWARD, "a row gives another output in another place of its batch, first in `%s`", name);
    finding->error = sc_number_in(first, "moved"), finding->limit = 10 * noise;
    finding->next =
        "check the axes here: positions or a mask may run along the batch, not along the sequence";
    sc_add_ranks(self->out, finding, rank, rank);
    return false;
}

void sc_probe_rows(sc_probing *self) {
    const char *missed = NULL;
    sources most = {0};
    size_t findings = self->out->count, skipped = self->skipped.size;
    SC_EACH_RANK (rank, self->run) {
        SC_EACH_EVENT (event, rank, "dealt")
            if (!missed) missed = sc_json_string(sc_json_get(event->json, "missed"), NULL);
        if (!sc_events_of(rank, "dealt_row")->count || self->run->steps < SC_AUDIT_STEPS) continue;
        sources found = sources_on(self->run, rank);
        if (test_places(self, rank) && found.rows > 1 && test_weights(self, &found) && found.rows > most.rows)
            most = found;
        if (self->out->count > findings || self->skipped.size > skipped) return;
        missed = "a row's gradient depends on more than that row, such as noise or the rest of its batch";
    }
    if (most.rows)
        sc_add_clause(&self->passed, "%d rows%s got the same gradient when they were dealt again", most.rows,
                      most.count > 1 ? sc_format(self->run->arena, " of %d micro-batches", most.count) : "");
    else
        sc_add_clause(&self->skipped, "%s%s",
                      missed ? "rows could not be dealt again: " : "no rows were dealt again",
                      missed ? missed : "");
}
