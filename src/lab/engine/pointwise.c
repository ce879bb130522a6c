/* Layers that treat each token by itself: norms, GELU and dropout. */
#include "base/hash.h"
#include "lab/engine/layers.h"

typedef struct {
    const sc_rank *rank;
    const sc_norm *norm;
    sc_mat output; /* or its gradient */
} norm_job;

static sc_norm_row norm_row(const norm_job *job, int64_t row) {
    const sc_part *part = job->norm->part;
    return (sc_norm_row){.input = sc_mat_at(job->norm->input, row, 0),
                         .weight = part->weight->value.data,
                         .bias = part->bias ? part->bias->value.data : NULL,
                         .moments = sc_mat_at(job->norm->moments, row, 0),
                         .count = job->output.columns,
                         .epsilon = part->setting,
                         .centred = job->rank->config->normalization == SC_NORM_LAYER};
}

static void norm_rows(void *context, int64_t begin, int64_t end) {
    const norm_job *job = context;
    for (int64_t row = begin; row < end; row++) {
        sc_norm_row described = norm_row(job, row);
        job->rank->kernels->norm(&described, sc_mat_at(job->output, row, 0));
    }
    sc_mat_round(sc_mat_rows(job->output, begin, end - begin), job->rank->config->dtype);
}

void sc_norm_forward(sc_rank *rank, const sc_norm *norm) {
    sc_mat output = sc_own_rows(rank, norm->output);
    if (!norm->part) {
        sc_mat_copy(output, norm->input);
        return;
    }
    sc_watch_input(rank, norm->part, norm->input);
    sc_spread(rank->threads, output.rows, output.columns, norm_rows, &(norm_job){rank, norm, output});
    sc_watch_output(rank, norm->part, output);
}

static void norm_grad_rows(void *context, int64_t begin, int64_t end) {
    const norm_job *job = context;
    const sc_scratch *scratch = &job->rank->scratch;
    for (int64_t row = begin; row < end; row++) {
        sc_norm_row described = norm_row(job, row);
        job->rank->kernels->norm_backward(&described, sc_mat_at(job->output, row, 0),
                                          sc_mat_at(scratch->norm_grad, row, 0),
                                          sc_mat_at(scratch->norm_terms, row, 0));
    }
    sc_mat_round(sc_mat_rows(scratch->norm_grad, begin, end - begin), job->rank->config->dtype);
}

void sc_norm_backward(sc_rank *rank, const sc_norm *norm, sc_mat output_grad) {
    sc_mat input_grad = output_grad;
    if (norm->part) {
        input_grad = rank->scratch.norm_grad;
        sc_watch_output_grad(rank, norm->part, output_grad);
        sc_spread(rank->threads, input_grad.rows, input_grad.columns, norm_grad_rows,
                  &(norm_job){rank, norm, output_grad});
        sc_add_vector_grad(rank, norm->part->weight, rank->scratch.norm_terms);
        sc_add_vector_grad(rank, norm->part->bias, output_grad);
        sc_watch_input_grad(rank, norm->part, input_grad);
    }
    sc_mat_add(rank->threads, rank->scratch.stream_grad, input_grad, rank->config->dtype);
}

typedef struct {
    void (*kernel)(void *result, const void *input, int64_t count);
    sc_mat result, input;
    sc_dtype dtype;
} map_job;

static void map_rows(void *context, int64_t begin, int64_t end) {
    const map_job *job = context;
    for (int64_t row = begin; row < end; row++) {
        job->kernel(sc_mat_at(job->result, row, 0), sc_mat_at(job->input, row, 0), job->input.columns);
        sc_mat_round(sc_mat_rows(job->result, row, 1), job->dtype);
    }
}

void sc_gelu_forward(const sc_rank *rank, const sc_branch *mlp) {
    map_job job = {rank->kernels->gelu, mlp->core_output, mlp->core_input, rank->config->dtype};
    sc_spread(rank->threads, job.input.rows, job.input.columns, map_rows, &job);
}

void sc_gelu_backward(const sc_rank *rank, const sc_branch *mlp, sc_mat grad) {
    map_job job = {rank->kernels->gelu_backward, grad, mlp->core_input, rank->config->dtype};
    sc_spread(rank->threads, job.input.rows, job.input.columns, map_rows, &job);
}

/* As on a GPU, a rank numbers the samples, positions and heads that it holds from zero, so each layout draws
 * other masks. `--without dropout_streams` numbers them as one rank would. */
uint64_t sc_mask_stream(const sc_rank *rank, const sc_part *part, bool split, int64_t sample) {
    const sc_engine_config *config = rank->config;
    int64_t batch = rank->batch->index;
    if (config->without & SC_WITHOUT_DROPOUT_STREAMS) batch = sc_sound_seams.batch_number(rank, batch);
    uint64_t stream = sc_hash_pair(rank->seams->dropout_stream(rank, split), (uint64_t)config->seed);
    stream = sc_hash_pair(sc_hash_pair(stream, (uint64_t)rank->iteration), (uint64_t)part->id);
    return sc_hash_pair(stream, (uint64_t)(batch * config->micro_batch + sample));
}

static void drop(const sc_rank *rank, const sc_part *dropout, sc_mat values) {
    const sc_engine_config *config = rank->config;
    if (!rank->training || dropout->setting == 0) return;
    int64_t positions = values.rows / config->micro_batch, first = 0;
    if (config->sequence_parallel && config->without & SC_WITHOUT_DROPOUT_STREAMS)
        first = positions * rank->tp.index;
    for (int64_t sample = 0; sample < config->micro_batch; sample++) {
        uint64_t stream = sc_mask_stream(rank, dropout, config->sequence_parallel, sample);
        for (int64_t position = 0; position < positions; position++)
            rank->kernels->dropout(sc_mat_at(values, position * config->micro_batch + sample, 0),
                                   values.columns, sc_hash_pair(stream, (uint64_t)(first + position)),
                                   dropout->setting);
    }
    sc_mat_round(values, config->dtype);
}

void sc_dropout_forward(sc_rank *rank, sc_part *dropout, sc_mat values) {
    sc_watch_input(rank, dropout, values);
    drop(rank, dropout, values);
    if (dropout->setting > 0) sc_watch_random(rank, dropout);
    sc_watch_output(rank, dropout, values);
}

void sc_dropout_backward(sc_rank *rank, sc_part *dropout, sc_mat grad) {
    sc_watch_output_grad(rank, dropout, grad);
    drop(rank, dropout, grad);
    sc_watch_input_grad(rank, dropout, grad);
}
