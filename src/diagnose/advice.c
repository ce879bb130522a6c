/* Takes back a name that the test's layout rules out, and words the next steps for its framework. */
#include "verdict/advice.h"
#include "diagnose/diagnose.h"
#include "diagnose/signatures.h"

/* Whether ranks work on parts of one model or sequence, and not only on batches of their own. */
static bool splits_the_model(const sc_facts *facts) {
    if (facts->test->world < 2) return false;
    const sc_step_batch *batch = &facts->at[1].batch;
    bool split = batch->groups < facts->test->world || batch->sequence_split;
    for (int whole = 0; whole < facts->wholes; whole++) {
        const sc_pieces *pieces = &facts->layout.by_whole[whole];
        split |= pieces->count && !pieces->items[0]->parameter->gathered &&
                 (pieces->count < (size_t)facts->test->world ||
                  sc_map_count(&pieces->items[0]->map, whole) < sc_whole_count(sc_whole_at(facts, whole)));
    }
    return split;
}

/* The next step for a finding whose kind cannot be its cause, or NULL if it can. */
static const char *ruled_out(const sc_facts *facts, const sc_finding *finding) {
    bool alone = facts->test->world < 2;
    switch (finding->kind) {
    case SC_KIND_BIAS_ADDED_N_TIMES:
    case SC_KIND_OUTPUT_REDUCED_TWICE:
    case SC_KIND_EMBEDDING_MASK_EDGE:
    case SC_KIND_EXCHANGE_WRONG_AXIS:
    case SC_KIND_FP8_SCALE_NOT_SHARED:
    case SC_KIND_BACKWARD_WRONG_SHARD:
        return splits_the_model(facts) ? NULL : sc_kind_advice(SC_KIND_UNEXPLAINED);
    case SC_KIND_GRAD_NORM_PARTIAL:
    case SC_KIND_GRAD_NORM_COUNTS_REPLICAS:
    case SC_KIND_CLIP_ON_ONE_RANK:
        return alone ? "compare which weights the two runs clip, and by which norm" : NULL;
    case SC_KIND_STALE_PARAMS:
    case SC_KIND_OPTIMIZER_SEES_SHARD:
        return alone ? "compare the optimizers, and any code that changes this weight between steps" : NULL;
    case SC_KIND_GRAD_WRONG_DIVISOR:
    case SC_KIND_EXPERT_GRAD_SCALE:
        return alone && !sc_layout_explains(facts, finding->factor, SC_NEAR_COUNT) ? SC_FIND_THE_FACTOR
                                                                                   : NULL;
    default: return NULL;
    }
}

void sc_advise(sc_findings *findings, const sc_facts *facts) {
    SC_EACH (sc_finding, finding, findings) {
        const char *next = finding->answer == SC_SETUP ? NULL : ruled_out(facts, finding);
        if (next) finding->kind = SC_KIND_UNEXPLAINED;
        if (next) finding->next = next;
        if (sc_equal(finding->next, sc_kind_advice(SC_KIND_GRAD_WRONG_DIVISOR)) &&
            (facts->test->world < 2 || !sc_layout_explains(facts, finding->factor, SC_NEAR_COUNT)))
            finding->next = SC_FIND_THE_FACTOR;
    }
    /* The built-in engine has Megatron-LM's flags. */
    if (sc_starts_with(facts->test->framework, "shardcheck")) sc_advise_for(findings, SC_MEGATRON_LM);
    sc_advise_by_framework(findings, facts->test);
}

/* Of frameworks that call each other, the user's is the outer. */
void sc_advise_by_framework(sc_findings *findings, const sc_trace *test) {
    const sc_strings *packages = &test->ranks[0].code.packages;
    for (size_t i = packages->count; i-- > 0;)
        if (sc_advise_for(findings, packages->items[i])) break;
}
