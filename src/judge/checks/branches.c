/* A faint branch, such as the queries' while attention is nearly even, adds little to the gradient that it
 * shares with others. In a narrow type a fault in what it passes back then stays within every weight's limit.
 * So each layer's gain is compared: the length of its input's gradient over that of its output's. That needs
 * no alignment of rows, and no factor on the loss changes it. It proves nothing, and asks for fp32. */
#include "judge/checks/check.h"

enum { STEP = 1 };
static const double MOST_GAIN = 1.5; /* terms of a sum over ranks are nearly orthogonal, but not quite */

/* Ranks that hold the same values count once. */
static double length_of(const sc_entries *entries) {
    SC_SCRATCH(scratch);
    sc_table first_holder = {0};
    double square = 0;
    SC_EACH (const sc_entry *const, listed, entries) {
        const sc_entry *entry = *listed, *first = sc_table_get(&first_holder, entry->hash);
        if (first && first->rank != entry->rank) continue;
        sc_table_put(scratch, &first_holder, entry->hash, (void *)entry);
        sc_values values = {*entry->tensor, 1, true};
        square += sc_values_measure(&values, &values).ref2;
    }
    return sqrt(square);
}

static double gain_of(const sc_entries *in, const sc_entries *out) { return length_of(in) / length_of(out); }

sc_outcome sc_check_branches(const sc_facts *facts, sc_findings *out) {
    if (!facts->arithmetic->narrow || facts->ref->in_fp32 || facts->sketched || !facts->steps)
        return SC_NOT_TESTED;
    SC_SCRATCH(scratch);
    sc_sites sites = sc_sites_of(scratch, facts->reference, NULL, &facts->layout, STEP);
    SC_EACH (const sc_site, in, &sites) {
        const sc_site *got = sc_gradient_given_to(&sites, in);
        if (!got || in->test.count != 1 || got->test.count != 1 || sc_site_is_sketched(in) ||
            sc_site_is_sketched(got) || !facts->at[STEP].gradients[in->whole].testable)
            continue;
        double gain =
            gain_of(&in->test.items[0].entries, &got->test.items[0].entries) / gain_of(&in->ref, &got->ref);
        if (!(isfinite(gain) && fmax(gain, 1 / gain) > MOST_GAIN)) continue;
        sc_find(out, SC_NOT_COMPARED, SC_KIND_WIDE_LIMITS, sc_module_name(in->module), STEP,
                SC_PHASE_BACKWARD,
                "it passes on %.2g times the reference's gradient, and in this type the weights' limits are "
                "too wide to show whether that does harm",
                gain)
            ->factor = gain;
        return SC_FAILED;
    }
    return SC_PASSED;
}
