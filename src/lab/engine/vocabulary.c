/* The two ends of the model, where each rank holds a range of the vocabulary. */
#include <math.h>

#include "lab/engine/layers.h"

/* Batches are (batch, sequence), and activations (sequence, batch). */
static int64_t id_at(const sc_rank *rank, const int64_t *ids, int64_t row) {
    const sc_engine_config *config = rank->config;
    return ids[row % config->micro_batch * config->sequence + row / config->micro_batch];
}

/* The row of this rank's shard that a token or label names, or -1. */
static int64_t local_id(const sc_rank *rank, const int64_t *ids, int64_t row) {
    int64_t shard = rank->model.logits.columns, id = id_at(rank, ids, row) - shard * rank->tp.index;
    return id >= 0 && id < shard ? id : -1;
}

void sc_embedding_forward(sc_rank *rank, sc_mat output) {
    const sc_model *model = &rank->model;
    sc_mat sum = rank->scratch.tokens;
    sc_watch_call(rank, model->words);
    sc_mat_clear(sum);
    for (int64_t row = 0; row < sum.rows; row++) {
        int64_t id = local_id(rank, rank->batch->tokens, row);
        if (id >= 0) sc_mat_copy(sc_mat_rows(sum, row, 1), sc_mat_rows(model->words->weight->value, id, 1));
    }
    sc_sum_shards(rank, sum, false);
    sc_watch_output(rank, model->words, sum);
    if (model->positions) {
        sc_mat places = sc_mat_rows(rank->scratch.pieces, 0, sum.rows);
        sc_watch_call(rank, model->positions);
        for (int64_t row = 0; row < sum.rows; row++)
            sc_mat_copy(sc_mat_rows(places, row, 1),
                        sc_mat_rows(model->positions->weight->value, row / rank->config->micro_batch, 1));
        sc_watch_output(rank, model->positions, places);
        sc_mat_add(rank->threads, sum, places, rank->config->dtype);
    }
    sc_mat_copy(output, sc_own_rows(rank, sum));
    sc_dropout_forward(rank, model->dropout, output);
}

static void table_backward(sc_rank *rank, sc_part *table, sc_mat grad) {
    sc_weight *weight = table->weight;
    sc_watch_output_grad(rank, table, grad);
    if (weight->fresh) sc_mat_clear(weight->grad);
    weight->fresh = false;
    for (int64_t row = 0; row < grad.rows; row++) {
        int64_t id = weight->of_vocabulary ? local_id(rank, rank->batch->tokens, row)
                                           : row / rank->config->micro_batch;
        if (id >= 0)
            sc_mat_add(1, sc_mat_rows(weight->grad, id, 1), sc_mat_rows(grad, row, 1), rank->storage);
    }
    sc_mat_round(weight->grad, sc_wire(rank, rank->config->grad_dtype));
}

void sc_embedding_backward(sc_rank *rank) {
    const sc_model *model = &rank->model;
    sc_mat grad = rank->scratch.tokens;
    sc_dropout_backward(rank, model->dropout, rank->scratch.stream_grad);
    sc_mat_copy(sc_own_rows(rank, grad), rank->scratch.stream_grad);
    rank->seams->gather_output_grad(rank, grad);
    if (model->positions) table_backward(rank, model->positions, grad);
    table_backward(rank, model->words, grad);
}

typedef struct {
    const sc_rank *rank;
    int64_t first, count; /* of the logits' columns */
    sc_mat sums;
    double factor;
} loss_job;

static void find_largest(void *context, int64_t begin, int64_t end) {
    const sc_rank *rank = ((const loss_job *)context)->rank;
    const sc_model *model = &rank->model;
    for (int64_t row = begin; row < end; row++)
        sc_mat_set(model->largest, 0, row,
                   rank->kernels->largest(sc_mat_at(model->logits, row, 0), model->live_logits));
}

