/* For a program that only infers: are the model's outputs the reference's? */
#include "judge/checks/check.h"

sc_outcome sc_check_outputs(const sc_facts *facts, sc_findings *out) {
    int output = sc_final_output(facts->inference);
    if (output < 0) {
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_FORWARD,
                "the runs took no optimizer step, and their outputs could not be compared")
            ->next = "let both programs train for a few steps, or return their outputs from a module";
        return SC_NOT_TESTED;
    }
    const sc_activation *seen = &facts->inference->seen[output];
    const char *name = sc_module_name(facts->inference->sites.items[output].module);
    if (seen->type == SC_WRONG || seen->type == SC_TERMS)
        sc_find(out, SC_MISMATCH, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_FORWARD,
                "the model's outputs differ");
    else if (seen->coverage < 1 || seen->reordered)
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, name, 1, SC_PHASE_FORWARD,
                seen->coverage < 1
                    ? "only %.0f%% of the reference's outputs were found in the test"
                    : "%.0f%% of the outputs were found, but in another order than their inputs",
                floor(100 * seen->coverage))
            ->next = "let both runs infer on the same inputs, in at most 256 calls";
    if (seen->type == SC_WRONG && !facts->has_twin &&
        seen->error < facts->arithmetic->assumed_doubt * seen->limit)
        sc_find(out, SC_DOUBT, SC_KIND_UNEXPLAINED, name, 1, SC_PHASE_FORWARD,
                "with no twin, a difference of this size may still be rounding")
            ->next = "use `shardcheck check`";
    return sc_outcome_of(out);
}
