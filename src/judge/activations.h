/* Every module's input and output at one step, and their gradients, against the reference's. A right layout
 * may hold any of these differently, so they locate a mismatch and prove none. */
#ifndef SC_JUDGE_ACTIVATIONS_H
#define SC_JUDGE_ACTIVATIONS_H

#include "align/activations/relate.h"
#include "judge/facts.h"

/* One site: see sc_relation. */
typedef struct {
    sc_relation_type type;
    double error, noise, limit, factor, factor_spread, size, coverage;
    bool copies_disagree, reordered, offset;
} sc_activation;

typedef struct sc_activations {
    sc_sites sites;
    sc_activation *seen; /* by site */
    sc_relater relater;
} sc_activations;

/* Sites that were kept only as sketches are left SC_UNRELATED. */
sc_activations *sc_compare_activations(const sc_facts *facts, int step);
/* The other way round: outputs that were kept as sketches, by their sums over the rows. */
sc_activations *sc_compare_sketched_outputs(const sc_facts *facts, int step);
bool sc_site_is_sketched(const sc_site *site);
/* The last output of a module that was called from outside; -1 if the test has none to compare. */
int sc_final_output(const sc_activations *all);

#endif
