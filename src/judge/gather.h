/* The parts of sc_facts_gather(), in its order. Nothing else writes facts. */
#ifndef SC_JUDGE_GATHER_H
#define SC_JUDGE_GATHER_H

#include "judge/facts.h"

void sc_gather_start(sc_facts *facts);
void sc_gather_batches(sc_facts *facts);
bool sc_twin_holds(const sc_facts *facts, const sc_layout *twin,
                   int step); /* it has the same weights and batch */
sc_status sc_gather_gradients(sc_facts *facts, sc_error *err);
sc_status sc_gather_steps(sc_facts *facts, sc_error *err);
sc_status sc_gather_changes(sc_facts *facts, sc_error *err);
sc_status sc_gather_blocks(sc_facts *facts, sc_error *err);

/* For one step. */
void sc_gather_batch(sc_facts *facts, int step);
sc_status sc_gather_step_gradients(sc_facts *facts, int step, sc_error *err);
/* Of the test's or the twin's gradients. One wrong block does not move it. */
double sc_median_factor(const sc_facts *facts, int step, bool of_twin);
/* How much of the twin's errors lies along the gradients, beyond each step's common factor. */
double sc_along_share(const sc_facts *facts, int first_step, int last_step);
bool sc_factor_is_off(const sc_facts *facts, int step);
void sc_gather_update(sc_facts *facts, int step);
sc_status sc_gather_errors(sc_facts *facts, int step, double factor, sc_error *err);

void sc_gather_hand_overs(sc_facts *facts, int step);

#endif
