/* Probe 5: does a token see a later one, another row, or another document? Only a model that is trained to
 * predict the next token is known to be meant not to. */
#include "audit/probes.h"

enum { ROWS, FUTURE }; /* in `kinds` */
/* A shared scale of fp8 leaks less than this share of what the changed tokens moved, and into every token.
 * A mask that is off by one leaks as little in a long row, but into one token alone. */
static const double PLAIN_LEAK = 0.01;

static const struct {
    const char *kind, *seen, *apart, *next;
} kinds[] = {{"rows", "a row sees another row", "rows are independent",
              "check the reshapes here, and the axis of any gather, scatter or all-to-all"},
             {"future", "a token sees later tokens", "no token sees a later one",
              "check the causal mask of this module"},
             {"documents", "packed documents see each other", "packed documents are apart",
              "give the attention a mask for each document, or a kernel that reads their borders"}};

static const sc_json *probe_on(const sc_audit_rank *rank, const char *kind) {
    SC_EACH_EVENT (event, rank, "leak") {
        const char *last = sc_text_in(sc_json_get(event->json, "last"), "class");
        if (sc_equal(sc_text_in(event->json, "kind"), kind) &&
            sc_number_in(sc_json_get(event->json, "last"), "changed") > 0 && !sc_ends_with(last, "Embedding"))
            return event->json;
    }
    return NULL;
}

bool sc_rows_are_apart(const sc_audited *run, const sc_audit_rank *rank, bool *causal) {
    const sc_json *probe = probe_on(rank, kinds[ROWS].kind);
    *causal = sc_true_in(probe, "causal");
    return sc_number_in(sc_json_get(probe, "last"), "leak") <= sc_forward_noise(run);
}

bool sc_mixes_by_design(const sc_json *call) {
    static const char *const words[] = {"batchnorm", "moe",   "expert", "router", "mixture",
                                        "switch",    "quant", "fp8",    "float8", NULL};
    return sc_mentions(sc_text_in(call, "module"), words) || sc_mentions(sc_text_in(call, "class"), words);
}

/* Where ranks split a sequence, one rank's changed tokens are rightly another's past. But not every rank's.
 */
static bool may_be_another_ranks_past(const sc_audited *run, const sc_json *probe) {
    bool differ = false, everywhere = true;
    SC_EACH_RANK (rank, run) {
        const sc_json *own = probe_on(rank, "future");
        differ |= rank->batch[1] != run->ranks.items[0].batch[1];
        everywhere &= own && sc_number_in(sc_json_get(own, "last"), "least") > sc_forward_noise(run);
    }
    return differ && !everywhere && sc_true_in(probe, "communicates");
}

/* An autoencoder of text reads all of it, and then predicts it token by token. */
static bool encodes_what_it_decodes(const sc_audit_rank *rank) {
    bool encodes = false;
    SC_EACH_EVENT (event, rank, "leak") {
        SC_JSON_EACH (module, sc_json_get(event->json, "reached")) {
            const char *name = sc_json_string(module, "");
            encodes |= sc_mentions(name, (const char *[]){"encod", NULL}) &&
                       !sc_mentions(name, (const char *[]){"pos", NULL});
        }
        SC_JSON_EACH (module, sc_json_get(event->json, "reached"))
            if (encodes && sc_mentions(sc_json_string(module, ""), (const char *[]){"decod", NULL}))
                return true;
    }
    return false;
}

static void test_kind(sc_probing *self, size_t index) {
    const sc_audited *run = self->run;
    bool tested = false;
    SC_EACH_RANK (rank, run) {
        const sc_json *probe = probe_on(rank, kinds[index].kind), *first = NULL;
        tested |= probe != NULL;
        if (!probe || !(sc_number_in(sc_json_get(probe, "last"), "leak") > sc_forward_noise(run))) continue;
        SC_JSON_EACH (call, sc_json_get(probe, "moved"))
            if (!first && sc_number_in(call, "leak") > sc_forward_noise(run)) first = call;
        const char *name = *sc_text_in(first, "module") ? sc_text_in(first, "module") : "model";
        if (!sc_true_in(probe, "causal") || sc_mixes_by_design(first) ||
            (index == FUTURE && encodes_what_it_decodes(rank))) {
            sc_add_clause(&self->skipped, "%s in `%s` (%s), which may be meant", kinds[index].seen, name,
                          sc_text_in(first, "class"));
        } else if (index == FUTURE && may_be_another_ranks_past(run, probe)) {
            sc_add_clause(&self->skipped,
                          "the ranks seem to split each sequence, so its order was not tested");
        } else {
            double leak = sc_number_in(first, "leak");
            bool plain = leak > PLAIN_LEAK * sc_number_in(first, "changed") ||
                         PLAIN_LEAK * leak > sc_number_in(first, "typical");
            sc_finding *finding =
                sc_find(self->out, plain ? SC_PROVES_BUG : SC_NOT_COMPARED,
                        index == ROWS && sc_true_in(probe, "communicates") ? SC_KIND_EXCHANGE_WRONG_AXIS
                                                                           : SC_KIND_UNEXPLAINED,
                        name, self->slopes.step, SC_PHASE_FORWARD, "%s, first in the output of `%s`",
                        kinds[index].seen, name);
            finding->error = leak, finding->limit = sc_forward_noise(run);
            finding->next = kinds[index].next;
            sc_add_ranks(self->out, finding, rank, rank);
        }
        return;
    }
    if (tested) sc_add_clause(&self->passed, "%s", kinds[index].apart);
    if (!tested && index == FUTURE)
        sc_add_clause(&self->skipped,
                      "the causal mask was not tested, as this is no model of the next token");
}

void sc_probe_leaks(sc_probing *self) {
    if (sc_unrepeated_call(self->run) || !sc_events_of(self->run->ranks.items, "leak")->count) {
        sc_add_clause(&self->skipped, "no pass could be replayed");
        return;
    }
    for (size_t i = 0; i < SC_COUNT(kinds); i++) test_kind(self, i);
}
