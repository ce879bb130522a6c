/* The first weights. */
#ifndef SC_LAB_ENGINE_INIT_H
#define SC_LAB_ENGINE_INIT_H

#include "lab/engine/rank.h"

void sc_init_weights(sc_rank *rank);

/* Fills this rank's shard of `weight` with what tensor-parallel rank `index` should start from. */
void sc_draw_shard(const sc_rank *rank, const sc_weight *weight, int index);
/* Fills `block` from the weight's stream, as if its rows lay `stride` apart from draw number `first` on. */
void sc_draw_block(const sc_rank *rank, const sc_weight *weight, sc_mat block, int64_t first, int64_t stride);

#endif
