#include "verdict/verdict.h"

#include <math.h>

#include "base/text.h"
#include "verdict/kinds.h"

sc_verdict *sc_verdict_new(const char *evidence) {
    sc_arena arena = {0};
    sc_verdict *verdict = SC_NEW(&arena, sc_verdict, 1);
    *verdict = (sc_verdict){.arena = arena,
                            .answer = SC_INCONCLUSIVE,
                            .summary = "",
                            .evidence = evidence,
                            .parameter_coverage = NAN};
    return verdict;
}

void sc_verdict_free(sc_verdict *verdict) {
    if (!verdict) return;
    sc_verdict_free(verdict->after_alignment);
    sc_arena_free(&verdict->arena);
}

sc_finding *sc_verdict_find(sc_verdict *verdict, sc_answer answer, const char *kind, const char *tensor,
                            int64_t step, sc_phase phase, const char *what, ...) {
    sc_arena *arena = &verdict->arena;
    sc_finding finding = {.answer = answer,
                          .kind = kind,
                          .tensor = sc_strdup(arena, tensor),
                          .step = step,
                          .phase = phase,
                          .error = NAN,
                          .limit = NAN,
                          .factor = NAN,
                          .next = sc_kind_advice(kind)};
    va_list arguments;
    va_start(arguments, what);
    finding.what = sc_vformat(arena, what, arguments);
    va_end(arguments);
    SC_PUSH(arena, &verdict->findings, finding);
    return &verdict->findings.items[verdict->findings.count - 1];
}

void sc_verdict_fact(sc_verdict *verdict, const char *label, const char *text, ...) {
    va_list arguments;
    va_start(arguments, text);
    sc_fact fact = {sc_strdup(&verdict->arena, label), sc_vformat(&verdict->arena, text, arguments)};
    va_end(arguments);
    SC_PUSH(&verdict->arena, &verdict->facts, fact);
}

void sc_verdict_note(sc_verdict *verdict, const char *text, ...) {
    va_list arguments;
    va_start(arguments, text);
    const char *note = sc_vformat(&verdict->arena, text, arguments);
    va_end(arguments);
    SC_EACH (const char *, earlier, &verdict->notes)
        if (sc_equal(*earlier, note)) return;
    SC_PUSH(&verdict->arena, &verdict->notes, note);
}

const char *sc_answer_name(sc_answer answer) {
    static const char *const names[] = {[SC_ROUNDING] = "rounding",
                                        [SC_BUG] = "bug",
                                        [SC_SETUP] = "setup",
                                        [SC_INCONCLUSIVE] = "inconclusive"};
    return names[answer];
}

const char *sc_phase_name(sc_phase phase) {
    static const char *const names[] = {"init",     "input", "forward", "loss",
                                        "backward", "grad",  "norm",    "update"};
    return names[phase];
}
