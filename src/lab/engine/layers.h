/* The layers of the model. Backward follows forward in each file. */
#ifndef SC_LAB_ENGINE_LAYERS_H
#define SC_LAB_ENGINE_LAYERS_H

#include "lab/engine/seams.h"
#include "lab/engine/watch.h"

/* linear.c. The (T,H) side of each needs, and gives, only this rank's own rows. */
void sc_column_forward(sc_rank *rank, sc_part *linear, sc_mat input, sc_mat output);
void sc_column_backward(sc_rank *rank, sc_part *linear, sc_mat input, sc_mat output_grad, sc_mat input_grad);
void sc_row_forward(sc_rank *rank, sc_part *linear, sc_mat input, sc_mat output);
void sc_row_backward(sc_rank *rank, sc_part *linear, sc_mat input, sc_mat output_grad, sc_mat input_grad);
/* Adds every row of `terms` to the gradient of a vector. */
void sc_add_vector_grad(const sc_rank *rank, sc_weight *vector, sc_mat terms);

/* pointwise.c. The norm's backward adds to scratch.stream_grad. */
void sc_norm_forward(sc_rank *rank, const sc_norm *norm);
void sc_norm_backward(sc_rank *rank, const sc_norm *norm, sc_mat output_grad);
void sc_gelu_forward(const sc_rank *rank, const sc_branch *mlp);
void sc_gelu_backward(const sc_rank *rank, const sc_branch *mlp, sc_mat grad);
/* In place, on (R,H). Backward draws the mask again instead of storing it. */
void sc_dropout_forward(sc_rank *rank, sc_part *dropout, sc_mat values);
void sc_dropout_backward(sc_rank *rank, sc_part *dropout, sc_mat grad);
/* The stream of one sample's masks in `part`. Callers key each row of it by position and head. */
uint64_t sc_mask_stream(const sc_rank *rank, const sc_part *part, bool split, int64_t sample);

/* attention.c */
void sc_attention_forward(const sc_rank *rank, const sc_branch *attention);
void sc_attention_backward(const sc_rank *rank, const sc_branch *attention, sc_mat output_grad,
                           sc_mat input_grad);

/* vocabulary.c. The embedding writes (R,H) and reads its gradient from scratch.stream_grad. */
void sc_embedding_forward(sc_rank *rank, sc_mat output);
void sc_embedding_backward(sc_rank *rank);
/* The sum of the tokens' losses. Backward turns the logits into the gradient of `factor` times that. */
double sc_loss_forward(const sc_rank *rank);
void sc_loss_backward(const sc_rank *rank, double factor);

/* model.c: from rank->batch to the logits, and from their gradient to the weights'. */
void sc_model_forward(sc_rank *rank);
void sc_model_backward(sc_rank *rank);

#endif
