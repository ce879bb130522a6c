/* What the wrong tokens of a language model have in common, and what was seen of the right ones. */
#include <inttypes.h>

#include "diagnose/diagnose.h"
#include "diagnose/signatures.h"
#include "judge/tokens.h"

static const double MOST = 0.75, /* of the wrong tokens show a signature, or it is none */
    NEARLY_ALL = 0.9,            /* of the tokens after the first */
    MOSTLY_OFFSET = 0.25;        /* of the error is left without the offset */

typedef struct {
    sc_arena *arena;
    const sc_facts *facts;
    const sc_token_facts *all;
    const sc_layer *layer; /* the origin if that token is wrong there, else the proof */
    sc_token_gap gap;      /* of the first wrong token there */
} view;

static const sc_prefix *prefix_at(const view *v, int prefix) { return &v->all->tree.items[prefix]; }

static const sc_token *ref_place(const view *v, int prefix) {
    return &v->all->ref->tokens.places.items[prefix_at(v, prefix)->place];
}

static int64_t position_given(const view *v, const sc_token *place, int prefix) {
    return place->given >= 0 ? place->given : prefix_at(v, prefix)->position;
}

/* Whether the test's row for a token is the reference's for its neighbour. A server may have shifted only the
 * values of the tokens that it chose. */
static bool holds_row_of(const view *v, const sc_layer *layer, sc_token_gap gap, int neighbour) {
    sc_row ref = sc_first_row(v->all->ref, layer->ref, neighbour),
           test = sc_row_at(v->all->test, layer->test, gap.place);
    if (layer->ref) return sc_row_error(&ref, &test) <= gap.limit;
    if (sc_compare_scores(&ref, &test).error <= gap.limit) return true;
    sc_row there = sc_first_row(v->all->test, NULL, neighbour);
    if (!test.ids.data || !there.ids.data) return false;
    test.ids = there.ids;
    test.values.shape.size[0] = 1;
    return sc_compare_scores(&ref, &test).error <= gap.limit;
}

/* 1 if most wrong tokens have the next token's row, -1 for the one before, or 0. */
static int shift_of(const view *v, const sc_layer *layer) {
    for (int shift = 1; shift >= -1; shift -= 2) {
        int tried = 0, fit = 0;
        for (int prefix = 1; prefix < (int)v->all->tree.count; prefix++) {
            int neighbour = shift > 0 ? prefix_at(v, prefix)->child : prefix_at(v, prefix)->parent;
            sc_token_gap gap = sc_gap_at(v->all, layer, prefix);
            if (!sc_gap_is_wrong(gap) || !sc_first_row(v->all->ref, layer->ref, neighbour).values.data)
                continue;
            tried++;
            fit += holds_row_of(v, layer, gap, neighbour);
        }
        if (fit > 1 && fit >= MOST * tried) return shift;
    }
    return 0;
}

static sc_signature of_scores(const view *v) {
    const sc_token_facts *all = v->all;
    if (!all->scores.wrong) return (sc_signature){0};
    int shift = shift_of(v, &all->scores), raised = 0;
    if (shift)
        return (sc_signature){SC_KIND_TOKEN_SHIFT,
                              shift > 0 ? "each token has the log-probabilities of the one after it"
                                        : "each token has the log-probabilities of the one before it"};
    for (int prefix = 1; prefix < (int)all->tree.count; prefix++) {
        sc_token_gap gap = all->score_gaps[prefix];
        if (!sc_gap_is_wrong(gap)) continue;
        sc_row ref = sc_first_row(all->ref, NULL, prefix), test = sc_row_at(all->test, NULL, gap.place);
        sc_score_gap seen = sc_compare_scores(&ref, &test);
        raised += seen.offset > 0 && seen.rest <= fmin(gap.limit, MOSTLY_OFFSET * seen.error);
    }
    if (raised < MOST * all->scores.wrong) return (sc_signature){0};
    return (sc_signature){SC_KIND_RENORMALISED,
                          "the likely tokens' log-probabilities are all too high by one amount, as when the "
                          "others are cut off by top-p or top-k and the rest is renormalised"};
}

