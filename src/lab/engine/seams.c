#include "lab/engine/seams.h"

#include <math.h>

#include "base/hash.h"
#include "lab/engine/step.h"

static void draw_weight(const sc_rank *rank, const sc_weight *weight) {
    sc_draw_shard(rank, weight, rank->tp.index);
}

static int64_t batch_number(const sc_rank *rank, int64_t index) {
    return index * rank->dp.size + rank->dp.index;
}

static int64_t first_head(const sc_rank *rank) {
    return rank->config->heads / rank->tp.size * rank->tp.index;
}

static uint64_t dropout_stream(const sc_rank *rank, bool split) {
    if (rank->config->without & SC_WITHOUT_DROPOUT_STREAMS) return sc_hash_pair(0, 0);
    return sc_hash_pair((uint64_t)rank->dp.index, split ? (uint64_t)rank->tp.index : 0);
}

static void gather_tokens(const sc_rank *rank, sc_mat tokens) {
    if (rank->config->sequence_parallel) sc_all_gather(&rank->tp, tokens);
}

void sc_sum_shards(const sc_rank *rank, sc_mat partial, bool own_rows) {
    sc_dtype dtype = rank->config->dtype, wire = sc_wire(rank, dtype);
    sc_mat_round(partial, wire);
    if (own_rows)
        sc_reduce_scatter(&rank->tp, partial, wire);
    else
        sc_all_reduce(&rank->tp, partial, wire);
    if (wire != dtype) sc_mat_round(partial, dtype);
}

static void reduce_tokens(const sc_rank *rank, sc_mat partial) {
    sc_sum_shards(rank, partial, rank->config->sequence_parallel);
}

static void reduce_output(const sc_rank *rank, sc_mat output, const sc_weight *bias) {
    reduce_tokens(rank, output);
    if (bias) sc_mat_add(rank->threads, sc_own_rows(rank, output), bias->value, rank->config->dtype);
}

static void reduce_loss_terms(const sc_rank *rank, sc_mat terms) {
    sc_all_reduce(&rank->tp, terms, rank->storage);
}

static double token_weight(const sc_rank *rank) {
    return sc_replica_gain(rank) / (double)SC_MAX(rank->step_labels, 1);
}

static bool clears_grads(const sc_rank *rank) { return rank->batch->index == 0; }

static void reduce_token_grad(const sc_rank *rank, const sc_weight *weight) {
    sc_all_reduce(&rank->tp, weight->grad, sc_wire(rank, rank->config->grad_dtype));
}

static void reduce_replica_grads(const sc_rank *rank) {
    sc_dtype wire = sc_wire(rank, rank->config->grad_dtype);
    if (sc_replica_gain(rank) != 1) {
        sc_mat_scale(rank->grads, 1 / sc_replica_gain(rank));
        sc_mat_round(rank->grads, wire);
    }
    sc_all_reduce(&rank->dp, rank->grads, wire);
}

/* Each term of a split weight has a slot, and all whole weights share the last. Only one rank fills a slot,
 * so the all-reduce rounds nothing, and the order of the sum is that of the slots. */
double sc_grad_norm_over(const sc_rank *rank, const sc_member *group, bool with_whole) {
    int64_t last = rank->terms * rank->tp.size;
    double *own = rank->slots + rank->terms * rank->tp.index;
    sc_mat slots = sc_doubles(rank->slots, last + 1);
    sc_mat_clear(slots);
    SC_EACH (sc_weight *, each, &rank->weights) {
        const sc_weight *weight = *each;
        sc_mat grad = weight->cut == SC_BY_COLUMNS ? weight->grad : sc_mat_flat(weight->grad);
        if (weight->cut == SC_WHOLE && with_whole) rank->slots[last] += sc_mat_squares(rank->threads, grad);
        for (int64_t term = 0; weight->cut != SC_WHOLE && term < rank->terms; term++)
            own[term] += sc_mat_squares(rank->threads, sc_column_block(grad, term, rank->terms));
    }
    sc_all_reduce(group, slots, SC_F64);
    return sqrt(sc_kernels_f64.sum(rank->slots, slots.columns));
}

static double grad_norm(const sc_rank *rank) {
    return sc_grad_norm_over(rank, &rank->tp, rank->tp.index == 0);
}

static bool overflowed(const sc_rank *rank, double norm) {
    double found = !isfinite(norm);
    sc_all_reduce_largest(&rank->world, sc_doubles(&found, 1));
    return found > 0;
}

static double clip_factor(const sc_rank *rank, const sc_weight *weight, double norm) {
    (void)weight;
    return rank->clip > 0 ? fmin(1, rank->clip / (norm + 1e-6)) : 1;
}

static void gather_update(const sc_rank *rank) { sc_all_gather(&rank->dp, rank->masters); }

const sc_seams sc_sound_seams = {
    .draw_weight = draw_weight,
    .batch_number = batch_number,
    .first_head = first_head,
    .dropout_stream = dropout_stream,
    .gather_input = gather_tokens,
    .reduce_output = reduce_output,
    .gather_output_grad = gather_tokens,
    .reduce_input_grad = reduce_tokens,
    .reduce_loss_terms = reduce_loss_terms,
    .token_weight = token_weight,
    .clears_grads = clears_grads,
    .reduce_token_grad = reduce_token_grad,
    .reduce_replica_grads = reduce_replica_grads,
    .grad_norm = grad_norm,
    .overflowed = overflowed,
    .clip_factor = clip_factor,
    .gather_update = gather_update,
};
