#include "judge/draws.h"

static const double SAME_SHARE = 1e-4; /* relative; above the order of a sum in fp32 */

/* The first pass that leaves them in a state in which no pass of the other run does; or NULL. */
static const sc_pass *draws_alone(const sc_facts *facts, const sc_trace *trace, const sc_trace *other,
                                  const sc_record **record) {
    sc_table states = {0};
    for (int rank = 0; rank < other->world; rank++)
        SC_EACH (const sc_pass, pass, &other->ranks[rank].passes)
            sc_table_add(facts->arena, &states, pass->host_state);
    for (*record = trace->ranks; *record < trace->ranks + trace->world; ++*record)
        SC_EACH (const sc_pass, pass, &(*record)->passes)
            if (pass->host_state && pass->root >= 0 && pass->step <= SC_MAX(facts->steps, 1) &&
                !sc_table_get(&states, pass->host_state))
                return pass;
    return NULL;
}

const sc_module *sc_other_host_draws(const sc_facts *facts) {
    if (facts->ref->format < SC_FORMAT_WITH_BYPASS || facts->test->format < SC_FORMAT_WITH_BYPASS)
        return NULL; /* older ones do not tell */
    const sc_record *record = NULL;
    const sc_pass *pass = draws_alone(facts, facts->ref, facts->test, &record);
    if (!pass) pass = draws_alone(facts, facts->test, facts->ref, &record);
    return pass ? &record->modules.items[pass->root] : NULL;
}

bool sc_twin_draws_apart(const sc_facts *facts) {
    const sc_record *record = NULL;
    return facts->twins.count && draws_alone(facts, facts->ref, facts->twins.items[0].trace, &record);
}

bool sc_statistics_see_other_rows(const sc_facts *facts) {
    const sc_record *routing = NULL;
    for (int step = 1; step <= facts->steps; step++)
        if (sc_other_load(facts, step, &routing)) return true;
    if (!facts->steps || !(sc_batch_is_recut(facts, 1) || facts->ref->world > 1)) return false;
    for (const sc_record *record = facts->test->ranks; record < facts->test->ranks + facts->test->world;
         record++)
        SC_EACH (const sc_module, module, &record->modules)
            if (sc_starts_with(module->class_name, "BatchNorm")) return true;
    return false;
}

static bool has_load(const sc_trace *trace, int step, const sc_load_shares *load, double roundoff) {
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_load_shares, other, &sc_trace_step(trace, rank, step)->course.loads) {
            bool same = other->shares.count == load->shares.count;
            double limit = fmax(SAME_SHARE, 2 * fmax(roundoff, sc_dtypes[other->dtype].roundoff));
            for (size_t i = 0; same && i < load->shares.count; i++)
                same = fabs(other->shares.items[i] - load->shares.items[i]) <= limit * load->shares.items[i];
            if (same) return true;
        }
    return false;
}

const sc_load_shares *sc_other_load(const sc_facts *facts, int step, const sc_record **record) {
    bool in_reference = false;
    for (int rank = 0; rank < facts->ref->world; rank++)
        in_reference |= sc_trace_step(facts->ref, rank, step)->course.loads.count > 0;
    if (!in_reference || !(sc_batch_is_recut(facts, step) || facts->ref->world > 1 || facts->test->world > 1))
        return NULL;
    for (*record = facts->test->ranks; *record < facts->test->ranks + facts->test->world; ++*record)
        SC_EACH (const sc_load_shares, load, &(*record)->steps.items[step - 1].course.loads)
            if (!has_load(facts->ref, step, load, sc_dtypes[load->dtype].roundoff)) return load;
    return NULL;
}
