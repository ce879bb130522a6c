#include "lab/engine/layers.h"

static bool attends(const sc_branch *branch) { return branch->probabilities.rows > 0; }

static void branch_forward(sc_rank *rank, const sc_branch *branch, sc_mat output) {
    sc_mat result = sc_own_rows(rank, rank->scratch.tokens);
    sc_norm_forward(rank, &branch->norm);
    sc_watch_input(rank, branch->part, sc_own_rows(rank, branch->norm.output));
    sc_column_forward(rank, branch->up, branch->norm.output, branch->core_input);
    sc_watch_input(rank, branch->core, branch->core_input);
    if (attends(branch))
        sc_attention_forward(rank, branch);
    else
        sc_gelu_forward(rank, branch);
    if (branch->core->setting > 0) sc_watch_random(rank, branch->core);
    sc_watch_output(rank, branch->core, branch->core_output);
    sc_row_forward(rank, branch->down, branch->core_output, rank->scratch.tokens);
    sc_watch_output(rank, branch->part, result);
    sc_dropout_forward(rank, branch->dropout, result);
    sc_mat_copy(output, branch->norm.input);
    sc_mat_add(rank->threads, output, result, rank->config->dtype);
}

/* Adds the branch's share to the gradient of the residual stream. */
static void branch_backward(sc_rank *rank, const sc_branch *branch) {
    const sc_scratch *scratch = &rank->scratch;
    sc_mat own = sc_own_rows(rank, scratch->tokens);
    sc_mat output_grad =
        sc_mat_shaped(scratch->core_output_grad, branch->core_output.rows, branch->core_output.columns);
    sc_mat input_grad = attends(branch) ? scratch->core_input_grad : output_grad;
    sc_mat_copy(own, scratch->stream_grad);
    sc_dropout_backward(rank, branch->dropout, own);
    sc_watch_output_grad(rank, branch->part, own);
    sc_row_backward(rank, branch->down, branch->core_output, scratch->tokens, output_grad);
    sc_watch_output_grad(rank, branch->core, output_grad);
    if (attends(branch))
        sc_attention_backward(rank, branch, output_grad, input_grad);
    else
        sc_gelu_backward(rank, branch, output_grad);
    sc_watch_input_grad(rank, branch->core, input_grad);
    sc_column_backward(rank, branch->up, branch->norm.output, input_grad, scratch->tokens);
    sc_watch_input_grad(rank, branch->part, own);
    sc_norm_backward(rank, &branch->norm, own);
}

/* The residual stream as it enters a layer, or leaves the last. */
static sc_mat stream_before(const sc_rank *rank, int64_t layer) {
    const sc_model *model = &rank->model;
    return layer < rank->config->layers ? model->layers[layer].attention.norm.input : model->final_norm.input;
}

void sc_model_forward(sc_rank *rank) {
    const sc_model *model = &rank->model;
    rank->layer = SC_NO_LAYER;
    rank->in_backward = false;
    sc_watch_call(rank, model->root);
    sc_watch_call(rank, model->embedding);
    sc_embedding_forward(rank, stream_before(rank, 0));
    sc_watch_output(rank, model->embedding, stream_before(rank, 0));
    sc_watch_input(rank, model->decoder, stream_before(rank, 0));
    for (rank->layer = 0; rank->layer < rank->config->layers; rank->layer++) {
        const sc_layer *layer = &model->layers[rank->layer];
        sc_mat output = stream_before(rank, rank->layer + 1);
        sc_watch_input(rank, layer->part, layer->attention.norm.input);
        branch_forward(rank, &layer->attention, layer->mlp.norm.input);
        branch_forward(rank, &layer->mlp, output);
        sc_watch_output(rank, layer->part, output);
        if (sc_watch_bypasses(rank, layer->part)) sc_mat_copy(output, layer->attention.norm.input);
    }
    rank->layer = SC_NO_LAYER;
    sc_norm_forward(rank, &model->final_norm);
    sc_watch_output(rank, model->decoder, sc_own_rows(rank, model->final_norm.output));
    sc_column_forward(rank, model->output, model->final_norm.output, model->logits);
    sc_watch_output(rank, model->root, model->logits);
}

void sc_model_backward(sc_rank *rank) {
    const sc_model *model = &rank->model;
    sc_mat grad = rank->scratch.stream_grad, normed_grad = sc_own_rows(rank, rank->scratch.tokens);
    rank->in_backward = true;
    sc_watch_output_grad(rank, model->root, model->logits);
    sc_column_backward(rank, model->output, model->final_norm.output, model->logits, rank->scratch.tokens);
    sc_watch_output_grad(rank, model->decoder, normed_grad);
    sc_mat_clear(grad);
    sc_norm_backward(rank, &model->final_norm, normed_grad);
    for (rank->layer = rank->config->layers - 1; rank->layer >= 0; rank->layer--) {
        const sc_layer *layer = &model->layers[rank->layer];
        sc_watch_output_grad(rank, layer->part, grad);
        bool bypassed = sc_watch_bypasses(rank, layer->part);
        if (bypassed) sc_mat_copy(rank->scratch.kept_grad, grad);
        branch_backward(rank, &layer->mlp);
        branch_backward(rank, &layer->attention);
        if (bypassed)
            sc_mat_copy(grad, rank->scratch.kept_grad);
        else
            sc_watch_input_grad(rank, layer->part, grad);
    }
    rank->layer = SC_NO_LAYER;
    sc_watch_input_grad(rank, model->decoder, grad);
    sc_watch_output_grad(rank, model->embedding, grad);
    sc_embedding_backward(rank);
}
