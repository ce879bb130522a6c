/* One rank's part in a step of training or evaluation. All ranks make these calls together. */
#ifndef SC_LAB_ENGINE_STEP_H
#define SC_LAB_ENGINE_STEP_H

#include "lab/engine/rank.h"

/* step.c. Runs global batch `number` of a set and returns its loss. The training set leaves gradients. */
double sc_run_batch(sc_rank *rank, sc_data_set set, int64_t number);

/* optimizer.c */
void sc_optimizer_start(sc_rank *rank);
/* Clips and updates, or sets rank->skipped if the gradients overflowed. Returns their norm, or NaN. */
double sc_optimizer_step(sc_rank *rank);
double sc_learning_rate(const sc_engine_config *config, int64_t updates);

#endif
