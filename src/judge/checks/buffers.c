/* Do the buffers start alike? A rank may rightly hold its own, so this counts only if the forward differs. */
#include "judge/checks/check.h"

static const double ROUNDOFFS = 4; /* a buffer may be computed in another order */
/* The errors of a computed table cancel in its size, but not in its pattern. */
static const double LEAST_PATTERN_GAP = 1e-4;

/* A floating buffer has a size and a pattern, and any other a digest: see docs/traces.md. */
static bool differs(const sc_json *theirs, const sc_json *ours, double limit) {
    if (theirs->type != ours->type) return false;
    if (theirs->type == SC_JSON_STRING) return true;
    if (theirs->type == SC_JSON_NUMBER) return fabs(ours->number - theirs->number) > limit * theirs->number;
    double gap = 0, size = 0;
    for (const sc_json *a = sc_json_first(theirs), *b = sc_json_first(ours); a && b;
         a = a->next, b = b->next) {
        gap = hypot(gap, a->number - b->number);
        size = hypot(size, a->number);
    }
    return gap > fmax(limit, LEAST_PATTERN_GAP) * size;
}

sc_outcome sc_check_buffers(const sc_facts *facts, sc_findings *out) {
    if (facts->ref->lead_in) return SC_NOT_TESTED; /* they may only have drifted */
    const sc_json *reported = NULL;
    SC_EACH (const sc_module_difference, d, &facts->module_differences) {
        bool follows_its_size = d->ours->type == SC_JSON_ARRAY && reported && reported->next == d->ours;
        if (!sc_is_buffer(d->theirs) || follows_its_size ||
            !differs(d->theirs, d->ours, ROUNDOFFS * facts->arithmetic->roundoff))
            continue;
        reported = d->ours;
        const char *name = d->theirs->key + strlen("buffer ");
        sc_finding *finding =
            sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_HIDDEN_DEFAULT, sc_module_name(d->ref), 1,
                    SC_PHASE_FORWARD, "its `%.*s]` has other values", (int)strcspn(name, "]"), name);
        finding->scope.phases = SC_IN(FORWARD);
        finding->next = "build this buffer from the same settings and seed in both runs";
    }
    return sc_outcome_of(out);
}
