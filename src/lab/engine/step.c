#include "lab/engine/step.h"

#include "lab/engine/layers.h"

static void load_batch(sc_rank *rank, sc_batch *batch, sc_data_set set, int64_t number) {
    const sc_engine_config *config = rank->config;
    int64_t first =
        number * config->global_batch + rank->seams->batch_number(rank, batch->index) * config->micro_batch;
    for (int64_t sample = 0, at = 0; sample < config->micro_batch; sample++) {
        sc_corpus_sample(config, set, first + sample, rank->sample);
        for (int64_t position = 0; position < config->sequence; position++, at++) {
            int64_t token = rank->sample[position];
            bool masked = config->mask_end_of_document && token == config->corpus->end_of_document;
            batch->tokens[at] = token;
            batch->labels[at] = masked ? SC_NO_LABEL : rank->sample[position + 1];
        }
    }
    sc_watch_batch(rank, batch);
    batch->counted = 0;
    for (int64_t at = 0; at < config->micro_batch * config->sequence; at++)
        batch->counted += batch->labels[at] != SC_NO_LABEL;
}

/* All micro-batches are read first, since each token's weight depends on how many count in the whole step. */
static void load_batches(sc_rank *rank, sc_data_set set, int64_t number) {
    double counted = 0;
    for (sc_batch *batch = rank->batches; batch < rank->batches + rank->batch_count; batch++) {
        load_batch(rank, batch, set, number);
        counted += (double)batch->counted;
    }
    sc_all_reduce(&rank->dp, sc_doubles(&counted, 1), SC_F64);
    rank->step_labels = (int64_t)counted;
}

static void reduce_token_grads(const sc_rank *rank) {
    SC_EACH (sc_weight *, weight, &rank->weights)
        if (rank->config->sequence_parallel && (*weight)->sees_own_tokens)
            rank->seams->reduce_token_grad(rank, *weight);
}

/* An exact run finishes each micro-batch's gradient by itself, and adds them in the order of the global
 * batch: the total so far goes to the first replica, and from there along the chain of replicas. */
static void backward_exactly(sc_rank *rank, bool clears, bool last) {
    SC_EACH (sc_weight *, weight, &rank->weights) (*weight)->fresh = true;
    sc_model_backward(rank);
    reduce_token_grads(rank);
    if (!clears && rank->dp.index == 0) sc_mat_add(1, rank->grads, rank->earlier_grads, rank->storage);
    rank->seams->reduce_replica_grads(rank);
    if (last)
        sc_mat_round(rank->grads, rank->config->grad_dtype);
    else
        sc_mat_copy(rank->earlier_grads, rank->grads);
}

static void backward(sc_rank *rank) {
    bool clears = rank->seams->clears_grads(rank), last = rank->batch->index == rank->batch_count - 1;
    if (rank->config->exact) {
        backward_exactly(rank, clears, last);
        return;
    }
    SC_EACH (sc_weight *, weight, &rank->weights) (*weight)->fresh = clears;
    sc_model_backward(rank);
    if (!last) return;
    reduce_token_grads(rank);
    rank->seams->reduce_replica_grads(rank);
}

double sc_run_batch(sc_rank *rank, sc_data_set set, int64_t number) {
    rank->training = set == SC_TRAIN_SET;
    load_batches(rank, set, number);
    sc_mat losses = sc_doubles(rank->slots, rank->batch_count * rank->dp.size);
    sc_mat_clear(losses);
    for (int64_t index = 0; index < rank->batch_count; index++) {
        rank->batch = &rank->batches[index];
        sc_model_forward(rank);
        double weight = rank->seams->token_weight(rank), loss = sc_loss_forward(rank) * weight;
        rank->slots[sc_sound_seams.batch_number(rank, index)] = loss / sc_replica_gain(rank);
        if (!rank->training) continue;
        sc_loss_backward(rank, weight * rank->loss_scale * sc_watch_loss(rank, loss));
        backward(rank);
    }
    sc_all_reduce(&rank->dp, losses, SC_F64);
    return sc_kernels_f64.sum(rank->slots, losses.columns);
}
