/* Does one optimizer end with the same state in both runs? The updates test only the state that these steps
 * have read, and not, say, slow weights or an average that it keeps for later. */
#include "judge/checks/check.h"
#include "judge/state.h"

/* The entries of one key, for one whole weight. */
typedef struct {
    sc_state_group group;
    int whole;
    bool in_parts; /* some are a shard's own, such as the statistics of its rows */
} held_state;

typedef struct {
    sc_arena *arena;
    sc_table by_key, keepers[2]; /* the latter by run: which optimizer has state for which whole */
    SC_VEC(held_state *) all;
    bool *mixed; /* by whole: a piece of it holds other values too */
} holdings;

static uint64_t keeper_of(const sc_state *state, int whole) {
    return sc_hash_pair(sc_hash_string(state->class_name), (uint64_t)whole);
}

static void gather(holdings *h, const sc_layout *layout, int run) {
    for (int rank = 0; rank < layout->trace->world; rank++)
        SC_EACH (const sc_state, state, &layout->trace->ranks[rank].ledger.of_optimizers) {
            if ((size_t)state->parameter >= layout->ranks[rank].count) continue;
            const sc_piece *piece = layout->ranks[rank].items[state->parameter];
            if (!piece->map.count) continue;
            int whole = piece->map.items[0].whole;
            int64_t count = sc_map_count(&piece->map, whole);
            SC_EACH (const sc_block, block, &piece->map)
                h->mixed[block->whole] |= count != sc_tensor_count(sc_piece_start(piece));
            uint64_t key = sc_hash_pair(keeper_of(state, whole), sc_hash_string(state->name));
            bool is_new = !sc_table_get(&h->by_key, key);
            held_state *held = SC_TABLE_ITEM(h->arena, &h->by_key, key, held_state);
            if (is_new) SC_PUSH(h->arena, &h->all, held);
            held->whole = whole;
            held->in_parts |= !state->per_value && count != sc_whole_count(&layout->wholes[whole]);
            SC_PUSH(h->arena, &held->group.of[run], state);
            sc_table_add(h->arena, &h->keepers[run], keeper_of(state, whole));
        }
}

/* What is wrong with it, or NULL. */
static const char *difference(const sc_facts *facts, const holdings *h, const held_state *held,
                              const sc_state *state) {
    uint64_t keeper = keeper_of(state, held->whole);
    if (h->mixed[held->whole] || held->in_parts || !sc_table_get(&h->keepers[SC_OF_REF], keeper) ||
        !sc_table_get(&h->keepers[SC_OF_TEST], keeper))
        return NULL;
    if (!held->group.of[SC_OF_REF].count || !held->group.of[SC_OF_TEST].count)
        return state->per_value ? "the same optimizer keeps this state in one run only" : NULL;
    return sc_optimizer_state_agrees(facts, &held->group)
               ? NULL
               : "the optimizer ends with other values in this state, though its updates agree so far";
}

sc_outcome sc_check_optimizer_state(const sc_facts *facts, sc_findings *out) {
    /* State may be a copy of the weights from before they were pinned. */
    if (!facts->steered || facts->test->pinned || facts->lock_steps < facts->steps ||
        facts->ref->ranks[0].ledger.after != facts->test->ranks[0].ledger.after)
        return SC_NOT_TESTED;
    SC_SCRATCH(scratch);
    holdings h = {scratch, .mixed = SC_NEW(scratch, bool, facts->wholes)};
    gather(&h, &facts->reference->layout, SC_OF_REF);
    gather(&h, &facts->layout, SC_OF_TEST);
    sc_table told = {0};
    SC_EACH (held_state *const, held, &h.all) {
        const sc_states *of = (*held)->group.of;
        const sc_state *state = of[of[SC_OF_REF].count ? SC_OF_REF : SC_OF_TEST].items[0];
        const char *what = difference(facts, &h, *held, state);
        if (!what || !sc_table_add(scratch, &told, sc_hash_string(state->name))) continue;
        const char *name = sc_format(out->arena, "%s (the optimizer's %s)",
                                     sc_whole_at(facts, (*held)->whole)->name, state->name);
        sc_finding *finding = sc_find(out, SC_NOT_COMPARED, SC_KIND_UNEXPLAINED, name, facts->steps,
                                      SC_PHASE_UPDATE, "%s", what);
        finding->of_state = true;
        finding->next = "check with more `--steps`, so that the updates come to read this state";
    }
    return h.keepers[SC_OF_REF].count && h.keepers[SC_OF_TEST].count ? sc_outcome_of(out) : SC_NOT_TESTED;
}
