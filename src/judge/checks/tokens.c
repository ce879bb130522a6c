/* For a language model that only infers: does each token get the reference's log-probabilities? */
#include <inttypes.h>

#include "judge/checks/check.h"
#include "judge/tokens.h"

static const double FLIPPED_SHARE = 0.25; /* of the tokens: what a few flipped experts move */

static const char *other_text(sc_arena *arena, const sc_token_facts *all) {
    const sc_prefix *own = &all->tree.items[all->missing];
    if (all->ref->by_sample) return sc_format(arena, "the test did not read sample %d", own->sequence);
    return sc_format(arena,
                     "in sequence %d the reference has token %" PRId64
                     " at position %d, and the test %" PRId64
                     ": they read other text, or use other tokenizers",
                     own->sequence, own->id, own->position, all->other->id);
}

static void check_cover(const sc_token_facts *all, sc_findings *out) {
    const sc_prefix *own = &all->tree.items[all->missing];
    sc_finding *finding = NULL;
    if (all->cover == SC_OTHER_TEXT) {
        finding = sc_find(out, SC_JOBS_DIFFER, SC_KIND_DATA_ORDER, "input", 1, SC_PHASE_INPUT, "%s",
                          other_text(out->arena, all));
        finding->next = "give both runs the same input; for text, the same tokenizer and special tokens";
    } else if (all->cover == SC_OTHER_CHOICES) {
        finding = sc_find(out, SC_JOBS_DIFFER, SC_KIND_HIDDEN_DEFAULT, "input", 1, SC_PHASE_INPUT,
                          "the reference always takes the likeliest token, and the test does not");
        finding->next = "give both runs the same temperature, penalties and other settings for sampling";
    } else if (all->cover) {
        finding = sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, "input", 1, SC_PHASE_INPUT,
                          all->ref->by_sample           ? "the test did not read sample %d"
                          : all->cover == SC_TEXT_PARTS ? "the runs go on with other tokens in sequence %d"
                                                        : "the test does not read all of sequence %d",
                          own->sequence);
        finding->next = all->cover == SC_TEXT_PARTS
                            ? "`shardcheck check` makes a test that samples follow the reference; for a beam "
                              "search, let both runs score one fixed text"
                            : "let both runs infer on the same inputs, in at most 256 calls";
    }
    if (finding) sc_add_token(all, finding, all->missing, NULL);
}

static bool has_experts(const sc_trace *trace) {
    SC_EACH (const sc_parameter, parameter, &trace->ranks[0].parameters)
        if (strcasestr(parameter->name, "expert")) return true;
    return false;
}

static void add_doubts(const sc_facts *facts, sc_findings *out, sc_token_gap gap) {
    const sc_token_facts *all = facts->tokens;
    const sc_layer *proof = all->proof;
    if (!all->twin && gap.error < facts->arithmetic->assumed_doubt * gap.limit)
        sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, proof->name, 1, SC_PHASE_FORWARD,
                "with no twin, a difference of this size may still be rounding")
            ->next = "use `shardcheck check`";
    if (proof->precision->narrow && has_experts(facts->ref) &&
        proof->wrong <= FLIPPED_SHARE * proof->compared)
        sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, proof->name, 1, SC_PHASE_FORWARD,
                "a few tokens differ, as when rounding sends one to another expert")
            ->next = "compare the runs in fp32";
}

/* As `coarse_kernel` does for other programs. With weights that are known to agree, little else is left. */
static void check_coarse_product(const sc_facts *facts, sc_findings *out) {
    const sc_token_facts *all = facts->tokens;
    const sc_layer *origin = all->origin;
    const char *type = origin->test ? sc_type_of_product_error(origin->error) : NULL;
    if (!type || facts->arithmetic->narrow) return;
    if (facts->opaque || !facts->same_start || !sc_is_product(all, origin) ||
        origin->wrong < origin->compared || !sc_equal(sc_origin_maker(all), origin->name)) {
        SC_NOTE_THAT(out,
                     "an error of %.1e is also what 16 bits give: rule out a kernel or a cache with them",
                     origin->error);
        return;
    }
    sc_find(out, SC_JOBS_DIFFER, SC_KIND_PRECISION_FLAGS, origin->name, 1, SC_PHASE_FORWARD,
            "its product is off by %.1e, as when one run's kernel rounds fp32 operands to %s", origin->error,
            type)
        ->next = "multiply in full fp32 in both runs, and check again";
}

static void report_mismatch(const sc_facts *facts, sc_findings *out) {
    const sc_token_facts *all = facts->tokens;
    int final = facts->inference && facts->test->world > 1 ? sc_final_output(facts->inference) : -1;
    bool by_layout = final >= 0 && facts->inference->seen[final].type != SC_COPIES &&
                     facts->inference->seen[final].type != SC_SLICES;
    /* With no tensor it is traced as in training, which knows the faults of parallel layouts. */
    sc_find(out, SC_MISMATCH, SC_KIND_UNEXPLAINED, by_layout ? NULL : sc_origin_maker(all), 1,
            SC_PHASE_FORWARD, "a token's values differ");
    add_doubts(facts, out, sc_gap_at(all, all->proof, all->wrong));
    if (!by_layout) check_coarse_product(facts, out);
}

static void check_compared(const sc_facts *facts, sc_findings *out) {
    const sc_token_facts *all = facts->tokens;
    int compared = all->scores.compared;
    SC_EACH (const sc_layer, layer, &all->layers) {
        if (!layer->ref->returned) continue;
        compared += layer->decides ? layer->compared : 0;
        if (!layer->compared)
            SC_NOTE_THAT(out, "`%s` was not compared: the test returns nothing like it", layer->name);
        else if (layer->wrong && !layer->decides)
            sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, layer->name, 1, SC_PHASE_FORWARD,
                    "its integers differ in %d of %d samples, which near ties may explain", layer->wrong,
                    layer->compared)
                ->next = "let both runs return the scores that they choose from";
    }
    if (!compared && !all->cover)
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_FORWARD,
                "the runs return no floating output of one size for the same input")
            ->next = "let both return the same tensor, with the batch on its first axis";
    if (all->other_outputs && facts->opaque)
        SC_NOTE_THAT(out, "outputs with no row for each %s, such as a cache or a loss, were not compared",
                     all->ref->by_sample ? "sample" : "token");
}

sc_outcome sc_check_tokens(const sc_facts *facts, sc_findings *out) {
    const sc_token_facts *all = facts->tokens;
    if (!sc_judged_by_tokens(facts)) {
        if (all && all->cover == SC_OTHER_TEXT) SC_NOTE_THAT(out, "%s", other_text(out->arena, all));
        if (facts->opaque)
            sc_find(
                out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_INPUT,
                "an engine is compared only with a program that infers, in a full trace, on the same inputs")
                ->next = "give both models their batch as the first argument, and use `--trace full`";
        return sc_outcome_of(out) == SC_FAILED ? SC_FAILED : SC_NOT_TESTED;
    }
    if (all->proof) {
        report_mismatch(facts, out);
        return SC_FAILED;
    }
    check_cover(all, out);
    check_compared(facts, out);
    return sc_outcome_of(out);
}
