/* Does a frozen model that only some steps call, such as a reward model, have other weights? Only the ledger
 * has them. */
#include "judge/checks/check.h"
#include "judge/state.h"

static bool calls_one_at_times(const sc_trace *trace) {
    SC_EACH (const sc_pass, pass, &trace->ranks[0].passes)
        if (pass->frozen && !pass->training) return true;
    return false;
}

static uint64_t key_of(const sc_state *state) {
    return sc_hash_pair(sc_hash_string(state->model), sc_hash_string(state->name));
}

static void gather(sc_arena *arena, const sc_trace *trace, int run, sc_table *by_name) {
    for (int rank = 0; rank < trace->world; rank++)
        SC_EACH (const sc_state, state, &trace->ranks[rank].ledger.states) {
            if (!state->model || state->buffer || state->unreadable || sc_state_changed(state)) continue;
            sc_state_group *group = SC_TABLE_ITEM(arena, by_name, key_of(state), sc_state_group);
            SC_PUSH(arena, &group->of[run], state);
        }
}

sc_outcome sc_check_frozen_models(const sc_facts *facts, sc_findings *out) {
    if (!facts->steps || !calls_one_at_times(facts->ref)) return SC_NOT_TESTED;
    SC_SCRATCH(scratch);
    sc_table by_name = {0};
    gather(scratch, facts->ref, SC_OF_REF, &by_name);
    gather(scratch, facts->test, SC_OF_TEST, &by_name);
    SC_EACH (const sc_state, state, &facts->ref->ranks[0].ledger.states) {
        const sc_state_group *group = state->model ? sc_table_get(&by_name, key_of(state)) : NULL;
        if (!group || !group->of[SC_OF_REF].count || !group->of[SC_OF_TEST].count ||
            sc_measure_state(facts, group).same_start)
            continue;
        sc_find(out, SC_JOBS_MAY_DIFFER, SC_KIND_INIT_BY_LAYOUT,
                sc_format(out->arena, "%s.%s", state->model, state->name), 1, SC_PHASE_INIT,
                "a frozen model has other weights")
            ->next = "load it from one checkpoint in both runs";
        return SC_FAILED;
    }
    return SC_PASSED;
}
