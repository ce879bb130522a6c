/* One rank's part in a job. All ranks make the calls of step.c and optimizer.c together. */
#ifndef SC_LAB_ENGINE_STEP_H
#define SC_LAB_ENGINE_STEP_H

#include "lab/engine/rank.h"

/* init.c: the first weights */
void sc_init_weights(sc_rank *rank);

/* Fills this rank's shard of `weight` with what tensor-parallel rank `index` should start from. */
void sc_draw_shard(const sc_rank *rank, const sc_weight *weight, int index);
/* Fills `block` from the weight's stream, as if its rows lay `stride` apart from draw number `first` on. */
void sc_draw_block(const sc_rank *rank, const sc_weight *weight, sc_mat block, int64_t first, int64_t stride);

/* step.c. Runs global batch `number` of a set and returns its loss. The training set leaves gradients. */
double sc_run_batch(sc_rank *rank, sc_data_set set, int64_t number);

/* optimizer.c */
void sc_optimizer_start(sc_rank *rank);
/* Clips and updates, or sets rank->skipped if the gradients overflowed. Returns their norm, or NaN. */
double sc_optimizer_step(sc_rank *rank);
double sc_learning_rate(const sc_engine_config *config, int64_t updates);

/* log.c: Megatron-LM's log format */
/* The steps since the last line. */
typedef struct {
    int64_t steps, skipped, not_finite;
    double loss_sum, seconds, grad_norm;
} sc_log_interval;

void sc_log_opening(sc_arena *arena, const sc_sink *log, const sc_rank *rank);
void sc_log_iteration(const sc_sink *log, const sc_rank *rank, const sc_log_interval *interval);
/* `where` is "", " on validation set" or " on test set". */
void sc_log_validation(const sc_sink *log, const sc_rank *rank, const char *where, double loss);

#endif
