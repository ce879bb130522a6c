/* Tells a program that generates which token the reference took next. */
#include "record/recorder_state.h"

/* A prompt that was sampled several times has several continuations. Each is dealt once for every sequence
 * that took it, and then all over again. */
static int deal(sc_recorder *recorder, int prefix, int own) {
    const sc_prefix *tree = recorder->prefixes.items;
    int *dealt = recorder->dealt, best = own > 0 ? own : tree[prefix].child;
    for (int child = tree[prefix].child; child; child = tree[child].sibling)
        if (dealt[child] / tree[child].leaves < dealt[best] / tree[best].leaves) best = child;
    dealt[best]++;
    return best;
}

static sc_status follow(void *context, sc_error *err) {
    sc_recorder_call *call = context;
    sc_recorder *recorder = call->recorder;
    (void)err;
    if (!recorder->reference) return SC_OK;
    if (!recorder->dealt) {
        sc_tokens tokens = sc_tokens_of(&recorder->scratch, recorder->reference);
        recorder->prefixes = sc_prefixes_of(&recorder->arena, &tokens);
        recorder->dealt = SC_NEW(&recorder->arena, int, recorder->prefixes.count);
    }
    const sc_prefixes *tree = &recorder->prefixes;
    int64_t *ids = call->values->data, last = sc_tensor_count(call->values) - 1;
    int prefix = 0;
    for (int64_t i = 0; i < last; i++) prefix = sc_prefix_after(tree, prefix, ids[i]);
    call->changed = prefix > 0 && tree->items[prefix].child;
    if (call->changed)
        ids[last] = tree->items[deal(recorder, prefix, sc_prefix_after(tree, prefix, ids[last]))].id;
    return SC_OK;
}

sc_status sc_recorder_follow(sc_recorder *recorder, sc_tensor *ids, bool *known, sc_error *err) {
    return sc_recorder_run_changing(follow, &(sc_recorder_call){recorder, .values = ids}, known, err);
}
