#include "check/aligned_verdict.h"

#include <math.h>

#include "base/text.h"

bool sc_layout_may_be_wrong(const sc_verdict *rerun) {
    /* Each of these needs some of the module's result to be right, which a wrong layout would not leave. */
    static const sc_kind structural[] = {SC_KIND_OUTPUT_NOT_REDUCED, SC_KIND_OUTPUT_REDUCED_TWICE,
                                         SC_KIND_BIAS_ADDED_N_TIMES, SC_KIND_EMBEDDING_MASK_EDGE,
                                         SC_KIND_LOCAL_HEAD_INDEX};
    if (rerun->answer != SC_BUG || rerun->findings.items[0].phase > SC_PHASE_LOSS) return false;
    for (size_t i = 0; i < SC_COUNT(structural); i++)
        if (rerun->findings.items[0].kind == structural[i]) return false;
    return rerun->findings.items[0].phase != SC_PHASE_LOSS ||
           (rerun->findings.items[0].kind == SC_KIND_UNEXPLAINED);
}

bool sc_came_nearer(const sc_verdict *rerun, const sc_verdict *other) {
    if (rerun->answer != SC_BUG) return rerun->answer == SC_ROUNDING;
    return !sc_layout_may_be_wrong(rerun) || rerun->findings.items[0].error < other->findings.items[0].error;
}

sc_verdict *sc_verdict_unaligned(const char *evidence, const char *why, const char *next) {
    sc_verdict *verdict = sc_verdict_new(evidence);
    verdict->summary = sc_strdup(&verdict->arena, why);
    verdict->next = sc_strdup(&verdict->arena, next);
    return verdict;
}

static void make_inconclusive(sc_verdict *rerun, const char *why) {
    rerun->answer = SC_INCONCLUSIVE;
    rerun->summary = sc_format(&rerun->arena, "%s: %s", why, rerun->findings.items[0].what);
    rerun->next = "remove the set-up difference in the programs themselves, and check again";
    rerun->heat_map = NULL;
    SC_EACH (sc_finding, finding, &rerun->findings)
        if (finding->answer == SC_BUG) {
            finding->answer = SC_INCONCLUSIVE;
            finding->next = rerun->next;
        }
}

static bool rests_on_counts(const sc_finding *cause) {
    double large = fmax(cause->factor, 1 / cause->factor);
    if (cause->phase == SC_PHASE_GRAD && isfinite(large)) return large < 1.5;
    return cause->phase == SC_PHASE_LOSS && !(cause->kind == SC_KIND_VOCAB_LOSS_LOCAL);
}

static void apply_doubts(sc_verdict *rerun, const sc_pinning *pins, double runner_up) {
    if (rerun->answer == SC_SETUP) make_inconclusive(rerun, "a difference could not be pinned");
    if (rerun->answer != SC_BUG) return;
    const sc_finding *cause = rerun->findings.items;
    /* A wrong fused layout mixes unrelated rows, and is off by its whole size. One that stands out is the
     * right one. */
    bool stands_out = cause->error < 0.3 && runner_up > 2 * cause->error;
    if (sc_layout_may_be_wrong(rerun) &&
        (pins->ambiguous & SC_AMBIGUOUS_ORDER || (pins->ambiguous && !stands_out)))
        make_inconclusive(rerun, "the layout of the pinned weights had to be guessed, and may be wrong");
    else if (pins->labels_unseen && (cause->phase == SC_PHASE_LOSS || (cause->phase == SC_PHASE_BACKWARD &&
                                                                       (cause->kind == SC_KIND_UNEXPLAINED))))
        make_inconclusive(rerun, "the inputs were pinned, but no labels were seen to pin with them");
    else if (pins->repeats > 1 && fabs(cause->factor / (double)pins->repeats - 1) < 0.02)
        make_inconclusive(rerun, "the test's larger batch explains this if the loss is a sum over the batch");
    else if (pins->pinned & SC_PIN_BATCHES && rests_on_counts(cause))
        make_inconclusive(
            rerun, "the program may have derived a count or a mask from its batch before that was pinned");
}

static void list_switched_off(sc_verdict *rerun, const sc_pinning *pins, bool dropout_off) {
    static const char *const by_bit[] = {"initialisation and loading of the weights",
                                         "sampling of the batches", "the test's own settings",
                                         "the padded logits"};
    for (size_t bit = 0; bit < SC_COUNT(by_bit); bit++)
        if (pins->pinned >> bit & 1) SC_PUSH(&rerun->arena, &rerun->switched_off, by_bit[bit]);
    if (dropout_off) SC_PUSH(&rerun->arena, &rerun->switched_off, "dropout and its seeds");
}

void sc_verdict_attach(sc_verdict *first, sc_verdict *rerun, const sc_pinning *pins, bool dropout_off,
                       double runner_up) {
    first->after_alignment = rerun;
    apply_doubts(rerun, pins, runner_up);
    list_switched_off(rerun, pins, dropout_off);
    if (rerun->answer != SC_BUG) return;
    size_t count = first->findings.count;
    const sc_finding *earlier = first->findings.items;
    first->findings.items = NULL;
    first->findings.count = 0;
    SC_PUSH(&first->arena, &first->findings, rerun->findings.items[0]);
    for (size_t i = 0; i < count; i++)
        if (earlier[i].answer == SC_SETUP) SC_PUSH(&first->arena, &first->findings, earlier[i]);
    first->answer = SC_BUG;
    first->summary = sc_format(&first->arena, "behind a set-up difference, %s", rerun->summary);
    first->heat_map = rerun->heat_map;
}
