#include "verdict/finding.h"

#include <math.h>
#include <string.h>

sc_finding *sc_find(sc_findings *list, sc_effect effect, sc_kind kind, const char *tensor, int64_t step,
                    sc_phase phase, const char *what, ...) {
    sc_finding finding = {.effect = effect,
                          .answer = SC_INCONCLUSIVE,
                          .kind = kind,
                          .tensor = sc_strdup(list->arena, tensor),
                          .step = step,
                          .phase = phase,
                          .error = NAN,
                          .limit = NAN,
                          .factor = NAN,
                          .next = sc_kind_advice(kind)};
    /* Weights that are not the same could be behind any failure. */
    if (effect == SC_MISMATCH || effect == SC_COPIES_DIFFER)
        finding.scope = (sc_scope){SC_IN(INIT) | 1U << phase, step, step};
    va_list arguments;
    va_start(arguments, what);
    finding.what = sc_vformat(list->arena, what, arguments);
    va_end(arguments);
    SC_PUSH(list->arena, list, finding);
    return &list->items[list->count - 1];
}

sc_finding *sc_earliest(const sc_findings *list, sc_effect effect) {
    sc_finding *first = NULL;
    SC_EACH (sc_finding, finding, list)
        if (finding->effect == effect && (!first || finding->step < first->step ||
                                          (finding->step == first->step && finding->phase < first->phase)))
            first = finding;
    return first;
}

void sc_add_rank(const sc_findings *list, sc_finding *finding, int rank) {
    sc_ranks *ranks = &finding->ranks;
    size_t at = ranks->count;
    while (at && ranks->items[at - 1] > rank) at--;
    if (at && ranks->items[at - 1] == rank) return;
    SC_PUSH(list->arena, ranks, rank);
    memmove(ranks->items + at + 1, ranks->items + at, (ranks->count - 1 - at) * sizeof rank);
    ranks->items[at] = rank;
}

const char *sc_phase_name(sc_phase phase) {
    static const char *const names[] = {"init",     "input", "forward", "loss",
                                        "backward", "grad",  "norm",    "update"};
    return names[phase];
}
