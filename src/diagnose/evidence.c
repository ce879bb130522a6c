/* What a report says of the evidence: the curve, each tensor's reading, and what `rounding` rests on. */
#include "diagnose/diagnose.h"
#include "judge/blocks.h"
#include "judge/changes.h"
#include "judge/resolution.h"
#include "judge/tokens.h"

static void add_curve(sc_verdict *verdict, const sc_facts *facts) {
    for (int step = 1; step <= facts->steps; step++) {
        const sc_step_facts *at = &facts->at[step];
        double test2 = 0;
        for (int whole = 0; whole < facts->wholes; whole++)
            test2 += sc_diff_test2(&at->gradients[whole].diff);
        SC_PUSH(&verdict->arena, &verdict->curve,
                (sc_curve_point){facts->ref->lead_in + step, at->loss.ref.mean, at->loss.test.mean,
                                 at->ref_norm, sqrt(test2), at->loss.factor});
    }
    if (verdict->curve.count && isfinite(verdict->curve.items[0].ref_loss))
        sc_verdict_fact(verdict, "loss", "%.7g against %.7g at step %lld%s%s",
                        verdict->curve.items[0].test_loss, verdict->curve.items[0].ref_loss,
                        (long long)verdict->curve.items[0].step,
                        facts->at[1].loss.factor == 1
                            ? ""
                            : sc_format(facts->arena, ", a factor of %.4g",
                                        verdict->curve.items[0].test_loss / verdict->curve.items[0].ref_loss),
                        facts->ref->stir ? " (steered, so not as in your log)" : "");
}

/* A name up to its first number, if more follows: "layers.3". */
static const char *numbered_part(sc_arena *arena, const char *name) {
    for (const char *at = name, *dot = strchr(at, '.'); dot; at = dot + 1, dot = strchr(at, '.'))
        if (at < dot && strspn(at, "0123456789") == (size_t)(dot - at) && (at > name || strchr(dot + 1, '.')))
            return sc_strndup(arena, name, (size_t)(dot - name));
    return NULL;
}

static void add_reading(sc_verdict *verdict, sc_reading reading) {
    reading.block = reading.alone ? sc_strdup(&verdict->arena, reading.block)
                                  : numbered_part(&verdict->arena, reading.tensor);
    reading.tensor = sc_strdup(&verdict->arena, reading.tensor);
    SC_PUSH(&verdict->arena, &verdict->readings, reading);
}

static void add_gradients(sc_verdict *verdict, const sc_facts *facts, int step) {
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        const sc_gradient *g = &facts->at[step].gradients[whole->index];
        const sc_module *block = sc_block_holding(whole->first);
        if (g->testable)
            add_reading(verdict, (sc_reading){whole->name, facts->ref->lead_in + step, SC_PHASE_GRAD,
                                              g->error / g->size, g->noise / g->size,
                                              sc_with_drift(facts, step, g->limit) / g->size,
                                              block ? block->name : NULL, step == facts->blocks.step});
    }
}

static void add_readings(sc_verdict *verdict, const sc_facts *facts) {
    for (int step = 1; step <= facts->compared_steps; step++) add_gradients(verdict, facts, step);
    if (facts->blocks.step && !facts->parted) add_gradients(verdict, facts, facts->blocks.step);
    for (int whole = 0; whole < facts->wholes && facts->no_gradients && facts->at[1].changes; whole++) {
        const sc_change *c = &facts->at[1].changes[whole];
        if (c->testable)
            add_reading(verdict, (sc_reading){sc_whole_at(facts, whole)->name, facts->ref->lead_in + 1,
                                              SC_PHASE_UPDATE, c->error / c->size, c->noise / c->size,
                                              c->limit / c->size});
    }
    if (sc_judged_by_tokens(facts)) {
        sc_describe_tokens(verdict, facts->tokens);
        return;
    }
    for (size_t i = 0; facts->inference && i < facts->inference->sites.count; i++) {
        const sc_site *site = &facts->inference->sites.items[i];
        const sc_activation *seen = &facts->inference->seen[i];
        /* Such as the rows of padding, which two kernels rightly fill in different ways. */
        if (verdict->answer == SC_ROUNDING && !(seen->error <= seen->limit) && seen->type != SC_UNRELATED)
            sc_verdict_note(verdict,
                            "some values inside the model differ, but none that its outputs depend on");
        else if (seen->type != SC_UNRELATED && site->output && !seen->offset)
            add_reading(verdict, (sc_reading){sc_module_name(site->module), 1, SC_PHASE_FORWARD, seen->error,
                                              seen->noise, seen->limit});
    }
}

static bool weights_moved(const sc_facts *facts) {
    int moved = 0, trained = 0;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        const sc_entry *first = NULL, *last = NULL;
        SC_EACH (const sc_entry *const, entry, &whole->first->tensors)
            if ((*entry)->moment == SC_AT_WEIGHT) *(first ? &last : &first) = *entry;
        trained += whole->first->parameter->trainable;
        moved += last && first->hash != last->hash;
    }
    return 2 * moved > trained;
}

