#include "verdict/decide.h"

static bool share_a_tensor(const sc_strings *a, const sc_strings *b) {
    SC_EACH (const char *, one, a)
        if (sc_strings_hold(b, *one)) return true;
    return !a->count || !b->count;
}

static bool overlap(const sc_scope *a, const sc_scope *b) {
    bool phases = !a->phases || !b->phases || a->phases & b->phases;
    bool steps =
        (!a->last_step || b->first_step <= a->last_step) && (!b->last_step || a->first_step <= b->last_step);
    return phases && steps && share_a_tensor(&a->tensors, &b->tensors);
}

static bool explains(const sc_finding *finding, sc_effect effect, const sc_finding *failure) {
    return failure && finding->effect == effect && overlap(&finding->scope, &failure->scope);
}

static bool is_explained(const sc_findings *all, sc_effect effect, const sc_finding *failure) {
    SC_EACH (const sc_finding, finding, all)
        if (explains(finding, effect, failure)) return true;
    return false;
}

static bool is_sure(const sc_findings *all, const sc_finding *failure) {
    return failure && !is_explained(all, SC_DOUBT, failure) && !is_explained(all, SC_UNMATCHED, failure);
}

static void keep(sc_findings *kept, sc_finding finding, sc_answer answer) {
    finding.answer = answer;
    SC_PUSH(kept->arena, kept, finding);
}

static void keep_all(sc_findings *kept, const sc_findings *all, sc_effect effect, sc_answer answer) {
    SC_EACH (const sc_finding, finding, all)
        if (finding->effect == effect) keep(kept, *finding, answer);
}

static void keep_explanations(sc_findings *kept, const sc_findings *all, sc_effect effect,
                              const sc_finding *failure, sc_answer answer) {
    SC_EACH (const sc_finding, finding, all)
        if (explains(finding, effect, failure)) keep(kept, *finding, answer);
}

sc_decision sc_decide(const sc_findings *all, bool complete) {
    /* Only the first failure counts: later ones may follow from it. */
    const sc_finding *mismatch = sc_earliest(all, SC_MISMATCH), *copies = sc_earliest(all, SC_COPIES_DIFFER);
    bool unmatched = sc_earliest(all, SC_UNMATCHED);
    sc_findings differences = {all->arena}, kept = {all->arena};
    keep_all(&differences, all, SC_JOBS_DIFFER, SC_SETUP);
    keep_explanations(&differences, all, SC_JOBS_MAY_DIFFER, mismatch, SC_SETUP);
    bool same_job = !differences.count, wants_pinning = false;
    const sc_finding *fault = same_job && is_sure(all, mismatch) ? mismatch
                              : is_sure(all, copies)             ? copies
                                                                 : NULL;

    keep_all(&kept, all, SC_PROVES_BUG, SC_BUG);
    if (fault && !kept.count) keep_all(&kept, all, SC_LIKELY_CAUSE, SC_BUG);
    if (fault && !kept.count) {
        keep(&kept, *fault, SC_BUG);
        wants_pinning = !same_job;
    }
    bool open = !kept.count && (same_job || unmatched); /* neither `bug` nor `setup` */
    wants_pinning |= !kept.count && !open;
    if (open) {
        keep_all(&kept, all, SC_UNMATCHED, SC_INCONCLUSIVE);
        if (!unmatched)
            keep_explanations(&kept, all, SC_DOUBT, mismatch ? mismatch : copies, SC_INCONCLUSIVE);
        if (mismatch && same_job) keep(&kept, *mismatch, SC_INCONCLUSIVE);
        keep_all(&kept, all, SC_NOT_COMPARED, SC_INCONCLUSIVE);
    }
    SC_EACH (const sc_finding, difference, &differences) keep(&kept, *difference, SC_SETUP);
    if (!open) keep_all(&kept, all, SC_NOT_COMPARED, SC_INCONCLUSIVE);
    if (sc_earliest(all, SC_VOIDS)) {
        kept.count = 0;
        keep_all(&kept, all, SC_VOIDS, SC_INCONCLUSIVE);
    }
    sc_answer answer = kept.count ? kept.items[0].answer : complete ? SC_ROUNDING : SC_INCONCLUSIVE;
    const sc_finding *unconfirmed = sc_earliest(all, SC_UNCONFIRMED);
    SC_EACH (sc_finding, finding, &kept)
        if (unconfirmed && finding->answer == SC_BUG) {
            finding->answer = SC_INCONCLUSIVE;
            finding->next = unconfirmed->next;
        }
    return (sc_decision){unconfirmed ? SC_INCONCLUSIVE : answer, kept, wants_pinning};
}
