/* Does the reference repeat itself, so that its twin measures rounding and nothing else? */
#include "judge/checks/check.h"

/* Rounding cannot move a mean loss this far, so something that was not seen differs between the two. */
static bool is_far(const sc_facts *facts, int step) {
    const sc_loss *ref = &facts->at[step].loss.ref;
    double twin = sc_loss_of(facts->at[step].twin->trace, step, NULL).mean,
           limit = sc_twin_limit(facts->arithmetic, facts->arithmetic->narrow ? 0 : ref->roundoff);
    return fabs(twin - ref->mean) > limit * fmax(fabs(ref->mean), 1);
}

sc_outcome sc_check_twin(const sc_facts *facts, sc_findings *out) {
    if (!facts->twins.count) {
        SC_NOTE_THAT(
            out, "there was no twin, so the limits come from the type (%s) alone, and small faults can pass",
            sc_arithmetic_label(facts->arena, facts->coarsest));
        return SC_NOT_TESTED;
    }
    if (!facts->has_twin) {
        SC_NOTE_THAT(
            out,
            "two runs of the reference differ in their weights or data: it sets no seed, or not every one");
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_INIT,
                "the reference does not repeat itself, so its noise could not be measured")
            ->next = "seed the weights and the data (`torch.manual_seed`)";
    }
    for (int step = 1; step <= facts->steps && !out->count; step++)
        if (facts->at[step].twin && is_far(facts, step))
            sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, "loss", step, SC_PHASE_LOSS,
                    "two runs of the reference differ by far more than rounding, so its noise could not be "
                    "measured")
                ->next = "seed every generator that the program uses: PyTorch's, NumPy's and Python's";
    return sc_outcome_of(out);
}