/* Narrow weights or state give the updates a loose limit. */
static bool updates_are_coarse(const sc_facts *facts) {
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        const sc_optimizer_group *group = whole->used ? sc_group_of(whole->first, 1) : NULL;
        bool narrow = sc_type_precision(whole->start.tensor.dtype)->narrow;
        if (group &&
            (group->state_bits || (narrow && (group->draws || sc_rule_of(group) != SC_RULE_ELEMENT_WISE))))
            return true;
    }
    return false;
}

static void describe_rounding(sc_verdict *verdict, const sc_facts *facts) {
    const sc_reading *worst = NULL;
    SC_EACH (const sc_reading, reading, &verdict->readings)
        if (!worst || reading->error / reading->limit > worst->error / worst->limit) worst = reading;
    if (worst)
        sc_verdict_fact(verdict, "largest",
                        "%.1e relative in `%s`; rounding alone gives %.1e, and the limit is %.1e",
                        worst->error, worst->tensor, worst->noise, worst->limit);
    if (!facts->steps) return;
    sc_table names = {0};
    SC_EACH (const sc_reading, reading, &verdict->readings)
        sc_table_add(facts->arena, &names, sc_hash_string(reading->tensor));
    sc_table trained = {0};
    SC_EACH (const sc_whole, whole, &facts->reference->wholes)
        if (whole->first->parameter->trainable)
            sc_table_add(facts->arena, &trained, sc_hash_string(whole->name));
    sc_verdict_fact(verdict, "compared", "%zu%s %s%s over %d step%s, in %s, on %d rank%s against %d",
                    names.count,
                    trained.count > names.count ? sc_format(facts->arena, " of %zu", trained.count) : "",
                    facts->no_gradients ? "updates" : "gradients",
                    (facts->steered || facts->by_hand) && !facts->no_gradients && weights_moved(facts)
                        ? " and their updates"
                        : "",
                    facts->ref->seam.after + facts->compared_steps,
                    facts->ref->seam.after + facts->compared_steps > 1 ? "s" : "",
                    sc_arithmetic_label(facts->arena, facts->coarsest), facts->test->world,
                    facts->test->world > 1 ? "s" : "", facts->ref->world);
    if (facts->steered && !weights_moved(facts))
        sc_verdict_note(
            verdict, "the learning rate is too small to move most weights, so the updates were not tested");
    else if (facts->steered && updates_are_coarse(facts))
        sc_verdict_note(verdict, "narrow weights or state round away much of this optimizer's update, so a "
                                 "fault in it could hide: check with both in fp32 too");
    if (facts->no_gradients)
        sc_verdict_note(verdict,
                        "the gradients that the update uses were not seen, so only the weights' changes were "
                        "compared; a rule such as Adam's hides a factor on a gradient");
    else if (facts->by_hand)
        sc_verdict_note(
            verdict,
            "after the first step only a wide gap would show, and a clip can hide a factor on all gradients");
    else if (!facts->steered)
        sc_verdict_note(verdict,
                        "the runs were only watched, so only one step was compared, and no update; a "
                        "clip can hide a factor on all gradients. `shardcheck check` tests these");
    else if (facts->at[1].clip_acts && !(facts->blocks.step && !facts->at[facts->blocks.step].clip_acts))
        sc_verdict_note(verdict, "the clip acted in every step, and would hide a factor on all gradients");
    else if (!facts->at[facts->steps].clip_acts && !isnan(sc_trace_step(facts->ref, 0, 1)->max_norm))
        sc_verdict_note(verdict, "the gradient norm stayed under the threshold, so clipping was not tested: "
                                 "lower the threshold in both runs");
}

void sc_describe_evidence(sc_verdict *verdict, const sc_facts *facts) {
    verdict->parameter_coverage = facts->coverage;
    add_curve(verdict, facts);
    add_readings(verdict, facts);
    if (verdict->answer == SC_ROUNDING) describe_rounding(verdict, facts);
    if ((verdict->answer == SC_ROUNDING || verdict->answer == SC_INCONCLUSIVE) && !facts->parted &&
        !facts->origin && !(facts->tokens && facts->tokens->proof))
        sc_verdict_resolve(verdict, sc_resolution_of(facts));
    if (facts->blocks.step &&
        (verdict->answer == SC_ROUNDING || (facts->origin && sc_is_bypassed(facts->origin))))
        sc_verdict_fact(verdict, "blocks",
                        "each of %d ran alone in one more step, which leaves less noise; %d differed",
                        facts->blocks.count, sc_wrong_blocks(facts));
    const sc_step *parting = facts->parted ? sc_trace_step(facts->ref, 0, facts->compared_steps) : NULL;
    if (parting && parting->loss_factor > 1)
        sc_verdict_note(verdict,
                        "this step's loss was multiplied by %g so that the clip would act: a normal run "
                        "differs only where its gradient norm passes the threshold",
                        parting->loss_factor);
    if (facts->ref->lead_in > facts->ref->seam.after)
        sc_verdict_note(verdict, "nothing before step %lld was compared%s",
                        (long long)facts->ref->lead_in - facts->ref->seam.after + 1,
                        facts->ref->steer ? "; until then the weights were held at their starting values"
                                          : "");
}
