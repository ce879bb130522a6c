/* facts -> checks -> decide -> diagnose, and what another round of launches could still settle. */
#include "check/compare.h"

#include "diagnose/diagnose.h"
#include "judge/blocks.h"
#include "judge/checks/check.h"
#include "judge/draws.h"
#include "judge/tokens.h"

typedef struct {
    const sc_runs *runs;
    sc_arena arena;
    sc_verdict *verdict;
    sc_follow_up follow_up;
} comparison;

static void ask_about_sketches(comparison *self, const sc_facts *facts) {
    const sc_findings *findings = &self->verdict->findings;
    sc_follow_up *asked = &self->follow_up;
    const sc_origin *origin = facts->origin;
    asked->same_masks = origin && origin->by_sketches && origin->phase > SC_PHASE_LOSS &&
                        (sc_first_random_pass(facts->ref, NULL) || sc_first_random_pass(facts->test, NULL));
    if (facts->ref->outlined) {
        asked->start_values = asked->other_start = !facts->same_start || asked->unseeded;
        SC_EACH (const sc_finding, finding, findings)
            asked->start_values |=
                finding->phase == SC_PHASE_INIT &&
                (finding->answer != SC_INCONCLUSIVE || self->verdict->answer == SC_INCONCLUSIVE);
    }
    sc_focus focus = sc_focus_for(&self->verdict->arena, facts, findings->items);
    asked->ref_focus = focus.ref;
    asked->test_focus = focus.test;
    asked->focus_step = focus.step;
}

/* The mismatch gets its name, and keeps the class that the decision gave it. */
static void diagnose(comparison *self, sc_facts *facts) {
    sc_verdict *verdict = self->verdict;
    const sc_origin *first = facts->origin,
                    *origin = facts->origin = verdict->answer == SC_BUG ? sc_sharpest_origin(first) : first;
    sc_finding named = sc_diagnose(&verdict->arena, origin),
               *mismatch = sc_earliest(&verdict->findings, SC_MISMATCH);
    if (verdict->answer == SC_BUG) verdict->heat_map = sc_heat_map_of(&verdict->arena, origin);
    if (mismatch) {
        named.answer = mismatch->answer;
        named.scope = mismatch->scope;
        named.step = first->step;
        *mismatch = named;
    }
    bool no_signature =
        named.kind == SC_KIND_UNEXPLAINED || (named.phase == SC_PHASE_GRAD && isnan(named.factor));
    self->follow_up.test_twin |= no_signature && sc_may_be_kernel_noise(first);
}

static void ask_about_tokens(comparison *self, const sc_facts *facts) {
    const sc_token_facts *all = facts->tokens;
    sc_follow_up *asked = &self->follow_up;
    sc_finding *mismatch = sc_earliest(&self->verdict->findings, SC_MISMATCH);
    if (mismatch && all->proof)
        asked->other_rotary = sc_name_token(&self->verdict->findings, facts, mismatch);
    asked->same_prompts = all->cover != SC_OTHER_TEXT;
    asked->other_choices = all->cover == SC_OTHER_CHOICES;
    asked->follow = all->cover == SC_TEXT_PARTS && self->verdict->answer != SC_BUG;
    for (size_t prefix = 1; all->twin && prefix < all->tree.count; prefix++)
        asked->twin_follows |= !all->twin->at[prefix].count;
}

static bool only_too_wide(const sc_verdict *verdict) {
    bool wide = false;
    SC_EACH (const sc_finding, finding, &verdict->findings) {
        if (finding->effect != SC_NOT_COMPARED) return false;
        wide |= finding->kind == SC_KIND_WIDE_LIMITS;
    }
    return wide;
}

static sc_status compare(void *context, sc_error *err) {
    comparison *self = context;
    sc_facts facts;
    SC_TRY(sc_facts_gather(&self->arena, self->runs, &facts, err));
    sc_verdict *verdict = self->verdict = sc_verdict_new(facts.sketched ? "sketches" : "tensors");
    verdict->ref = sc_strdup(&verdict->arena, facts.ref->folder);
    verdict->test = sc_strdup(&verdict->arena, facts.test->folder);
    sc_decision decision = sc_verdict_decide(verdict, sc_run_checks(&facts, verdict));
    const sc_step_facts *last = &facts.at[facts.compared_steps];
    bool host_draws = sc_other_host_draws(&facts), noise = host_draws ||
                                                           sc_first_random_pass(facts.ref, NULL) ||
                                                           sc_first_random_pass(facts.test, NULL);
    if (facts.steps || !facts.ref->lead_in)
        self->follow_up = (sc_follow_up){
            .pinned = decision.wants_pinning,
            .unstirred = facts.steering_failed && facts.test->stir && decision.answer == SC_INCONCLUSIVE,
            .other_precision = facts.twins.count && sc_arithmetic_differs(sc_trace_arithmetic(facts.ref),
                                                                          sc_trace_arithmetic(facts.test)),
            .test_twin = self->runs->across_precisions && facts.twin_scale > 1 && !facts.test_twin,
            /* Also in fp32, whose products may be coarser than they say. */
            .too_wide = only_too_wide(verdict) && facts.coarsest.type != SC_F64,
            .unseeded = facts.twins.count && !facts.has_twin,
            .same_counts = (last->loss.known && !last->loss.wrong && !last->wrong_factor &&
                            last->batch.stale_count == 1 && !facts.arithmetic->narrow) ||
                           (facts.blocks.count > 2 && sc_wrong_blocks(&facts) == 1),
            .noise = noise,
            .replayable = facts.draws.replayable && !host_draws,
            .sampled = facts.draws.other_sample && facts.draws.same_prompts,
            .host_seeded = host_draws,
            .norms_frozen = !facts.test->norms_frozen && sc_statistics_see_other_rows(&facts)};
    self->follow_up.agreed = facts.compared_steps && !facts.parted && facts.same_start &&
                             !facts.steering_failed && decision.answer != SC_BUG &&
                             decision.answer != SC_SETUP;
    if (facts.test->seam.next && self->follow_up.agreed) self->follow_up.seam_drift = sc_seam_drift(&facts);
    /* The test may have the frozen model's results from the trained one, which was stirred. */
    bool fed_apart = facts.ref->is_fed && !facts.test->is_fed && decision.answer == SC_BUG;
    self->follow_up.unstirred |= facts.stirred_apart || fed_apart;
    if (facts.origin) diagnose(self, &facts);
    if (sc_judged_by_tokens(&facts)) ask_about_tokens(self, &facts);
    if (facts.sketched && verdict->findings.count) ask_about_sketches(self, &facts);
    sc_summarise(verdict, &facts);
    /* Only now has a kind that the layout rules out become `unexplained`. */
    self->follow_up.parts = sc_parts_to_try(&facts, verdict);
    self->follow_up.graph_pools = self->follow_up.parts && sc_graph_pools(&facts, self->follow_up.parts);
    sc_describe_evidence(verdict, &facts);
    /* A pinned rerun follows a report that has said it. */
    if (!facts.test->pinned && !facts.test->dropout_off) sc_describe_environment(verdict, &facts);
    return SC_OK;
}

sc_status sc_judge_traces(const sc_runs *runs, sc_verdict **out, sc_follow_up *follow_up, sc_error *err) {
    comparison self = {runs};
    sc_status status = sc_guard(compare, &self, err);
    sc_arena_free(&self.arena);
    *out = status == SC_OK ? self.verdict : NULL;
    if (!*out) sc_verdict_free(self.verdict);
    if (follow_up) *follow_up = self.follow_up;
    return status;
}
