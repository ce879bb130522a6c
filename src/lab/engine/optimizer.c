#include <math.h>

#include "lab/engine/seams.h"
#include "lab/engine/step.h"
#include "lab/engine/watch.h"

enum { UPDATE_BLOCK = 4096 };

void sc_optimizer_start(sc_rank *rank) {
    const sc_engine_config *config = rank->config;
    sc_mat_copy(rank->masters, rank->values);
    rank->loss_scale = config->loss_scale > 0 ? config->loss_scale : config->initial_loss_scale;
    if (config->dtype != SC_F16) rank->loss_scale = 1;
    rank->patience = config->hysteresis;
}

double sc_learning_rate(const sc_engine_config *config, int64_t updates) {
    double seen = (double)updates * (double)config->global_batch;
    double warmup = (double)config->warmup_samples, end = (double)config->decay_samples;
    if (warmup > 0 && seen <= warmup) return config->lr * seen / warmup;
    if (config->decay_style == SC_DECAY_CONSTANT) return config->lr;
    if (seen >= end) return config->min_lr;
    double done = (seen - warmup) / (end - warmup);
    double left = config->decay_style == SC_DECAY_LINEAR ? 1 - done : (1 + cos(M_PI * done)) / 2;
    return config->min_lr + left * (config->lr - config->min_lr);
}

/* The scale halves once `--hysteresis` steps have overflowed, and doubles after a window without any. */
static void adjust_loss_scale(sc_rank *rank, bool overflowed) {
    const sc_engine_config *config = rank->config;
    if (config->loss_scale > 0) return;
    rank->clean_steps = overflowed ? 0 : rank->clean_steps + 1;
    if (overflowed && --rank->patience <= 0)
        rank->loss_scale = fmax(rank->loss_scale / 2, config->min_loss_scale);
    if (rank->clean_steps < config->loss_scale_window) return;
    rank->loss_scale *= 2;
    rank->clean_steps = 0;
    rank->patience = config->hysteresis;
}

static void set_hyper(sc_rank *rank) {
    const sc_engine_config *config = rank->config;
    sc_hyper hyper = {.lr = sc_learning_rate(config, rank->updates),
                      .beta1 = config->optimizer == SC_OPTIMIZER_ADAM ? config->beta1 : config->momentum,
                      .beta2 = config->beta2,
                      .epsilon = config->adam_epsilon};
    SC_EACH (sc_weight *, weight, &rank->weights) {
        hyper.weight_decay = (*weight)->vector ? 0 : config->weight_decay;
        (*weight)->hyper = hyper;
    }
    rank->clip = config->clip;
}

typedef struct {
    const sc_rank *rank;
    const sc_hyper *hyper;
    double grad_factor;
    int64_t first, end, first_owned; /* in the flat buffers */
} update_job;

static void refresh_values(const sc_rank *rank, int64_t first, int64_t count) {
    sc_mat values = sc_mat_columns(rank->values, first, count);
    sc_mat_copy(values, sc_mat_columns(rank->masters, first, count));
    sc_mat_round(values, rank->config->dtype);
}

static void update_blocks(void *context, int64_t begin, int64_t end) {
    const update_job *job = context;
    const sc_rank *rank = job->rank;
    bool adam = rank->config->optimizer == SC_OPTIMIZER_ADAM;
    sc_update update = {.grad_factor = job->grad_factor,
                        .lr = job->hyper->lr,
                        .weight_decay = job->hyper->weight_decay,
                        .beta1 = job->hyper->beta1,
                        .beta2 = job->hyper->beta2,
                        .epsilon = job->hyper->epsilon,
                        .step = rank->updates};
    for (int64_t block = begin; block < end; block++) {
        int64_t first = job->first + block * UPDATE_BLOCK;
        update.count = SC_MIN(UPDATE_BLOCK, job->end - first);
        update.weight = sc_mat_at(rank->masters, 0, first);
        update.grad = sc_mat_at(rank->grads, 0, first);
        update.first_moment = sc_mat_at(rank->first_moments, 0, first - job->first_owned);
        update.second_moment = adam ? sc_mat_at(rank->second_moments, 0, first - job->first_owned) : NULL;
        (adam ? rank->kernels->adam : rank->kernels->sgd)(&update);
        if (!rank->config->sharded_optimizer) refresh_values(rank, first, update.count);
    }
}

/* With a sharded optimizer, each replica updates one block of the flat buffer and keeps only its moments. */
static void update(const sc_rank *rank, const sc_weight *weight, double grad_factor) {
    int64_t total = rank->masters.columns, first_owned = 0, end_owned = total;
    if (rank->config->sharded_optimizer) {
        first_owned = total * rank->dp.index / rank->dp.size;
        end_owned = total * (rank->dp.index + 1) / rank->dp.size;
    }
    update_job job = {rank,
                      &weight->hyper,
                      grad_factor,
                      SC_MAX(weight->offset, first_owned),
                      SC_MIN(weight->offset + sc_mat_count(weight->value), end_owned),
                      first_owned};
    if (job.first >= job.end) return;
    int64_t blocks = (job.end - job.first + UPDATE_BLOCK - 1) / UPDATE_BLOCK;
    sc_spread(rank->threads, blocks, UPDATE_BLOCK, update_blocks, &job);
}

double sc_optimizer_step(sc_rank *rank) {
    bool scaled = rank->config->dtype == SC_F16;
    double norm = rank->seams->grad_norm(rank) / rank->loss_scale;
    rank->skipped = scaled && rank->seams->overflowed(rank, norm);
    if (rank->skipped) {
        adjust_loss_scale(rank, true);
        sc_watch_overflow(rank);
        return NAN;
    }
    set_hyper(rank);
    sc_watch_optimizer(rank, norm);
    rank->updates++;
    SC_EACH (sc_weight *, weight, &rank->weights) {
        double factor = rank->seams->clip_factor(rank, *weight, norm) / rank->loss_scale;
        sc_watch_grad(rank, *weight, &factor);
        update(rank, *weight, factor);
    }
    if (rank->config->sharded_optimizer) {
        rank->seams->gather_update(rank);
        refresh_values(rank, 0, rank->values.columns);
    }
    sc_watch_step(rank);
    if (scaled) adjust_loss_scale(rank, false);
    return norm;
}
