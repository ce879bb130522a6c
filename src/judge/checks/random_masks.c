/* Random masks differ by layout, which may explain a mismatch. Do they at least repeat from run to run? */
#include "judge/checks/check.h"

static double twin_error(const sc_facts *facts, int rank, const sc_module *module, bool output) {
    const sc_entry *own = sc_module_tensor(&facts->ref->ranks[rank], SC_AT_FORWARD, module->name, output),
                   *other = sc_module_tensor(&facts->twins.items[0].trace->ranks[rank], SC_AT_FORWARD,
                                             module->name, output);
    if (!own || !other || !sc_shape_equal(&own->tensor->shape, &other->tensor->shape) || !own->tensor->data ||
        !other->tensor->data)
        return 0;
    sc_values theirs = sc_entry_values(own), ours = sc_entry_values(other);
    sc_diff diff = sc_values_measure(&theirs, &ours);
    return sc_diff_error(&diff);
}

/* Without a seed a twin draws other masks, and would pass their effect off as rounding. */
static bool twin_drew_alike(const sc_facts *facts, int rank, const sc_module *module) {
    return !facts->twins.count ||
           twin_error(facts, rank, module, true) <=
               sc_twin_limit(facts->arithmetic, twin_error(facts, rank, module, false));
}

sc_outcome sc_check_random_masks(const sc_facts *facts, sc_findings *out) {
    const sc_record *ref_record = NULL, *test_record = NULL;
    const sc_pass *theirs = sc_first_random_pass(facts->ref, &ref_record),
                  *ours = sc_first_random_pass(facts->test, &test_record);
    if (facts->draws.other_sample)
        sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_DROPOUT_STREAMS, "input", facts->draws.other_sample->step,
                SC_PHASE_INPUT, "the runs sample at random before they train, and draw different numbers")
            ->next = "expect other samples under another layout or seed";
    if (!theirs && !ours) return sc_outcome_of(out);
    const sc_module *module = theirs ? &ref_record->modules.items[theirs->random_modules.items[0]]
                                     : &test_record->modules.items[ours->random_modules.items[0]];
    bool in_forward = facts->ref->random_forward || facts->test->random_forward;
    if (!facts->draws.same)
        sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_DROPOUT_STREAMS,
                in_forward ? sc_module_name(module) : "loss", 1,
                in_forward ? SC_PHASE_FORWARD : SC_PHASE_LOSS, "%s",
                theirs && ours ? "it draws random numbers, and the two layouts draw different ones"
                               : "it draws random numbers in one run only")
            ->scope.phases = in_forward ? SC_IN(FORWARD) : SC_IN(LOSS);
    if (theirs && !twin_drew_alike(facts, ref_record->rank, module))
        sc_find(out, SC_JOBS_DIFFER, SC_KIND_DROPOUT_STREAMS, sc_module_name(module), 1, SC_PHASE_FORWARD,
                "it draws other random numbers in every run")
            ->next = "set a seed (`torch.manual_seed`), or set dropout to 0 in both runs";
    return sc_outcome_of(out);
}
