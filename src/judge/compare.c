/* The verdict from two traces: what is checked, in which order, and what the report says of the evidence. */
#include <math.h>

#include "align/weights/align.h"
#include "judge/late.h"
#include "judge/loss.h"
#include "judge/settings.h"
#include "judge/sketches.h"

typedef struct {
    const sc_runs *runs;
    sc_trial trial;
} hearing;

static void note_capture(sc_trial *trial, const sc_trace *trace) {
    SC_EACH (const char *, note, &trace->notes) sc_verdict_note(trial->verdict, "%s", *note);
    SC_EACH (const char *, doubt, &trace->doubts)
        SC_FIND(trial, SC_IN_DOUBT, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_GRAD, "%s", *doubt)->next =
            "see docs/support.md for what can be captured";
    for (int rank = 0; trace->steps && rank < trace->world; rank++) {
        const sc_step *step = sc_trace_step(trace, rank, 1);
        bool unreduced = false;
        SC_EACH (const sc_optimizer_group, group, &step->groups)
            unreduced |= group->reduces && sc_is_element_wise(group);
        SC_EACH (const sc_entry, entry, &step->entries) unreduced |= entry->early;
        trial->steered &= step->groups.count > 0 || !trace->ranks[rank].parameters.count || rank > 0;
        trial->maybe_unreduced |= unreduced && trace->world > 1;
    }
}

static void check_step_counts(sc_trial *trial) {
    if (trial->ref->steps == trial->test->steps) return;
    if (trial->steps && !trial->steered) return; /* only the first is compared */
    SC_FIND(trial, SC_GAP, SC_KIND_UNEXPLAINED, NULL, trial->steps + 1, SC_PHASE_UPDATE,
            "the reference took %d optimizer steps and the test %d", trial->ref->steps, trial->test->steps)
        ->next = "let both programs take as many steps as `--steps` asks for";
}

/* Rounding cannot move a mean loss this far, so something that was not seen differs between two runs of the
 * reference. */
static void check_twin_is_near(sc_trial *trial) {
    for (int step = 1; step <= trial->steps; step++) {
        if (!trial->evidence[step].twin) continue;
        sc_loss ref = sc_loss_of(trial->ref, step, NULL),
                twin = sc_loss_of(trial->evidence[step].twin->trace, step, NULL);
        double limit = sc_is_wide(trial->limits.unit) ? 1024 * fmax(trial->limits.unit, ref.unit)
                                                      : 16 * trial->limits.unit;
        if (!(fabs(twin.mean - ref.mean) > limit * fmax(fabs(ref.mean), 1))) continue;
        SC_FIND(
            trial, SC_GAP, SC_KIND_UNEXPLAINED, "loss", step, SC_PHASE_LOSS,
            "two runs of the reference differ by far more than rounding, so its noise could not be measured")
            ->next = "seed every generator that the program uses: PyTorch's, NumPy's and Python's";
        return;
    }
}

static void check_twins(sc_trial *trial) {
    if (trial->has_twin) {
        check_twin_is_near(trial);
        return;
    }
    if (!trial->twins.count) {
        sc_verdict_note(
            trial->verdict,
            "there was no twin, so the limits come from the type (%s) alone, and small faults can pass",
            sc_dtypes[trial->compute].label);
        return;
    }
    trial->follow_up.unseeded = true;
    sc_verdict_note(
        trial->verdict,
        "two runs of the reference differ in their weights or data: it sets no seed, or not every one");
    SC_FIND(trial, SC_GAP, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_INIT,
            "the reference does not repeat itself, so its noise could not be measured")
        ->next = "seed the weights and the data (`torch.manual_seed`)";
    sc_finding *difference = sc_trial_first(trial, SC_DIFFERENCE);
    if (difference && difference->phase <= SC_PHASE_INPUT)
        difference->next =
            "seed the weights and the data (`torch.manual_seed`): even two runs of the reference differ";
}

/* Gradients that ignore the scale of a loss that we made tiny may be nothing but a term that the program adds
 * to them, such as weight decay. */
