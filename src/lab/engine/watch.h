/* The engine under `record` and `check`. It tells a recorder what the PyTorch capture would, and is steered
 * as that is. Each call does nothing unless the rank is being recorded, and is training.
 *
 * No call fails, since a rank that left would keep the others waiting. The first error is kept instead. */
#ifndef SC_LAB_ENGINE_WATCH_H
#define SC_LAB_ENGINE_WATCH_H

#include "lab/engine/rank.h"
#include "trace/plan.h"

/* Before the rank's thread starts. `plan` must outlive the arena's use. */
void sc_watch_attach(sc_arena *arena, sc_rank *rank, const sc_plan *plan);
/* Declares the model. It may replace the first weights and the modules' settings. */
void sc_watch_begin(sc_rank *rank);
/* Closes the record if it is still open. */
void sc_watch_end(sc_rank *rank);
/* Whether the plan wants no more steps from this rank. */
bool sc_watch_satisfied(const sc_rank *rank);
const sc_error *sc_watch_error(const sc_rank *rank); /* NULL if there was none */

/* May replace the tokens and labels. */
void sc_watch_batch(sc_rank *rank, sc_batch *batch);
/* A module is entered: with a floating input, or without. */
void sc_watch_input(sc_rank *rank, sc_part *part, sc_mat input);
void sc_watch_call(sc_rank *rank, sc_part *part);
void sc_watch_random(sc_rank *rank, const sc_part *part);
/* A twin moves the first output of each pass. */
void sc_watch_output(sc_rank *rank, const sc_part *part, sc_mat output);
/* Whether the stream, or its gradient, is to go on as it came into this layer. */
bool sc_watch_bypasses(sc_rank *rank, const sc_part *part);
void sc_watch_output_grad(sc_rank *rank, const sc_part *part, sc_mat grad);
void sc_watch_input_grad(sc_rank *rank, const sc_part *part, sc_mat grad);
/* Returns what to multiply the loss by. */
double sc_watch_loss(sc_rank *rank, double loss);

void sc_watch_overflow(sc_rank *rank);
/* May replace the optimizer's settings and the clipping threshold. */
void sc_watch_optimizer(sc_rank *rank, double norm);
/* `factor` is what the gradient is yet to be multiplied by. Both may be replaced. */
void sc_watch_grad(sc_rank *rank, const sc_weight *weight, double *factor);
void sc_watch_step(sc_rank *rank);

#endif
