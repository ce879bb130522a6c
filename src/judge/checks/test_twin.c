/* How far did a twin of the test widen the limits? The reference does not vouch for the test's own noise, so
 * that is always told, and never carries a matrix past the widest limit that means anything. */
#include "align/weights/place.h"
#include "judge/checks/check.h"
#include "judge/resolution.h"

typedef struct {
    int whole, step;      /* with the tightest limit */
    double before, after; /* relative */
    bool needed;          /* the gradient passed only because of it */
} widening;

static widening widening_of(const sc_facts *facts, int whole) {
    widening found = {whole, .before = INFINITY, .after = INFINITY};
    for (int step = 1;
         step <= (facts->blocks.step && !facts->parted ? facts->blocks.step : facts->compared_steps);
         step++) {
        const sc_gradient *g = &facts->at[step].gradients[whole];
        if (g->vanishes || (step == facts->blocks.step && !g->testable)) continue;
        found.needed |= g->error > sc_with_drift(facts, step, g->unwidened_limit);
        found.before = fmin(found.before, g->unwidened_limit / g->size);
        if (g->limit / g->size < found.after) found.step = step;
        found.after = fmin(found.after, g->limit / g->size);
    }
    return found;
}

sc_outcome sc_check_test_twin(const sc_facts *facts, sc_findings *out) {
    if (!facts->test_twin || (facts->across_precisions && facts->twin_scale > 1)) return SC_NOT_TESTED;
    widening most = {.before = 1, .after = 1}, matrix = {0};
    int needed = 0;
    SC_EACH (const sc_whole, whole, &facts->reference->wholes) {
        if (!whole->used) continue;
        widening own = widening_of(facts, whole->index);
        needed += own.needed;
        if (own.after / own.before > most.after / most.before) most = own;
        if (own.needed && own.after > matrix.after && !sc_is_vector(&whole->start.tensor.shape)) matrix = own;
    }
    if (most.step)
        SC_NOTE_THAT(
            out,
            "a twin of the test widened the limits, that of `%s` from %s to %s; %d gradient%s passed "
            "only because of it",
            sc_whole_at(facts, most.whole)->name, sc_percent(out->arena, most.before),
            sc_percent(out->arena, most.after), needed, needed == 1 ? "" : "s");
    if (sc_is_too_wide(matrix.after))
        sc_find(out, SC_NOT_COMPARED, SC_KIND_WIDE_LIMITS, sc_whole_at(facts, matrix.whole)->name,
                matrix.step, SC_PHASE_GRAD, "the test's own noise would let an error of %s pass",
                sc_percent(out->arena, matrix.after))
            ->limit = matrix.after;
    return sc_outcome_of(out);
}