static bool may_be_swamped(const sc_trial *trial, int step) {
    return sc_trace_step(trial->ref, 0, step)->loss_factor != 1 && step < trial->steps &&
           trial->evidence[step].clip_acts;
}

static int count_telling(const sc_trial *trial, int step) {
    int telling = 0;
    for (int whole = 0; whole < sc_trial_wholes(trial); whole++)
        telling += trial->evidence[step].gradients[whole].telling;
    return telling;
}

/* Code that bends large gradients, such as a clamp, acts otherwise on the twin's smaller loss. */
static void check_last_step_was_tested(sc_trial *trial) {
    int last = trial->steps;
    if (trial->steered && last > 1 && trial->compared_steps == last &&
        2 * count_telling(trial, last) < count_telling(trial, 1))
        SC_FIND(trial, SC_GAP, SC_KIND_UNEXPLAINED, NULL, last, SC_PHASE_NORM,
                "once the gradients have their true size, the twin's differ too much to measure rounding; "
                "the earlier steps agree")
            ->next =
            "if the program clamps its gradients, use `torch.nn.utils.clip_grad_value_` or turn that off";
}

/* A gradient that is zero throughout, or mostly noise, tests nothing. */
static void check_enough_was_tested(sc_trial *trial) {
    int trained = 0, silent = 0;
    sc_text names = {.arena = trial->arena};
    SC_EACH (const sc_whole, whole, &trial->reference->wholes) {
        if (!whole->used || !whole->first->parameter->trainable) continue;
        bool telling = false;
        for (int step = 1; step <= trial->compared_steps; step++)
            telling |= trial->evidence[step].gradients[whole->index].telling && !may_be_swamped(trial, step);
        trained++;
        if (!telling && silent++ < 3) sc_text_printf(&names, "%s`%s`", names.size ? ", " : "", whole->name);
    }
    if (silent)
        sc_verdict_note(trial->verdict, "%d of %d gradients are zero or mostly noise, and test nothing: %s%s",
                        silent, trained, names.data, silent > 3 ? ", ..." : "");
    if (2 * silent >= trained)
        SC_FIND(trial, SC_GAP, SC_KIND_ZERO_GRADIENT, NULL, 1, SC_PHASE_GRAD,
                "most gradients are zero or mostly noise, so their agreement shows nothing")
            ->next = "check with starting weights, data and a precision that give gradients";
    else
        check_last_step_was_tested(trial);
}

/* Free runs drift apart, so their later steps convict nobody. But a gross difference must not pass as
 * rounding. */
static void check_free_steps(sc_trial *trial) {
    double *errors = SC_NEW(trial->arena, double, sc_trial_wholes(trial));
    for (int step = 2; step <= trial->comparable_steps; step++) {
        size_t count = 0;
        for (int whole = 0; whole < sc_trial_wholes(trial); whole++) {
            const sc_gradient *gradient = &trial->evidence[step].gradients[whole];
            if (gradient->telling) errors[count++] = gradient->error / gradient->size;
        }
        double typical = sc_median(errors, count), limit = sc_is_wide(trial->limits.unit) ? 0.02 : 0.25;
        if (typical <= limit) continue;
        sc_finding *finding = SC_FIND(trial, SC_GAP, SC_KIND_UNEXPLAINED, NULL, step, SC_PHASE_GRAD,
                                      "the runs were only watched, and have parted by step %d: a bug, or "
                                      "rounding that training has blown up",
                                      step);
        finding->error = typical;
        finding->limit = limit;
        finding->next = "use `shardcheck check`, which keeps the runs in lock step";
        return;
    }
}

