/* For a program that only infers: are the model's outputs the reference's? */
#include "judge/outputs.h"
#include "judge/checks/check.h"
#include "judge/tokens.h"

enum { NAMES_SHOWN = 3 };

/* The last model's first floating output, whose fault can be traced through the modules. */
static void check_final(const sc_facts *facts, sc_findings *out) {
    int output = sc_final_output(facts->inference);
    if (output < 0) {
        sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, NULL, 1, SC_PHASE_FORWARD,
                "the runs took no optimizer step, and their outputs could not be compared")
            ->next = "let both programs train for a few steps, or return their outputs from a module";
        return;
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
}

/* Not so where the runs put different things first, or a loss over their own part of the batch. */
static bool first_outputs_pair_up(const sc_facts *facts) {
    int final = sc_final_output(facts->inference);
    if (final >= 0 && facts->inference->seen[final].type > SC_TERMS) return true;
    bool any_right = false;
    SC_EACH (const sc_output, output, facts->outputs)
        any_right |= output->last && output->state > SC_OUTPUT_ALONE;
    SC_EACH (const sc_output, output, facts->outputs) {
        if (!output->is_final) continue;
        if (output->state == SC_OUTPUT_UNSURE && output->is_scalar) return false;
        if (output->state < SC_OUTPUT_ALONE) return true;
    }
    SC_EACH (const sc_output, output, facts->outputs)
        if (final < 0 && output->last && output->state == SC_OUTPUT_WRONG) return false;
    return !any_right;
}

static void report(const sc_output *output, sc_findings *out) {
    bool wrong = output->state == SC_OUTPUT_WRONG;
    sc_finding *finding = sc_find(out, wrong ? SC_MISMATCH : SC_NOT_COMPARED,
                                  output->terms ? SC_KIND_OUTPUT_NOT_REDUCED : SC_KIND_UNEXPLAINED,
                                  output->name, 1, SC_PHASE_FORWARD, "%s",
                                  !wrong          ? output->why
                                  : output->terms ? "each rank returns only a term of this output"
                                                  : "this output of the model differs");
    finding->scope.phases = SC_IN(INIT) | SC_IN(FORWARD);
    finding->of_state = !wrong;
    finding->error = output->error;
    finding->limit = isnan(output->error) ? NAN : output->limit;
    if (!output->terms)
        finding->next = wrong ? "compare the code that computes this output"
                              : "let both runs return this output whole, and under one name";
}

static void note(const sc_facts *facts, sc_findings *out, sc_output_state state, const char *text) {
    sc_text names = {.arena = facts->arena};
    int count = 0;
    SC_EACH (const sc_output, output, facts->outputs)
        if (output->state == state && count++ < NAMES_SHOWN)
            sc_text_printf(&names, "%s`%s`", names.size ? ", " : "", output->name);
    if (count) SC_NOTE_THAT(out, "%s: %s%s", text, names.data, count > NAMES_SHOWN ? ", ..." : "");
}

sc_outcome sc_check_outputs(const sc_facts *facts, sc_findings *out) {
    bool paired = !sc_judged_by_tokens(facts) && first_outputs_pair_up(facts);
    if (paired) check_final(facts, out);
    if (paired && sc_final_output(facts->inference) < 0) return SC_NOT_TESTED;
    if (sc_earliest(out, SC_MISMATCH)) return SC_FAILED;
    SC_EACH (const sc_output, output, facts->outputs)
        if (output->state < SC_OUTPUT_ALONE && out->count < NAMES_SHOWN &&
            !(paired && output->is_final && output->state == SC_OUTPUT_UNSURE))
            report(output, out);
    note(facts, out, SC_OUTPUT_ALONE, "outputs that only the reference returns were not compared");
    note(facts, out, SC_OUTPUT_BOUNDED,
         "a mean over the batch could only be seen to lie between the means of its parts");
    return sc_outcome_of(out);
}
