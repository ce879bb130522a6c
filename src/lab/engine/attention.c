/* Causal attention. As in Megatron-LM, each head's query, key and value lie side by side. */
#include <math.h>

#include "base/hash.h"
#include "lab/engine/layers.h"

/* Products go by bands of this many positions, and skip the bands above the diagonal. */
enum { BAND = 64, QUERY = 0, KEY = 1, VALUE = 2 };

typedef struct {
    const sc_rank *rank;
    const sc_branch *attention;
    sc_mat output_grad, input_grad;
} attention_job;

/* One head of one sample. */
typedef struct {
    const sc_rank *rank;
    int64_t sample, head, heads, width;
    sc_mat probabilities, scratch; /* (sequence, sequence) */
    double scale, dropout;
    uint64_t masks;
} head_work;

static head_work head_at(const attention_job *job, int64_t index) {
    const sc_rank *rank = job->rank;
    const sc_engine_config *config = rank->config;
    int64_t heads = config->heads / config->tp, width = config->hidden / config->heads;
    head_work work = {rank, index / heads, index % heads, heads, width};
    work.probabilities =
        sc_mat_rows(job->attention->probabilities, index * config->sequence, config->sequence);
    work.scratch = sc_mat_rows(rank->scratch.scores, index * config->sequence, config->sequence);
    work.scale = 1 / sqrt((double)width);
    work.dropout = rank->training ? job->attention->core->setting : 0;
    int64_t first = config->without & SC_WITHOUT_DROPOUT_STREAMS ? heads * rank->tp.index : 0;
    work.masks = sc_hash_pair(sc_mask_stream(rank, job->attention->core, true, work.sample),
                              (uint64_t)(first + work.head));
    return work;
}

/* (sequence, head width) out of (T, heads x parts x head width). */
static sc_mat head_view(const head_work *work, sc_mat tokens, int64_t part) {
    int64_t parts = tokens.columns / (work->heads * work->width);
    return (sc_mat){sc_mat_at(tokens, work->sample, (work->head * parts + part) * work->width),
                    work->rank->config->sequence, work->width,
                    tokens.stride * work->rank->config->micro_batch, tokens.storage};
}

/* square = left @ right^T, on and below the diagonal bands. */
static void score(sc_mat square, sc_mat left, sc_mat right) {
    for (int64_t first = 0; first < square.rows; first += BAND) {
        int64_t rows = SC_MIN(BAND, square.rows - first), seen = first + rows;
        sc_mat_multiply(1, sc_mat_columns(sc_mat_rows(square, first, rows), 0, seen),
                        sc_mat_rows(left, first, rows), sc_mat_rows(right, 0, seen), SC_TRANSPOSE_RIGHT);
    }
}

/* out = square @ values, or with the square transposed. */
static void mix(const head_work *work, sc_mat out, sc_mat square, sc_mat values, bool transposed) {
    for (int64_t first = 0; first < square.rows; first += BAND) {
        int64_t rows = SC_MIN(BAND, square.rows - first), seen = first + rows, later = square.rows - first;
        sc_mat band = sc_mat_rows(out, first, rows);
        if (transposed)
            sc_mat_multiply(1, band, sc_mat_columns(sc_mat_rows(square, first, later), first, rows),
                            sc_mat_rows(values, first, later), SC_TRANSPOSE_LEFT);
        else
            sc_mat_multiply(1, band, sc_mat_columns(sc_mat_rows(square, first, rows), 0, seen),
                            sc_mat_rows(values, 0, seen), 0);
    }
    sc_mat_round(out, work->rank->config->dtype);
}

/* Rounds the keys that a query sees, and zeroes the rest of its band. */
static void finish_row(const head_work *work, sc_mat square, int64_t query) {
    int64_t seen = query + 1, band_end = SC_MIN((query / BAND + 1) * BAND, square.columns);
    work->rank->kernels->round(sc_mat_at(square, query, 0), seen, work->rank->config->dtype);
    memset(sc_mat_at(square, query, seen), 0, sc_mat_bytes(square, band_end - seen));
}

