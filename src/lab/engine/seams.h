/* The seams of a parallel job: each place where a rank's work depends on the others'. The model reaches them
 * through this table. seams.c holds the right ones, and a fault (faults.c) replaces one of them. */
#ifndef SC_LAB_ENGINE_SEAMS_H
#define SC_LAB_ENGINE_SEAMS_H

#include "lab/engine/rank.h"

/* Rows of sc_model.loss_terms. Logits are taken less the largest of their token. */
enum { SC_EXP_SUM, SC_LOGIT_SUM, SC_LABEL_LOGIT, SC_LOGIT_COUNT };

typedef struct sc_seams {
    void (*draw_weight)(const sc_rank *rank, const sc_weight *weight);
    /* Which micro-batch of the global batch is this rank's number `index`. */
    int64_t (*batch_number)(const sc_rank *rank, int64_t index);
    int64_t (*first_head)(const sc_rank *rank);
    /* `split`: the ranks of a tensor-parallel group hold different parts of the activation. */
    uint64_t (*dropout_stream)(const sc_rank *rank, bool split);

    /* Around the linear layers, on (T,H) matrices. */
    void (*gather_input)(const sc_rank *rank, sc_mat input);
    void (*reduce_output)(const sc_rank *rank, sc_mat output, const sc_weight *bias);
    void (*gather_output_grad)(const sc_rank *rank, sc_mat grad);
    void (*reduce_input_grad)(const sc_rank *rank, sc_mat grad);

    void (*reduce_loss_terms)(const sc_rank *rank, sc_mat terms);
    /* The factor on each token's loss in the present micro-batch. */
    double (*token_weight)(const sc_rank *rank);

    bool (*clears_grads)(const sc_rank *rank);
    void (*reduce_token_grad)(const sc_rank *rank, const sc_weight *weight);
    void (*reduce_replica_grads)(const sc_rank *rank);
    double (*grad_norm)(const sc_rank *rank);
    bool (*overflowed)(const sc_rank *rank, double norm);
    double (*clip_factor)(const sc_rank *rank, const sc_weight *weight, double norm);
    void (*gather_update)(const sc_rank *rank);
} sc_seams;

extern const sc_seams sc_sound_seams;

/* Each replica's loss is this many times its share of the whole, and their gradients are then averaged.
 * An exact run just sums, since a factor such as 3 would round. */
static inline double sc_replica_gain(const sc_rank *rank) { return rank->config->exact ? 1 : rank->dp.size; }

/* The type that partial results are rounded to before they are added. */
static inline sc_dtype sc_wire(const sc_rank *rank, sc_dtype dtype) {
    return rank->config->exact ? rank->storage : dtype;
}

/* Sums partial results over the tensor-parallel ranks, into all rows or only each rank's own. */
void sc_sum_shards(const sc_rank *rank, sc_mat partial, bool own_rows);
/* The norm of the gradient shards of `group`, with this rank's whole weights if `with_whole`. */
double sc_grad_norm_over(const sc_rank *rank, const sc_member *group, bool with_whole);

/* faults.c: the bugs that `--fault` plants */
/* Fails if the fault is unknown, or could change nothing in this job. */
sc_status sc_fault_check(sc_arena *arena, const sc_engine_config *config, sc_error *err);
/* The sound seams, but for the one that the job's fault replaces. */
const sc_seams *sc_fault_seams(sc_arena *arena, const sc_engine_config *config);
void sc_fault_help(sc_text *out);

#endif