static sc_status check_training(sc_trial *trial, sc_error *err) {
    SC_TRY(sc_measure_noise(trial, err));
    bool well = true;
    for (int step = 1; step <= trial->steps + 1; step++) {
        bool comparable = step <= trial->lock_steps && step <= trial->comparable_steps + 1;
        if (well && comparable && step > 1) well = sc_check_weights(trial, step);
        if (well && comparable && step <= trial->comparable_steps) {
            SC_TRY(sc_check_step(trial, step, &well, err));
            trial->compared_steps = step;
        }
        if (step <= trial->comparable_steps) sc_check_token_losses(trial, step);
        if (step <= trial->comparable_steps + 1) sc_check_copies(trial, step);
    }
    if (well && !trial->steered) check_free_steps(trial);
    if (well && trial->compared_steps) check_enough_was_tested(trial);
    if (trial->maybe_unreduced && sc_trial_first(trial, SC_FAILURE) &&
        sc_trial_first(trial, SC_FAILURE)->phase == SC_PHASE_GRAD)
        SC_FIND(trial, SC_IN_DOUBT, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_GRAD,
                "the gradients may be reduced after they were read, inside the update")
            ->next = "reduce the gradients before the step of a `torch.optim` optimizer";
    return SC_OK;
}

static void describe_curve(sc_trial *trial) {
    for (int step = 1; step <= trial->steps; step++) {
        const sc_step_evidence *evidence = &trial->evidence[step];
        sc_loss_reading loss = sc_read_loss(trial, step);
        double test2 = 0;
        for (int whole = 0; whole < sc_trial_wholes(trial); whole++)
            test2 += sc_diff_test2(&evidence->gradients[whole].diff);
        SC_PUSH(&trial->verdict->arena, &trial->verdict->curve,
                (sc_curve_point){step, loss.ref.mean, loss.test.mean / loss.factor, evidence->ref_norm,
                                 sqrt(test2)});
    }
}

static bool weights_moved(const sc_trial *trial) {
    int moved = 0, trained = 0;
    SC_EACH (const sc_whole, whole, &trial->reference->wholes) {
        const sc_entry *first = NULL, *last = NULL;
        SC_EACH (const sc_entry *const, entry, &whole->first->tensors)
            if ((*entry)->moment == SC_AT_WEIGHT) *(first ? &last : &first) = *entry;
        trained += whole->first->parameter->trainable;
        moved += last && first->hash != last->hash;
    }
    return 2 * moved > trained;
}

static void describe_evidence(sc_trial *trial) {
    sc_verdict *verdict = trial->verdict;
    const sc_reading *worst = NULL;
    SC_EACH (const sc_reading, reading, &verdict->readings)
        if (!worst || reading->error / reading->limit > worst->error / worst->limit) worst = reading;
    if (verdict->curve.count && isfinite(verdict->curve.items[0].ref_loss))
        sc_verdict_fact(verdict, "loss", "%.7g against %.7g at step %lld%s",
                        verdict->curve.items[0].test_loss, verdict->curve.items[0].ref_loss,
                        (long long)trial->ref->lead_in + 1,
                        trial->ref->stir ? " (steered, so not as in your log)" : "");
    if (verdict->answer != SC_ROUNDING) return;
    if (worst)
        sc_verdict_fact(verdict, "largest",
                        "%.1e relative in `%s`; rounding alone gives %.1e, and the limit is %.1e",
                        worst->error, worst->tensor, worst->noise, worst->limit);
    if (!trial->steps) return;
    sc_verdict_fact(verdict, "compared", "%zu gradients%s over %d step%s, in %s, on %d rank%s against %d",
                    verdict->readings.count / (size_t)trial->compared_steps,
                    trial->steered && weights_moved(trial) ? " and their updates" : "", trial->compared_steps,
                    trial->compared_steps > 1 ? "s" : "", sc_dtypes[trial->compute].label, trial->test->world,
                    trial->test->world > 1 ? "s" : "", trial->ref->world);
    if (trial->steered && !weights_moved(trial))
        sc_verdict_note(
            verdict, "the learning rate is too small to move most weights, so the updates were not tested");
    else if (trial->steered && trial->updates_are_coarse)
        sc_verdict_note(verdict, "narrow weights or state round away much of this optimizer's update, so a "
                                 "fault in it could hide: check with both in fp32 too");
    if (!trial->steered)
        sc_verdict_note(verdict,
                        "the runs were only watched, so only one step was compared, and no update; a "
                        "clip can hide a factor on all gradients. `shardcheck check` tests these");
    else if (trial->evidence[1].clip_acts)
        sc_verdict_note(verdict, "the clip acted in every step, and would hide a factor on all gradients");
    else if (!trial->evidence[trial->steps].clip_acts && !isnan(sc_trace_step(trial->ref, 0, 1)->max_norm))
        sc_verdict_note(verdict, "the gradient norm stayed under the threshold, so clipping was not tested");
}