/* Rotary positions may all start elsewhere, so a gap between two neighbours is the surer sign. */
static sc_signature of_arguments(const view *v) {
    const sc_token *place = v->gap.place, *theirs = ref_place(v, v->all->wrong);
    const sc_prefix *own = prefix_at(v, v->all->wrong);
    int64_t given = position_given(v, place, v->all->wrong),
            offset = given - position_given(v, theirs, v->all->wrong), offset_before = 0;
    if (own->parent)
        offset_before = position_given(v, &v->all->test->tokens.places.items[place->previous], own->parent) -
                        position_given(v, ref_place(v, own->parent), own->parent);
    bool sees_more = place->visible >= 0 && place->visible != own->position + 1 &&
                     place->visible != theirs->visible && !(own->parent && offset != offset_before);
    if (sees_more)
        return (sc_signature){SC_KIND_ATTENTION_MASK, sc_format(v->arena,
                                                                "the test's mask leaves %" PRId64
                                                                " places open to this token, and its "
                                                                "sequence has %d so far",
                                                                place->visible, own->position + 1)};
    if (!offset && !offset_before) return (sc_signature){0};
    return (sc_signature){SC_KIND_TOKEN_POSITIONS, sc_format(v->arena,
                                                             "the test gives this token position %" PRId64
                                                             ", and the reference %" PRId64,
                                                             given, given - offset)};
}

/* A table of positions or angles reads no activation, so a twin leaves it as it is. */
static sc_signature of_position_tables(const view *v) {
    SC_EACH (const sc_layer, layer, &v->all->layers) {
        if (layer == v->layer + 1) break;
        int shift = layer->wrong && layer->ref->output && layer->twin.typical == 0 ? shift_of(v, layer) : 0;
        if (shift && sc_gap_is_wrong(sc_gap_at(v->all, layer, v->all->wrong)))
            return (sc_signature){SC_KIND_TOKEN_POSITIONS,
                                  sc_format(v->arena,
                                            "`%s` gives tokens the values of the position %s theirs",
                                            layer->name, shift > 0 ? "after" : "before")};
    }
    return (sc_signature){0};
}

/* Attention over a single token depends on no query, key or angle. */
static bool spares_only_first_tokens(const view *v) {
    int first = 0, later = 0, wrong = 0;
    for (int prefix = 1; prefix < (int)v->all->tree.count; prefix++) {
        sc_token_gap gap = sc_gap_at(v->all, v->layer, prefix);
        if (!gap.place) continue;
        if (!prefix_at(v, prefix)->position && sc_gap_is_wrong(gap)) return false;
        *(prefix_at(v, prefix)->position ? &later : &first) += 1;
        wrong += sc_gap_is_wrong(gap);
    }
    return first && wrong >= (v->layer->precision->narrow ? MOST : NEARLY_ALL) * later;
}

static sc_signature of_attention(const view *v) {
    if (!spares_only_first_tokens(v)) return (sc_signature){0};
    SC_EACH (const sc_layer, layer, &v->all->layers)
        if (v->layer->ref && layer < v->layer && sc_is_product(v->all, layer) &&
            sc_is_permuted(v->all, layer, v->all->wrong))
            return (sc_signature){
                SC_KIND_ROTARY_LAYOUT,
                sc_format(v->arena,
                          "`%s` gives the reference's values in another order, and attention "
                          "is right only for each sequence's first token",
                          layer->name)};
    return (sc_signature){
        SC_KIND_UNEXPLAINED,
        "only each sequence's first token is right, so the fault is in how attention weighs "
        "tokens: in the rotary layout or angles, in queries or keys, or in their scale"};
}

/* Its input is right for all tokens and its output for none. Weights that are seen have a check of their own.
 */
static sc_signature of_weights(const view *v) {
    const sc_layer *layer = v->all->origin;
    if (!v->facts->opaque || !layer->test || !layer->ref->output || layer->wrong < layer->compared ||
        !layer->ref->module->parameters.count || layer->ref->returned)
        return (sc_signature){0};
    const sc_layer *input = sc_layer_of(v->all, layer->ref->module, layer->ref->call, false);
    if (input && (!input->compared || input->wrong)) return (sc_signature){0};
    return (sc_signature){SC_KIND_STALE_WEIGHT,
                          sc_format(v->arena,
                                    "its input is right and its output is wrong for every %s, so `%s` in the "
                                    "test was made with another weight",
                                    v->all->ref->by_sample ? "sample" : "token", layer->test->name)};
}

