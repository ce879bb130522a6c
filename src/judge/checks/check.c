#include "judge/checks/check.h"
#include "judge/tokens.h"

static const struct {
    const char *name;
    sc_needs needs;
    sc_outcome (*run)(const sc_facts *facts, sc_findings *out);
} checks[] = {
#define SC_CHECK(name, needs) {#name, needs, sc_check_##name},
#include "judge/checks/table.h"
#undef SC_CHECK
};

sc_outcome sc_outcome_of(const sc_findings *found) {
    SC_EACH (const sc_finding, finding, found)
        if (finding->effect != SC_NOTE) return SC_FAILED;
    return SC_PASSED;
}

static bool has(const sc_facts *facts, sc_needs needs) {
    switch (needs) {
    case SC_WITH_WEIGHTS: return !facts->opaque;
    case SC_BY_BATCHES: return !sc_judged_by_tokens(facts);
    case SC_IN_TRAINING: return facts->steps;
    case SC_IN_INFERENCE: return facts->inference;
    case SC_ON_AGREEMENT: return facts->compared_steps && !facts->parted;
    case SC_ON_MISMATCH: return facts->origin;
    default: return true;
    }
}

/* Runs the checks that have not run and now can, and lists the findings of all. */
static void run_new(const sc_facts *facts, sc_findings *found, sc_verdict *verdict) {
    verdict->findings.count = 0;
    for (size_t i = 0; i < SC_COUNT(checks); i++) {
        if (!found[i].arena && has(facts, checks[i].needs)) {
            found[i].arena = &verdict->arena;
            verdict->checks.items[i].outcome = checks[i].run(facts, &found[i]);
        }
        SC_EACH (const sc_finding, finding, &found[i]) SC_PUSH(&verdict->arena, &verdict->findings, *finding);
    }
}

bool sc_run_checks(sc_facts *facts, sc_verdict *verdict) {
    sc_findings found[SC_COUNT(checks)] = {0}, *all = &verdict->findings;
    for (size_t i = 0; i < SC_COUNT(checks); i++)
        SC_PUSH(&verdict->arena, &verdict->checks, (sc_check_outcome){checks[i].name, SC_NOT_TESTED});
    run_new(facts, found, verdict);
    const sc_finding *first = sc_earliest(all, SC_MISMATCH);
    if (first && !first->tensor) {
        /* The search is costly, and finds only knock-on where the cause is known. */
        if (!sc_earliest(all, SC_PROVES_BUG) && !sc_earliest(all, SC_JOBS_DIFFER))
            facts->origin = sc_find_origin(facts, (int)first->step);
        run_new(facts, found, verdict);
        sc_earliest(all, SC_MISMATCH)->scope =
            facts->origin ? sc_origin_scope(&verdict->arena, facts->origin) : (sc_scope){0};
    }
    for (size_t i = 0; i < SC_COUNT(checks); i++)
        if ((checks[i].run == sc_check_gradients || checks[i].run == sc_check_outputs ||
             checks[i].run == sc_check_tokens ||
             (checks[i].run == sc_check_updates && facts->no_gradients)) &&
            verdict->checks.items[i].outcome == SC_PASSED)
            return true;
    return false;
}
