#include "lab/engine/layers.h"

/* A sum longer than this, such as one over the vocabulary, is cut into pieces. They run side by side, and
 * lose fewer digits than one chain would. */
enum { LONG_SUM = 8192 };

typedef struct {
    const sc_rank *rank;
    sc_mat left, right;
    unsigned how;
} product;

/* The part of a product that comes from one block of its inner axis. */
static product inner_block(const product *whole, int64_t index, int64_t count) {
    sc_mat right = whole->how & SC_TRANSPOSE_RIGHT ? sc_column_block(whole->right, index, count)
                                                   : sc_row_block(whole->right, index, count);
    return (product){whole->rank, sc_column_block(whole->left, index, count), right, whole->how};
}

static void multiply_pieces(void *context, int64_t begin, int64_t end) {
    const product *whole = context;
    for (int64_t index = begin; index < end; index++) {
        product piece = inner_block(whole, index, SC_LONG_SUM_PIECES);
        sc_mat out = sc_row_block(whole->rank->scratch.pieces, index, SC_LONG_SUM_PIECES);
        sc_mat_multiply(1, out, piece.left, piece.right, piece.how);
    }
}

static void multiply_term(void *context, int64_t index, sc_mat out) {
    const sc_rank *rank = ((const product *)context)->rank;
    product term = inner_block(context, index, rank->terms);
    if (term.left.columns <= LONG_SUM) {
        sc_mat_multiply(rank->threads, out, term.left, term.right, term.how);
        return;
    }
    sc_spread(rank->threads, SC_LONG_SUM_PIECES, sc_mat_count(term.right), multiply_pieces, &term);
    sc_mat_clear(out);
    for (int64_t piece = 0; piece < SC_LONG_SUM_PIECES; piece++)
        sc_mat_add(rank->threads, out, sc_row_block(rank->scratch.pieces, piece, SC_LONG_SUM_PIECES),
                   out.storage);
}

/* This rank's part of a (T,H) product whose inner axis is split over the ranks. It is not rounded yet. */
static void partial_product(const sc_rank *rank, sc_mat out, sc_mat left, sc_mat right, unsigned how) {
    sc_tree_sum(rank->threads, out, rank->terms, multiply_term, &(product){rank, left, right, how},
                rank->scratch.subtotals);
}

typedef struct {
    const sc_rank *rank;
    sc_mat terms;
    int64_t blocks;
    bool fresh;
} row_sum;

static void add_row_block(void *context, int64_t index, sc_mat out) {
    const row_sum *job = context;
    sc_mat block = sc_row_block(job->terms, index, job->blocks);
    if (job->fresh) sc_mat_clear(out);
    for (int64_t row = 0; row < block.rows; row++)
        job->rank->kernels->add(out.data, sc_mat_at(block, row, 0), out.columns);
}

static void finish_grad(const sc_rank *rank, sc_weight *weight) {
    sc_mat_round(weight->grad, sc_wire(rank, rank->config->grad_dtype));
    weight->fresh = false;
}

/* There are several blocks only in an exact run, where each micro-batch starts a fresh gradient. */
void sc_add_vector_grad(const sc_rank *rank, sc_weight *vector, sc_mat terms) {
    if (!vector) return;
    row_sum job = {rank, terms, vector->sees_own_tokens ? rank->token_terms : 1, vector->fresh};
    sc_tree_sum(1, vector->grad, job.blocks, add_row_block, &job, rank->scratch.subtotals);
    finish_grad(rank, vector);
}

static void add_matrix_grad(const sc_rank *rank, sc_weight *matrix, sc_mat output_grad, sc_mat input) {
    unsigned how = SC_TRANSPOSE_LEFT | (matrix->fresh ? 0 : SC_ACCUMULATE);
    sc_mat_multiply(rank->threads, matrix->grad, output_grad, input, how);
    finish_grad(rank, matrix);
}

/* (T,H) @ (C/TP,H)^T -> (T,C/TP) */
void sc_column_forward(sc_rank *rank, sc_part *linear, sc_mat input, sc_mat output) {
    sc_watch_input(rank, linear, sc_own_rows(rank, input));
    rank->seams->gather_input(rank, input);
    sc_mat_multiply(rank->threads, output, input, linear->weight->value, SC_TRANSPOSE_RIGHT);
    if (linear->bias)
        sc_mat_add(rank->threads, output, linear->bias->value, rank->config->dtype);
    else
        sc_mat_round(output, rank->config->dtype);
    sc_watch_output(rank, linear, output);
}

/* (T,C/TP) @ (C/TP,H) -> (T,H), summed over the ranks */
void sc_column_backward(sc_rank *rank, sc_part *linear, sc_mat input, sc_mat output_grad, sc_mat input_grad) {
    sc_watch_output_grad(rank, linear, output_grad);
    partial_product(rank, input_grad, output_grad, linear->weight->value, 0);
    rank->seams->reduce_input_grad(rank, input_grad);
    add_matrix_grad(rank, linear->weight, output_grad, input);
    sc_add_vector_grad(rank, linear->bias, output_grad);
    sc_watch_input_grad(rank, linear, sc_own_rows(rank, input_grad));
}

/* (T,C/TP) @ (H,C/TP)^T -> (T,H), summed over the ranks */
void sc_row_forward(sc_rank *rank, sc_part *linear, sc_mat input, sc_mat output) {
    sc_watch_input(rank, linear, input);
    partial_product(rank, output, input, linear->weight->value, SC_TRANSPOSE_RIGHT);
    rank->seams->reduce_output(rank, output, linear->bias);
    sc_watch_output(rank, linear, sc_own_rows(rank, output));
}

/* (T,H) @ (H,C/TP) -> (T,C/TP) */
void sc_row_backward(sc_rank *rank, sc_part *linear, sc_mat input, sc_mat output_grad, sc_mat input_grad) {
    sc_watch_output_grad(rank, linear, sc_own_rows(rank, output_grad));
    sc_add_vector_grad(rank, linear->bias, sc_own_rows(rank, output_grad));
    rank->seams->gather_output_grad(rank, output_grad);
    sc_mat_multiply(rank->threads, input_grad, output_grad, linear->weight->value, 0);
    sc_mat_round(input_grad, rank->config->dtype);
    add_matrix_grad(rank, linear->weight, output_grad, input);
    sc_watch_input_grad(rank, linear, input_grad);
}
