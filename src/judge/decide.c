/* From the findings' standings to one answer, with its first cause in front. */
#include <math.h>

#include "judge/trial.h"

typedef SC_VEC(sc_finding) findings;

static bool has(const sc_trial *trial, sc_standing standing) {
    return sc_trial_first(trial, standing) != NULL;
}

/* Further findings of one kind are counted, not listed. */
static void take(sc_trial *trial, findings *kept, sc_standing standing, sc_answer answer) {
    for (size_t i = 0; i < trial->standings.count; i++) {
        sc_finding finding = trial->verdict->findings.items[i], *same = NULL;
        if (trial->standings.items[i] != standing) continue;
        SC_EACH (sc_finding, earlier, kept)
            if (earlier->kind == finding.kind && earlier->phase == finding.phase && earlier->answer == answer)
                same = earlier;
        finding.answer = answer;
        if (same)
            same->consequences++;
        else
            SC_PUSH(&trial->verdict->arena, kept, finding);
    }
}

static void take_setup(sc_trial *trial, findings *kept, bool failed) {
    size_t first = kept->count;
    take(trial, kept, SC_DIFFERENCE, SC_SETUP);
    if (failed && !trial->forward_right) take(trial, kept, SC_RANDOM, SC_SETUP);
    if (failed) take(trial, kept, SC_SUSPICION, SC_SETUP);
    /* In the order in which they take effect. Padding goes first: it can be why the other weights differ. */
    for (size_t i = first + 1; i < kept->count; i++)
        for (sc_finding *f = &kept->items[i];
             f > kept->items + first && ((f->kind == SC_KIND_VOCAB_PADDING) || f->phase < f[-1].phase); f--) {
            sc_finding moved = f[0];
            f[0] = f[-1];
            f[-1] = moved;
        }
}

static bool suspicion_stands(const sc_trial *trial) {
    for (size_t i = 0; i < trial->standings.count; i++) {
        const sc_finding *finding = &trial->verdict->findings.items[i];
        /* Other inputs, weights or masks would have shown in the forward. Labels and frozen weights would
         * not. */
        bool shows_in_forward = (finding->kind == SC_KIND_GLOBAL_BATCH) || finding->phase == SC_PHASE_INIT ||
                                finding->phase == SC_PHASE_FORWARD;
        bool moot = trial->forward_right && shows_in_forward && !(finding->kind == SC_KIND_GLOBAL_BATCH) &&
                    !(finding->kind == SC_KIND_VOCAB_PADDING);
        /* And numbers that are drawn for the loss alone explain only a failure there. */
        moot |= trial->standings.items[i] == SC_RANDOM && finding->phase == SC_PHASE_LOSS &&
                sc_trial_first(trial, SC_FAILURE)->phase != SC_PHASE_LOSS;
        if ((trial->standings.items[i] == SC_SUSPICION || trial->standings.items[i] == SC_RANDOM) && !moot)
            return true;
    }
    return false;
}

static sc_answer weigh(sc_trial *trial, findings *kept) {
    bool failed = has(trial, SC_FAILURE),
         differs = has(trial, SC_DIFFERENCE) || (failed && suspicion_stands(trial));
    bool unmatched = has(trial, SC_NO_MATCH),
         in_doubt = has(trial, SC_IN_DOUBT) ||
                    (unmatched && !(trial->forward_right && sc_trial_first(trial, SC_FAILURE)->step == 1));
    bool split = has(trial, SC_SPLIT) && !in_doubt, convicted = failed && !differs && !in_doubt;
    if (has(trial, SC_PROOF) || convicted || split) {
        take(trial, kept, SC_PROOF, SC_BUG);
        if (!kept->count) take(trial, kept, SC_OMEN, SC_BUG);
        trial->follow_up.pinned = differs && !kept->count; /* the rerun can say where the copies part */
        if (!kept->count) take(trial, kept, convicted ? SC_FAILURE : SC_SPLIT, SC_BUG);
        if (differs) take_setup(trial, kept, failed);
        return SC_BUG;
    }
    if (differs && !unmatched) {
        take_setup(trial, kept, failed);
        trial->follow_up.pinned = true;
        return SC_SETUP;
    }
    take(trial, kept, SC_NO_MATCH, SC_INCONCLUSIVE);
    if (failed && !unmatched) take(trial, kept, SC_IN_DOUBT, SC_INCONCLUSIVE);
    if (failed && !differs) take(trial, kept, SC_FAILURE, SC_INCONCLUSIVE);
    take(trial, kept, SC_GAP, SC_INCONCLUSIVE);
    if (differs) take_setup(trial, kept, failed);
    return kept->count ? SC_INCONCLUSIVE : SC_ROUNDING;
}

static const char *place_of(sc_arena *arena, const sc_finding *finding) {
    static const char *const phrases[] = {"the starting value of", "",
                                          "the forward of",        "",
                                          "the backward of",       "the gradient of",
                                          "the clipping of",       "the update of"};
    if (finding->phase == SC_PHASE_INPUT) return "the batch";
    if (finding->phase == SC_PHASE_LOSS) return "the loss";
    if (finding->phase == SC_PHASE_NORM && (!finding->tensor || sc_equal(finding->tensor, "grad_norm")))
        return "the clipping of the gradients";
    if (!finding->tensor || sc_equal(finding->tensor, "loss"))
        return finding->phase == SC_PHASE_FORWARD ? "the forward" : "the optimizer step";
    return sc_format(arena, "%s `%s`", phrases[finding->phase], finding->tensor);
}

const char *sc_summary_of(sc_arena *arena, const sc_finding *finding) {
    if (finding->answer == SC_BUG)
        return sc_format(arena, "the runs first part at step %lld, in %s", (long long)finding->step,
                         place_of(arena, finding));
    const char *opening =
        finding->answer == SC_SETUP ? "the runs are not the same job" : "the evidence is not enough";
    if (finding->tensor && finding->phase != SC_PHASE_INPUT && finding->phase != SC_PHASE_NORM &&
        !sc_equal(finding->tensor, "loss"))
        return sc_format(arena, "%s, at `%s`: %s", opening, finding->tensor, finding->what);
    return sc_format(arena, "%s: %s", opening, finding->what);
}

void sc_weigh(sc_trial *trial) {
    sc_verdict *verdict = trial->verdict;
    findings kept = {0};
    verdict->answer = weigh(trial, &kept);
    verdict->findings.items = kept.items;
    verdict->findings.count = verdict->findings.capacity = kept.count;
    trial->standings.count = 0;
    trial->follow_up.unstirred &= verdict->answer == SC_INCONCLUSIVE;
    if (verdict->answer != SC_BUG) verdict->heat_map = NULL;
    if (kept.count)
        verdict->summary = sc_summary_of(&verdict->arena, kept.items);
    else
        verdict->summary = trial->steps
                               ? "the runs are the same job, and differ by no more than rounding explains"
                               : "the runs give the same outputs, to within rounding";
}