static sc_signature of_nothing_known(const view *v) {
    const sc_token_facts *all = v->all;
    const char *unit = all->ref->by_sample ? "samples" : "tokens";
    int decoded = 0;
    for (int prefix = 1; prefix < (int)all->tree.count; prefix++) {
        sc_token_gap gap = sc_gap_at(all, v->layer, prefix);
        decoded += sc_gap_is_wrong(gap) && gap.place->column < prefix_at(v, prefix)->position;
    }
    return (sc_signature){
        SC_KIND_UNEXPLAINED,
        sc_format(v->arena, "%s%s wrong for %d of %d %s%s",
                  all->origin->test || !all->origin->ref
                      ? ""
                      : "nothing in the test matches it or what follows, and ",
                  v->layer->ref ? "the output is" : "the log-probabilities are", v->layer->wrong,
                  v->layer->compared, unit,
                  decoded >= v->layer->wrong ? ", all of which read a cache of earlier ones" : "")};
}

bool sc_name_token(sc_findings *list, const sc_facts *facts, sc_finding *mismatch) {
    static sc_signature (*const signatures[])(const view *) = {
        of_weights, of_scores, of_arguments, of_position_tables, of_attention, of_nothing_known};
    const sc_token_facts *all = facts->tokens;
    sc_add_token(all, mismatch, all->wrong, sc_first_wrong_place(all));
    if (facts->origin) return false;
    view v = {list->arena, facts, all,
              sc_gap_is_wrong(sc_gap_at(all, all->origin, all->wrong)) ? all->origin : all->proof};
    v.gap = sc_gap_at(all, v.layer, all->wrong);
    sc_signature found = {0};
    for (size_t i = 0; !found.what; i++) found = signatures[i](&v);
    mismatch->kind = found.kind;
    mismatch->what = found.what;
    mismatch->next = sc_kind_advice(found.kind);
    mismatch->error = v.gap.error;
    mismatch->limit = sc_gap_is_wrong(v.gap) ? v.gap.limit : v.layer->limit;
    sc_add_rank(list, mismatch, all->test->tokens.passes.items[v.gap.place->pass].rank);
    return found.kind == SC_KIND_UNEXPLAINED && spares_only_first_tokens(&v);
}

static void add_reading(sc_verdict *verdict, const sc_layer *layer) {
    sc_token_gap worst = layer->worst;
    SC_PUSH(&verdict->arena, &verdict->readings,
            (sc_reading){sc_strdup(&verdict->arena, layer->name), 1, SC_PHASE_FORWARD, worst.error,
                         fmax(worst.noise, layer->twin.typical), worst.limit});
}

void sc_describe_tokens(sc_verdict *verdict, const sc_token_facts *all) {
    int layers = 0;
    SC_EACH (const sc_layer, layer, &all->layers) {
        /* Where the runs agree, a layer that differs is only held another way. */
        if (!layer->compared || !layer->ref->output || (layer->wrong && !all->proof)) continue;
        add_reading(verdict, layer);
        layers++;
    }
    if (all->ref->by_sample) {
        sc_verdict_fact(verdict, "compared", "%d samples, in %d layers and outputs", all->tokens, layers);
        return;
    }
    if (all->scores.compared) add_reading(verdict, &all->scores);
    int sequences = all->tree.items[0].leaves;
    sc_verdict_fact(verdict, "compared",
                    "%d tokens of %d sequence%s: the log-probabilities after %d, and %d layers", all->tokens,
                    sequences, sequences == 1 ? "" : "s", all->scores.compared, layers);
    if (!isnan(all->nats))
        sc_verdict_fact(
            verdict, "mean gap", "%.1e in the log-probability of the next token%s", all->nats,
            isnan(all->twin_nats) ? "" : sc_format(&verdict->arena, "; the twin's is %.1e", all->twin_nats));
    if (all->left_out && !all->cover)
        sc_verdict_note(verdict,
                        "%d tokens at the ends of the reference's sequences were not read by the test",
                        all->left_out);
}