static void drop_row(const head_work *work, int64_t query) {
    if (work->dropout > 0)
        work->rank->kernels->dropout(sc_mat_at(work->scratch, query, 0), query + 1,
                                     sc_hash_pair(work->masks, (uint64_t)query), work->dropout);
    finish_row(work, work->scratch, query);
}

static sc_mat dropped_probabilities(const head_work *work) {
    if (work->dropout == 0) return work->probabilities;
    sc_mat_copy(work->scratch, work->probabilities);
    for (int64_t query = 0; query < work->scratch.rows; query++) drop_row(work, query);
    return work->scratch;
}

static void weigh_keys(const head_work *work) {
    const sc_rank *rank = work->rank;
    const sc_engine_config *config = rank->config;
    const sc_engine_kernels *kernels = rank->kernels;
    double slope =
        exp2(-8 * (double)(rank->seams->first_head(rank) + work->head + 1) / (double)config->heads);
    for (int64_t query = 0; query < config->sequence; query++) {
        void *row = sc_mat_at(work->probabilities, query, 0);
        int64_t seen = query + 1;
        kernels->affine(row, seen, work->scale, 0);
        if (config->positions == SC_POSITIONS_ALIBI) kernels->add_ramp(row, seen, slope);
        kernels->round(row, seen, config->dtype);
        double total = config->linear_attention
                           ? (double)seen
                           : kernels->exponentiate(row, seen, kernels->largest(row, seen));
        kernels->affine(row, seen, 1 / total, 0);
        finish_row(work, work->probabilities, query);
    }
}

static void forward_heads(void *context, int64_t begin, int64_t end) {
    const attention_job *job = context;
    sc_mat input = job->attention->core_input;
    for (int64_t index = begin; index < end; index++) {
        head_work work = head_at(job, index);
        score(work.probabilities, head_view(&work, input, QUERY), head_view(&work, input, KEY));
        weigh_keys(&work);
        mix(&work, head_view(&work, job->attention->core_output, 0), dropped_probabilities(&work),
            head_view(&work, input, VALUE), false);
    }
}

static void spread_heads(attention_job job, sc_range_work work) {
    const sc_engine_config *config = job.rank->config;
    sc_spread(job.rank->threads, config->micro_batch * config->heads / config->tp,
              config->sequence * config->sequence * 4, work, &job);
}

void sc_attention_forward(const sc_rank *rank, const sc_branch *attention) {
    spread_heads((attention_job){rank, attention}, forward_heads);
}

/* Turns the gradient of the dropped probabilities, in the scratch, into that of the unscaled scores. */
static void weigh_keys_backward(const head_work *work) {
    const sc_engine_kernels *kernels = work->rank->kernels;
    for (int64_t query = 0; query < work->scratch.rows; query++) {
        void *row = sc_mat_at(work->scratch, query, 0);
        int64_t seen = query + 1;
        bool linear = work->rank->config->linear_attention;
        drop_row(work, query);
        if (!linear) kernels->softmax_backward(row, sc_mat_at(work->probabilities, query, 0), seen);
        kernels->affine(row, seen, linear ? work->scale / (double)seen : work->scale, 0);
        kernels->round(row, seen, work->rank->config->dtype);
    }
}

static void backward_heads(void *context, int64_t begin, int64_t end) {
    const attention_job *job = context;
    sc_mat input = job->attention->core_input;
    for (int64_t index = begin; index < end; index++) {
        head_work work = head_at(job, index);
        sc_mat output_grad = head_view(&work, job->output_grad, 0);
        mix(&work, head_view(&work, job->input_grad, VALUE), dropped_probabilities(&work), output_grad, true);
        score(work.scratch, output_grad, head_view(&work, input, VALUE));
        weigh_keys_backward(&work);
        mix(&work, head_view(&work, job->input_grad, QUERY), work.scratch, head_view(&work, input, KEY),
            false);
        mix(&work, head_view(&work, job->input_grad, KEY), work.scratch, head_view(&work, input, QUERY),
            true);
    }
}

void sc_attention_backward(const sc_rank *rank, const sc_branch *attention, sc_mat output_grad,
                           sc_mat input_grad) {
    spread_heads((attention_job){rank, attention, output_grad, input_grad}, backward_heads);
}