static void exponentiate_rows(void *context, int64_t begin, int64_t end) {
    const loss_job *job = context;
    const sc_rank *rank = job->rank;
    for (int64_t row = begin; row < end; row++) {
        void *logits = sc_mat_at(rank->model.logits, row, job->first);
        double largest = sc_mat_get(rank->model.largest, 0, row), logit_sum = 0;
        if (rank->config->label_smoothing > 0)
            logit_sum = rank->kernels->sum(logits, job->count) - largest * (double)job->count;
        sc_mat_set(job->sums, SC_LOGIT_SUM, row, logit_sum);
        sc_mat_set(job->sums, SC_EXP_SUM, row, rank->kernels->exponentiate(logits, job->count, largest));
    }
}

static void exponentiate_term(void *context, int64_t index, sc_mat sums) {
    const sc_rank *rank = ((const loss_job *)context)->rank;
    int64_t width = rank->model.logits.columns / rank->terms, first = index * width;
    loss_job job = {rank, first, SC_MAX(0, SC_MIN(width, rank->model.live_logits - first)), sums};
    sc_spread(rank->threads, sums.columns, width, exponentiate_rows, &job);
}

/* No rank ever holds a whole row of logits: the ranks exchange a few numbers for each token. The loss is
 * computed in the storage type, whatever the logits were rounded to. */
double sc_loss_forward(const sc_rank *rank) {
    const sc_model *model = &rank->model;
    sc_mat terms = model->loss_terms;
    loss_job job = {.rank = rank};
    sc_spread(rank->threads, terms.columns, model->live_logits, find_largest, &job);
    sc_all_reduce_largest(&rank->tp, model->largest);
    for (int64_t row = 0; row < terms.columns; row++) {
        int64_t label = local_id(rank, rank->batch->labels, row);
        double logit =
            label < 0 ? 0 : sc_mat_get(model->logits, row, label) - sc_mat_get(model->largest, 0, row);
        sc_mat_set(terms, SC_LABEL_LOGIT, row, logit);
        sc_mat_set(terms, SC_LOGIT_COUNT, row, (double)model->live_logits);
    }
    sc_tree_sum(1, sc_mat_rows(terms, 0, SC_LOGIT_SUM + 1), rank->terms, exponentiate_term, &job,
                rank->scratch.subtotals);
    rank->seams->reduce_loss_terms(rank, terms);

    double smoothing = rank->config->label_smoothing, total = 0;
    for (int64_t row = 0; row < terms.columns; row++) {
        if (id_at(rank, rank->batch->labels, row) == SC_NO_LABEL) continue;
        double mean_logit = sc_mat_get(terms, SC_LOGIT_SUM, row) / sc_mat_get(terms, SC_LOGIT_COUNT, row);
        double loss = log(sc_mat_get(terms, SC_EXP_SUM, row)) -
                      (1 - smoothing) * sc_mat_get(terms, SC_LABEL_LOGIT, row) - smoothing * mean_logit;
        total += rank->storage == SC_F32 ? (float)loss : loss;
    }
    return total;
}

static void loss_grad_rows(void *context, int64_t begin, int64_t end) {
    const loss_job *job = context;
    const sc_rank *rank = job->rank;
    const sc_model *model = &rank->model;
    double smoothing = rank->config->label_smoothing;
    for (int64_t row = begin; row < end; row++) {
        sc_mat grad = sc_mat_rows(model->logits, row, 1);
        double factor = id_at(rank, rank->batch->labels, row) == SC_NO_LABEL ? 0 : job->factor;
        rank->kernels->affine(grad.data, model->live_logits,
                              factor / sc_mat_get(model->loss_terms, SC_EXP_SUM, row),
                              -factor * smoothing / sc_mat_get(model->loss_terms, SC_LOGIT_COUNT, row));
        sc_mat_clear(sc_mat_columns(grad, model->live_logits, grad.columns - model->live_logits));
        int64_t label = local_id(rank, rank->batch->labels, row);
        if (label >= 0) sc_mat_set(grad, 0, label, sc_mat_get(grad, 0, label) - factor * (1 - smoothing));
        sc_mat_round(grad, rank->config->dtype);
    }
}

void sc_loss_backward(const sc_rank *rank, double factor) {
    sc_mat logits = rank->model.logits;
    sc_spread(rank->threads, logits.rows, logits.columns, loss_grad_rows,
              &(loss_job){.rank = rank, .factor = factor});
}
