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
sc_status sc_gather_blocks(sc_facts *facts, sc_error *err);

/* For one step. */
void sc_gather_batch(sc_facts *facts, int step);
sc_status sc_gather_step_gradients(sc_facts *facts, int step, sc_error *err);
void sc_gather_update(sc_facts *facts, int step);
sc_status sc_gather_errors(sc_facts *facts, int step, double factor, sc_error *err);

#endif
