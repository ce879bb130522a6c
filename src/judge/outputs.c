/* For programs that only infer, the model's outputs are the invariant. */
#include <math.h>

#include "judge/blame.h"

/* The last output of a module that was called from outside; -1 if there is none. */
static int final_output(const sc_failure *f) {
    for (size_t i = f->sites.count; i-- > 0;) {
        const sc_site *site = &f->sites.items[i];
        if (site->backward || !site->output) continue;
        if (site->test.count) return (int)i;
        /* A pipeline has no counterpart of the whole model, but its last module gives the same tensor. */
        if (i == 0 || f->sites.items[i - 1].ref.items[0]->hash != site->ref.items[0]->hash) return -1;
    }
    return -1;
}

static bool any_reordered(const sc_failure *f) {
    for (size_t i = 0; i < f->sites.count; i++)
        if (f->sightings[i].reordered) return true;
    return false;
}

static void keep_readings(const sc_failure *f) {
    sc_verdict *verdict = f->trial->verdict;
    for (size_t i = 0; i < f->sites.count; i++) {
        const sc_sighting *seen = &f->sightings[i];
        if (seen->type == SC_UNRELATED || !f->sites.items[i].output || seen->offset) continue;
        SC_PUSH(&verdict->arena, &verdict->readings,
                (sc_reading){sc_strdup(&verdict->arena, sc_module_name(f->sites.items[i].module)), 1,
                             SC_PHASE_FORWARD, seen->error, seen->tolerance / f->trial->limits.ratio,
                             seen->tolerance});
    }
}

static void judge_output(sc_failure *f, int output) {
    sc_trial *trial = f->trial;
    const sc_sighting *seen = &f->sightings[output];
    const char *name = sc_module_name(f->sites.items[output].module);
    if (seen->type == SC_WRONG || seen->type == SC_TERMS) {
        if (!trial->has_twin && seen->error < trial->limits.assumed_doubt * seen->tolerance &&
            seen->type == SC_WRONG)
            SC_FIND(trial, SC_IN_DOUBT, SC_KIND_UNEXPLAINED, name, 1, SC_PHASE_FORWARD,
                    "with no twin, a difference of this size may still be rounding")
                ->next = "use `shardcheck check`";
        if (!sc_blame_forward(f))
            sc_blame_site(f, (size_t)output, name,
                          seen->type == SC_TERMS ? SC_KIND_OUTPUT_NOT_REDUCED : SC_KIND_UNEXPLAINED,
                          "the model's outputs differ");
    } else if (seen->coverage < 1 || (any_reordered(f) && seen->reordered)) {
        SC_FIND(trial, SC_GAP, SC_KIND_UNEXPLAINED, name, 1, SC_PHASE_FORWARD,
                seen->coverage < 1
                    ? "only %.0f%% of the reference's outputs were found in the test"
                    : "%.0f%% of the outputs were found, but in another order than their inputs",
                floor(100 * seen->coverage))
            ->next = "let both runs infer on the same inputs, in at most 256 calls";
    } else {
        trial->compared_steps = 1;
    }
}

void sc_check_outputs(sc_trial *trial) {
    SC_EACH (const sc_layout, twin, &trial->twins)
        if (!trial->has_twin && sc_twin_holds(trial, twin, 1)) {
            trial->evidence[1].twin = twin;
            trial->has_twin = true;
        }
    sc_arena scratch = {0};
    sc_failure f = {.trial = trial, .step = 1};
    sc_sight_all(&f, &scratch);
    keep_readings(&f);
    int output = final_output(&f);
    if (output >= 0 && f.sightings[output].type != SC_UNRELATED)
        judge_output(&f, output);
    else
        SC_FIND(trial, SC_GAP, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_FORWARD,
                "the runs took no optimizer step, and their outputs could not be compared")
            ->next = "let both programs train for a few steps, or return their outputs from a module";
    sc_arena_free(&scratch);
}
