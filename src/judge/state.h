/* Measures some entries of the ledger against each other. Means over all ranks' entries do not depend on how
 * a tensor was split or how often it was copied, so nothing has to be aligned. */
#ifndef SC_JUDGE_STATE_H
#define SC_JUDGE_STATE_H

#include "judge/facts.h"

typedef SC_VEC(const sc_state *) sc_states;
enum { SC_OF_REF, SC_OF_TEST, SC_OF_TWIN, SC_STATE_RUNS };

/* Entries that should stand for the same values in each run. */
typedef struct {
    sc_states of[SC_STATE_RUNS];
} sc_state_group;

typedef struct {
    double error, limit; /* relative */
    double noise;        /* the twin's error */
    double factor;       /* of the test's change over the reference's; NaN or infinite if that has none */
    bool same_shapes, same_start;
    bool cast;        /* one run holds it in 16 bits, and the other does not, or in the other such type */
    bool same_values; /* as the finer type would hold them */
} sc_state_gap;

/* The reference and the test must both have entries. */
sc_state_gap sc_measure_state(const sc_facts *facts, const sc_state_group *group);

/* The same for an optimizer's, which follows from the stand-in gradients. */
bool sc_optimizer_state_agrees(const sc_facts *facts, const sc_state_group *group);

/* Whether the steps changed it. A cache that was built or resized does not count. */
bool sc_state_changed(const sc_state *state);
bool sc_state_is_cache(const sc_state *state);
/* A metric, a log or a quantiser's scale: each rank and kernel may keep its own. */
bool sc_state_is_bookkeeping(const sc_state *state);
/* Whether entries of one name have other values on other ranks. */
bool sc_state_is_per_rank(sc_arena *scratch, const sc_states *states);
const char *sc_state_own_name(const sc_state *state); /* in its module */

#endif
