/* A model may draw from NumPy's or Python's generators. Did both runs draw the same? */
#include "judge/checks/check.h"
#include "judge/draws.h"

sc_outcome sc_check_host_draws(const sc_facts *facts, sc_findings *out) {
    const sc_module *module = sc_other_host_draws(facts);
    if (!module) return SC_PASSED;
    sc_finding *finding = sc_find(
        out, SC_JOBS_MAY_DIFFER, SC_KIND_DROPOUT_STREAMS, sc_module_name(module), 1, SC_PHASE_FORWARD,
        "it draws from NumPy's or Python's random generator, and the two runs draw different numbers");
    /* Such a twin gives limits by chance, so a mismatch may first show anywhere. */
    finding->scope.phases = sc_twin_draws_apart(facts) ? SC_WHERE_NOISE_ACTS : SC_IN(FORWARD);
    finding->next = "seed those generators, and draw alike in both runs, or switch that noise off";
    return SC_FAILED;
}
