#include "judge/draws.h"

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

bool sc_batch_norms_see_other_rows(const sc_facts *facts) {
    if (!facts->steps || !(sc_batch_is_recut(facts, 1) || facts->ref->world > 1)) return false;
    for (const sc_record *record = facts->test->ranks; record < facts->test->ranks + facts->test->world;
         record++)
        SC_EACH (const sc_module, module, &record->modules)
            if (sc_starts_with(module->class_name, "BatchNorm")) return true;
    return false;
}