static sc_status refuse_misuse(const sc_runs *runs, sc_error *err) {
    if (runs->ref->steer != runs->test->steer)
        return sc_fail(err, SC_ERR_USAGE,
                       (&(sc_diag){.file = runs->ref->steer ? runs->test->folder : runs->ref->folder,
                                   .hint = "record both runs with `--steer`, or neither"}),
                       "this run was only watched, and the other was steered");
    for (size_t i = 0; i < runs->twin_count; i++)
        if (!runs->twins[i]->twin || runs->twins[i]->of_test)
            return sc_fail(err, SC_ERR_USAGE,
                           (&(sc_diag){.file = runs->twins[i]->folder,
                                       .hint = "record the reference's command with `--steer --twin 1`"}),
                           "this trace is not a twin of the reference");
    return SC_OK;
}

static sc_status hear(void *context, sc_error *err) {
    hearing *h = context;
    sc_trial *trial = &h->trial;
    const sc_runs *runs = h->runs;
    trial->verdict = sc_verdict_new("tensors");
    trial->verdict->ref = sc_strdup(&trial->verdict->arena, runs->ref->folder);
    trial->verdict->test = sc_strdup(&trial->verdict->arena, runs->test->folder);
    trial->reference = sc_reference_build(trial->arena, runs->ref);
    SC_TRY(sc_refuse_foreign_sketches(trial, err));
    trial->layout = sc_align(trial->arena, trial->reference, runs->test, 0);
    trial->evidence = SC_NEW(trial->arena, sc_step_evidence, trial->steps + 2);
    for (size_t i = 0; i < runs->twin_count; i++) {
        sc_layout twin;
        if (!sc_layout_copy(trial->arena, trial->reference, &trial->reference->layout, runs->twins[i], &twin))
            return sc_fail(err, SC_ERR_USAGE,
                           (&(sc_diag){.file = runs->twins[i]->folder,
                                       .hint = "record the twin with the reference's own command"}),
                           "this twin has other parameters than the reference");
        SC_PUSH(trial->arena, &trial->twins, twin);
    }
    sc_layout *test_twin = SC_NEW(trial->arena, sc_layout, 1);
    if (runs->test_twin &&
        sc_layout_copy(trial->arena, trial->reference, &trial->layout, runs->test_twin, test_twin))
        trial->test_twin = test_twin;
    note_capture(trial, runs->ref);
    note_capture(trial, runs->test);
    sc_check_start(trial);
    sc_check_settings(trial);
    sc_check_steering(trial);
    sc_check_sketches(trial);
    sc_check_batches(trial);
    sc_check_randomness(trial);
    check_step_counts(trial);
    if (trial->steps)
        SC_TRY(check_training(trial, err));
    else if (runs->ref->steps == runs->test->steps)
        sc_check_outputs(trial);
    check_twins(trial);
    describe_curve(trial);
    sc_weigh(trial);
    describe_evidence(trial);
    sc_finish_sketches(trial);
    sc_allow_for_lead_in(trial);
    return SC_OK;
}

sc_status sc_judge_traces(const sc_runs *runs, sc_verdict **out, sc_follow_up *follow_up, sc_error *err) {
    *out = NULL;
    SC_TRY(refuse_misuse(runs, err));
    SC_TRY(sc_check_lead_ins(runs, err));
    sc_arena arena = {0};
    hearing h = {runs,
                 {.arena = &arena,
                  .ref = runs->ref,
                  .test = runs->test,
                  .unpinned = runs->unpinned,
                  .steps = SC_MIN(runs->ref->steps, runs->test->steps),
                  .steered = runs->ref->steer}};
    sc_status status = sc_guard(hear, &h, err);
    sc_arena_free(&arena);
    if (status == SC_OK)
        *out = h.trial.verdict;
    else
        sc_verdict_free(h.trial.verdict);
    if (follow_up) *follow_up = h.trial.follow_up;
    return status;
}
