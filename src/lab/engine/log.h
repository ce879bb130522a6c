/* Megatron-LM's log format. */
#ifndef SC_LAB_ENGINE_LOG_H
#define SC_LAB_ENGINE_LOG_H

#include "lab/engine/rank.h"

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
