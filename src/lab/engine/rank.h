/* Everything that one rank holds. Activations are laid out (sequence, batch, features), as in Megatron-LM.
 *
 * In shapes, T is the count of tokens in a micro-batch and H the width. R is this rank's share of T between
 * the linear layers: all of it, or T / TP under sequence parallelism. */
#ifndef SC_LAB_ENGINE_RANK_H
#define SC_LAB_ENGINE_RANK_H

#include "lab/engine/collectives.h"
#include "lab/engine/data.h"

enum { SC_NO_LAYER = -1, SC_NO_LABEL = -100, SC_LONG_SUM_PIECES = 8, SC_LOSS_TERMS = 4 };

typedef enum { SC_WHOLE, SC_BY_ROWS, SC_BY_COLUMNS } sc_cut;

typedef struct {
    double lr, weight_decay, beta1, beta2, epsilon;
} sc_hyper;

/* This rank's shard of a parameter. A vector is one row. */
typedef struct {
    const char *name;
    int id;
    int64_t layer, offset; /* into the rank's flat buffers */
    sc_cut cut;
    bool vector, of_norm, of_vocabulary, fused;
    bool sees_own_tokens; /* whole, but under sequence parallelism its gradient covers only R tokens */
    sc_mat value, grad;
    bool fresh; /* nothing was added to the gradient yet, so it holds stale values */
    sc_hyper hyper;
    /* Where its first values come from. */
    double mean, deviation;
    uint64_t stream, first_draw;
} sc_weight;

/* A module, as a trace names it. */
typedef struct sc_part {
    const char *name, *class_name;
    int id, parent, call;
    sc_weight *weight, *bias;
    const char *setting_name; /* its one setting, if any: a norm's epsilon or a dropout's rate */
    double setting;
} sc_part;

typedef struct {
    sc_part *part;  /* NULL without normalisation */
    sc_mat input;   /* (R,H) */
    sc_mat moments; /* (R,2) */
    sc_mat output;  /* (T,H): R rows are computed here, and the rest gathered */
} sc_norm;

/* Attention and the MLP have one shape: norm, column linear, core, row linear, dropout, residual sum. */
typedef struct {
    sc_part *part, *up, *core, *down, *dropout;
    sc_norm norm;
    sc_mat core_input, core_output;
    sc_mat probabilities; /* attention only: (batch x heads x sequence, sequence) */
} sc_branch;

typedef struct {
    sc_part *part;
    sc_branch attention, mlp;
} sc_layer;

typedef struct {
    sc_part *root, *embedding, *words, *positions, *dropout, *decoder, *output;
    sc_layer *layers;
    sc_norm final_norm;
    sc_mat logits;       /* (T, V / TP), and then their gradient */
    sc_mat loss_terms;   /* (SC_LOSS_TERMS, T) */
    sc_mat largest;      /* (1,T) */
    int64_t live_logits; /* this rank's columns that enter the softmax */
} sc_model;

typedef struct {
    sc_mat tokens, stream_grad, kept_grad, norm_grad, norm_terms; /* (T,H), then four of (R,H) */
    sc_mat core_input_grad, core_output_grad, scores;
    sc_mat subtotals, pieces;
} sc_scratch;

typedef struct {
    int64_t *tokens, *labels; /* (batch, sequence) */
    int64_t index, counted;   /* among this rank's micro-batches; labels that count */
    int pass;
} sc_batch;

typedef struct sc_rank {
    const sc_engine_config *config;
    const struct sc_seams *seams;
    struct sc_watch *watch; /* NULL unless the run is recorded */
    sc_member world, tp, dp;
    int threads;
    sc_dtype storage;
    const sc_engine_kernels *kernels;

    SC_VEC(sc_part *) parts;
    SC_VEC(sc_weight *) weights;
    sc_mat values, masters, grads, earlier_grads; /* flat: all weights in a row */
    sc_mat first_moments, second_moments;
    sc_model model;
    sc_scratch scratch;
    /* A sum that tensor parallelism would split is cut into this many terms here: 1 unless `--exact`. */
    int64_t terms, token_terms;
    double *slots; /* for sums that are put in order after an all-reduce */

    sc_batch *batches;
    int64_t batch_count, step_labels; /* labels that count, in the whole global batch */
    int64_t *sample;

    /* Where the run is. */
    const sc_batch *batch;
    int64_t iteration, updates, layer;
    bool training, in_backward, skipped; /* `skipped`: the last update was */
    double clip, loss_scale;
    int64_t clean_steps, patience; /* of the loss scaler */
} sc_rank;

/* Gives `rank`, whose config and groups are set, its modules and weights, but no memory yet. */
void sc_rank_declare(sc_arena *arena, sc_rank *rank);
/* Points its matrices into `memory`, which is zeroed. Returns the bytes needed; with NULL it only counts. */
double sc_rank_place(sc_rank *rank, char *memory);

/* The R rows of a (T,H) matrix that are this rank's. */
static inline sc_mat sc_own_rows(const sc_rank *rank, sc_mat tokens) {
    return rank->config->sequence_parallel ? sc_row_block(tokens, rank->tp.index, rank->tp.size) : tokens;
}

static inline int64_t sc_pad_vocab(const sc_engine_config *config, int64_t tp) {
    int64_t multiple = config->vocab_multiple * tp;
    return (config->vocab + multiple - 1) / multiple * multiple;
}

#endif
