#include "verdict/verdict.h"

#include <math.h>

sc_verdict *sc_verdict_new(const char *evidence) {
    sc_arena arena = {0};
    sc_verdict *verdict = SC_NEW(&arena, sc_verdict, 1);
    *verdict = (sc_verdict){.arena = arena,
                            .answer = SC_INCONCLUSIVE,
                            .summary = "",
                            .evidence = evidence,
                            .findings.arena = &verdict->arena,
                            .parameter_coverage = NAN};
    return verdict;
}

sc_verdict *sc_verdict_borrow(const sc_verdict *verdict) {
    if (!verdict) return NULL;
    sc_verdict *copy = sc_verdict_new(verdict->evidence);
    sc_arena own = copy->arena;
    *copy = *verdict;
    copy->arena = own;
    copy->findings = (sc_findings){&copy->arena};
    SC_EACH (const sc_finding, finding, &verdict->findings) SC_PUSH(&copy->arena, &copy->findings, *finding);
    copy->after_alignment = sc_verdict_borrow(verdict->after_alignment);
    return copy;
}

void sc_verdict_free(sc_verdict *verdict) {
    if (!verdict) return;
    sc_verdict_free(verdict->after_alignment);
    sc_arena_free(&verdict->arena);
}

static void free_verdict(void *verdict) { sc_verdict_free(verdict); }

void sc_verdict_free_with(sc_arena *arena, sc_verdict *verdict) {
    sc_arena_defer(arena, free_verdict, verdict);
}

sc_decision sc_verdict_decide(sc_verdict *verdict, bool complete) {
    SC_EACH (const sc_finding, finding, &verdict->findings) {
        if (finding->effect == SC_NOTE) sc_verdict_note(verdict, "%s", finding->what);
        if (finding->effect == SC_UNMATCHED) SC_PUSH(&verdict->arena, &verdict->unmatched, finding->tensor);
        if (finding->of_state && !sc_strings_hold(&verdict->uncompared, finding->tensor))
            SC_PUSH(&verdict->arena, &verdict->uncompared, finding->tensor);
    }
    sc_decision decision = sc_decide(&verdict->findings, complete);
    verdict->answer =
        decision.answer == SC_ROUNDING && verdict->probes.count ? SC_CONSISTENT : decision.answer;
    verdict->findings = decision.findings;
    return decision;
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
    if (!sc_strings_hold(&verdict->notes, note)) SC_PUSH(&verdict->arena, &verdict->notes, note);
}

const char *sc_answer_name(sc_answer answer) {
    static const char *const names[] = {[SC_ROUNDING] = "rounding",
                                        [SC_BUG] = "bug",
                                        [SC_SETUP] = "setup",
                                        [SC_INCONCLUSIVE] = "inconclusive",
                                        [SC_CONSISTENT] = "consistent"};
    return names[answer];
}

const char *sc_probe_outcome_name(sc_outcome outcome) {
    return outcome == SC_PASSED ? "passed" : outcome == SC_FAILED ? "failed" : "not applicable";
}
