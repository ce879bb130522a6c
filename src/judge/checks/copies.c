/* Do the copies that several ranks hold of a weight, and of its gradient, agree? */
#include "judge/checks/check.h"

/* In a run that was only watched, copies may drift by rounding unless their gradients were the same bits. */
static bool copies_must_be_equal(const sc_facts *facts, const sc_whole *whole, int step) {
    for (int earlier = 1; earlier <= step && !facts->test->steer; earlier++)
        if (facts->at[earlier].gradients[whole->index].copies_gap > 0) return false;
    return true;
}

static bool surely_copies(const sc_facts *facts, const sc_whole *whole) {
    const sc_pieces *pieces = &facts->layout.by_whole[whole->index];
    SC_EACH (sc_piece *const, piece, pieces) {
        bool same_name = sc_equal((*piece)->parameter->name, pieces->items[0]->parameter->name);
        if ((*piece)->placement == SC_BY_GUESS || ((*piece)->constant && !same_name) ||
            (!facts->same_start && (*piece)->constant && !sc_equal((*piece)->parameter->name, whole->name)))
            return false;
    }
    return whole->used;
}

static bool weights_agree(const sc_facts *facts, sc_findings *out, const sc_whole *whole, int step) {
    SC_SCRATCH(scratch);
    int rank = 0;
    sc_parts parts = sc_live_weights(scratch, facts, whole->index, step + 1);
    double gap = sc_copies_gap(scratch, &parts, whole, &rank);
    if (!(gap > 0) || !copies_must_be_equal(facts, whole, step)) return true;
    double size = sqrt(sc_values_measure(&parts.items[0].values, &parts.items[0].values).ref2);
    if (!(gap > sc_copies_limit(sc_type_precision(whole->start.tensor.dtype), size,
                                sc_update_size(scratch, facts, whole, step))))
        return true;
    int first = parts.items[0].piece->record->rank;
    bool stale = sc_kept_old_values(scratch, facts, whole->index, step, rank) ||
                 sc_kept_old_values(scratch, facts, whole->index, step, first);
    sc_finding *finding =
        sc_find(out, SC_COPIES_DIFFER, stale ? SC_KIND_STALE_PARAMS : SC_KIND_UNEXPLAINED, whole->name, step,
                SC_PHASE_UPDATE, "its copies differ between ranks after the step");
    finding->error = gap / size;
    sc_add_rank(out, finding, first);
    sc_add_rank(out, finding, rank);
    return false;
}

static bool gradients_agree(const sc_facts *facts, sc_findings *out, const sc_whole *whole, int step) {
    const sc_gradient *gradient = &facts->at[step].gradients[whole->index];
    /* The test may be another job, so the limit follows its own gradient's size. */
    double size = sqrt(sc_diff_test2(&gradient->diff)), limit = gradient->copies_limit / gradient->size;
    if (facts->reduces_late || !gradient->testable || !(gradient->copies_gap > limit * size)) return true;
    sc_kind kind =
        facts->at[step].batch.groups > 1 ? SC_KIND_DP_GRAD_NOT_SYNCED : SC_KIND_REPLICATED_GRAD_NOT_REDUCED;
    if (sc_is_tied_across_stages(facts, whole->index)) kind = SC_KIND_TIED_GRAD_NOT_SYNCED;
    sc_finding *finding = sc_find(out, SC_COPIES_DIFFER, kind, whole->name, step, SC_PHASE_GRAD,
                                  "the ranks' copies of its gradient disagree");
    finding->error = gradient->copies_gap / size;
    finding->limit = limit;
    sc_add_holders(facts, out, finding, whole->index);
    return false;
}

/* From the last weight to the first, as backward goes. */
sc_outcome sc_check_copies(const sc_facts *facts, sc_findings *out) {
    for (int step = 1; step <= SC_MIN(facts->same_batch_steps, facts->copy_steps); step++) {
        for (int whole = facts->wholes; whole-- > 0;)
            if (surely_copies(facts, sc_whole_at(facts, whole)) &&
                !gradients_agree(facts, out, sc_whole_at(facts, whole), step))
                return SC_FAILED;
        for (int whole = facts->wholes; step < facts->copy_steps && whole-- > 0;)
            if (surely_copies(facts, sc_whole_at(facts, whole)) &&
                !weights_agree(facts, out, sc_whole_at(facts, whole), step))
                return SC_FAILED;
    }
    return facts->copy_steps && facts->same_batch_steps ? SC_PASSED : SC_NOT_TESTED;
}
