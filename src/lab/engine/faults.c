/* Each fault is a wrong version of one seam. Nothing else in the engine knows of them. */
#include "lab/engine/seams.h"

#include "base/hash.h"
#include "lab/engine/step.h"

static const sc_seams *const sound = &sc_sound_seams;

/* The step at which the faults that strike only once do so. */
enum { STRIKE_STEP = 2 };

static bool planted_in(const sc_rank *rank, int64_t layer) {
    return layer != SC_NO_LAYER && (rank->config->fault_layer < 0 || rank->config->fault_layer == layer);
}

static bool planted_here(const sc_rank *rank) { return planted_in(rank, rank->layer); }

static void replica_init_differs(const sc_rank *rank, const sc_weight *weight) {
    sc_weight reseeded = *weight;
    int replica = weight->cut == SC_WHOLE ? rank->world.index : rank->dp.index;
    if (replica) reseeded.stream = sc_hash_pair(weight->stream, (uint64_t)replica);
    sound->draw_weight(rank, &reseeded);
}

static void shards_same_init(const sc_rank *rank, const sc_weight *weight) {
    sound->draw_weight(rank, weight);
    if (!planted_in(rank, weight->layer) || weight->vector) return;
    sc_weight reseeded = *weight;
    reseeded.stream = sc_hash_pair((uint64_t)rank->config->seed, sc_hash_string(weight->name));
    sc_draw_block(rank, &reseeded, weight->value, 0, weight->value.columns);
}

/* The whole matrix goes head by head, but is cut as if it were all queries, all keys, then all values. */
static void fused_weight_split_wrong(const sc_rank *rank, const sc_weight *weight) {
    sound->draw_weight(rank, weight);
    for (int64_t third = 0; third < 3 && weight->fused && planted_in(rank, weight->layer); third++) {
        sc_mat block = sc_column_block(sc_mat_flat(weight->value), third, 3);
        sc_draw_block(rank, weight, block, (third * rank->tp.size + rank->tp.index) * sc_mat_count(block),
                      block.columns);
    }
}

static void wrong_slice_loaded(const sc_rank *rank, const sc_weight *weight) {
    sc_draw_shard(rank, weight, planted_in(rank, weight->layer) ? 0 : rank->tp.index);
}

static int64_t batch_wrong_rank(const sc_rank *rank, int64_t index) {
    return index * rank->dp.size + rank->tp.index;
}

static int64_t local_head_index(const sc_rank *rank) {
    return planted_here(rank) ? 0 : sound->first_head(rank);
}

static uint64_t dropout_seed_wrong_group(const sc_rank *rank, bool split) {
    if (!planted_here(rank)) return sound->dropout_stream(rank, split);
    return sc_hash_pair(0, split ? 0 : (uint64_t)rank->tp.index);
}

static uint64_t recompute_mismatch(const sc_rank *rank, bool split) {
    return sound->dropout_stream(rank, split) + (rank->in_backward && planted_here(rank));
}

/* The ranks' rows are joined side by side, and the result is read as if they had been stacked. */
static void exchange_wrong_axis(const sc_rank *rank, sc_mat input) {
    sound->gather_input(rank, input);
    if (!planted_here(rank)) return;
    sc_mat stacked = sc_mat_rows(rank->scratch.pieces, 0, input.rows);
    sc_mat joined = sc_mat_shaped(input, input.rows / rank->tp.size, input.columns * rank->tp.size);
    sc_mat_copy(stacked, input);
    for (int index = 0; index < rank->tp.size; index++)
        sc_mat_copy(sc_column_block(joined, index, rank->tp.size),
                    sc_row_block(stacked, index, rank->tp.size));
}

static void bias_added_n_times(const sc_rank *rank, sc_mat output, const sc_weight *bias) {
    if (planted_here(rank)) sc_mat_add(1, output, bias->value, rank->storage);
    sound->reduce_output(rank, output, planted_here(rank) ? NULL : bias);
}

static void backward_wrong_shard(const sc_rank *rank, sc_mat grad) {
    sound->gather_output_grad(rank, grad);
    for (int index = 0; index < rank->tp.size && planted_here(rank); index++)
        sc_mat_copy(sc_row_block(grad, index, rank->tp.size), sc_own_rows(rank, grad));
}

static void grad_reduced_twice(const sc_rank *rank, sc_mat grad) {
    sound->gather_output_grad(rank, grad);
    if (planted_here(rank)) sc_sum_shards(rank, grad, false);
}

static void input_grad_not_reduced(const sc_rank *rank, sc_mat grad) {
    if (planted_here(rank))
        sc_mat_round(grad, rank->config->dtype);
    else
        sound->reduce_input_grad(rank, grad);
}

/* With label smoothing, the mean logit is the shard's. Without, each rank counts the whole vocabulary. */
static void vocab_loss_local(const sc_rank *rank, sc_mat terms) {
    if (rank->config->label_smoothing > 0) {
        sound->reduce_loss_terms(rank, sc_mat_rows(terms, SC_EXP_SUM, 1));
        sound->reduce_loss_terms(rank, sc_mat_rows(terms, SC_LABEL_LOGIT, 1));
    } else {
        sound->reduce_loss_terms(rank, terms);
        sc_mat_scale(sc_mat_rows(terms, SC_EXP_SUM, 1), rank->tp.size);
    }
}

static double mean_of_means(const sc_rank *rank) {
    return sc_replica_gain(rank) /
           (double)(SC_MAX(rank->batch->counted, 1) * rank->batch_count * rank->dp.size);
}

static double loss_not_divided(const sc_rank *rank) {
    return sound->token_weight(rank) * (double)rank->batch_count;
}

static bool accumulation_lost(const sc_rank *rank) {
    (void)rank;
    return true;
}

static void replicated_grad_not_reduced(const sc_rank *rank, const sc_weight *weight) {
    if (!weight->of_norm || !planted_in(rank, weight->layer)) sound->reduce_token_grad(rank, weight);
}

static void dp_grad_not_synced(const sc_rank *rank) { (void)rank; }

static void grad_wrong_divisor(const sc_rank *rank) {
    sound->reduce_replica_grads(rank);
    if (rank->batch->index == rank->batch_count - 1) sc_mat_scale(rank->grads, rank->dp.size);
}

/* From the middle of one MLP matrix to the middle of the next, in a flat buffer. */
static sc_mat bucket(const sc_rank *rank, sc_mat flat) {
    const sc_branch *mlp = &rank->model.layers[SC_MAX(rank->config->fault_layer, 0)].mlp;
    int64_t first = mlp->up->weight->offset, half = sc_mat_count(mlp->up->weight->value) / 2;
    return sc_mat_columns(flat, first + half, mlp->down->weight->offset - first);
}

static void buffer_race(const sc_rank *rank) {
    sound->reduce_replica_grads(rank);
    sc_mat now = bucket(rank, rank->grads), earlier = bucket(rank, rank->earlier_grads);
    if (rank->updates + 1 == STRIKE_STEP)
        sc_mat_copy(now, earlier);
    else
        sc_mat_copy(earlier, now);
}

static void stale_params(const sc_rank *rank) {
    sc_mat now = bucket(rank, rank->masters), earlier = bucket(rank, rank->earlier_grads);
    sc_mat_copy(earlier, now);
    sound->gather_update(rank);
    sc_mat_copy(now, earlier);
}

static double grad_norm_partial(const sc_rank *rank) {
    return sc_grad_norm_over(rank, &(sc_member){.size = 1}, true);
}

static double grad_norm_counts_replicas(const sc_rank *rank) {
    return sc_grad_norm_over(rank, &rank->tp, true);
}

static double clip_on_one_rank(const sc_rank *rank, const sc_weight *weight, double norm) {
    return weight->cut == SC_WHOLE && rank->tp.index > 0 ? 1 : sound->clip_factor(rank, weight, norm);
}

/* The last rank alone sees an infinity, once. */
static bool overflow_skip_not_shared(const sc_rank *rank, double norm) {
    bool strikes = rank->tp.index == rank->tp.size - 1 && rank->updates + 1 == STRIKE_STEP && !rank->skipped;
    return sound->overflowed(rank, norm) || strikes;
}

/* What a job needs for a fault to change anything. */
enum {
    TP = 1 << 0,
    DP = 1 << 1,
    SP = 1 << 2,
    RANKS = 1 << 3,
    ACCUMULATION = 1 << 4,
    BATCHES = 1 << 5,
    LAYERS = 1 << 6,
    NORMS = 1 << 7,
    BIASES = 1 << 8,
    COPIES = 1 << 9,
    WHOLE_INIT = 1 << 10,
    ALIBI = 1 << 11,
    DROPOUT = 1 << 12,
    MASKS = 1 << 13,
    CLIPPING = 1 << 14,
    SHARDED_OPTIMIZER = 1 << 15,
    FP16 = 1 << 16
};

typedef struct {
    const char *kind, *mistake;
    unsigned needs;
    size_t seam; /* its offset in sc_seams */
    void (*replacement)(void);
} fault;

/* The comparison under sizeof is never run: it makes the compiler check that the function fits the seam. */
#define FAULT(kind, seam, needs, mistake)                                                                    \
    {#kind, mistake, needs, offsetof(sc_seams, seam) + 0 * sizeof(sc_sound_seams.seam == (kind)),            \
     (void (*)(void))(kind)}

static const fault faults[] = {
    FAULT(replica_init_differs, draw_weight, RANKS | COPIES, "each copy of a weight has its own seed"),
    FAULT(shards_same_init, draw_weight, TP | LAYERS, "every shard is drawn from the same generator state"),
    FAULT(fused_weight_split_wrong, draw_weight, TP | LAYERS | WHOLE_INIT,
          "the fused QKV matrix is cut wrongly"),
    FAULT(wrong_slice_loaded, draw_weight, TP | LAYERS | WHOLE_INIT, "every rank starts from shard 0"),
    FAULT(batch_wrong_rank, batch_number, RANKS, "the tensor-parallel rank picks the batch"),
    FAULT(bias_added_n_times, reduce_output, TP | LAYERS | BIASES, "each rank adds the row linear's bias"),
    FAULT(local_head_index, first_head, TP | LAYERS | ALIBI, "ALiBi slopes go by the local head number"),
    FAULT(exchange_wrong_axis, gather_input, SP | LAYERS, "the sequence is gathered along the features"),
    FAULT(dropout_seed_wrong_group, dropout_stream, RANKS | LAYERS | DROPOUT,
          "shards share masks, and copies do not"),
    FAULT(vocab_loss_local, reduce_loss_terms, TP, "the loss mistakes a shard for the vocabulary"),
    FAULT(mean_of_means, token_weight, BATCHES | MASKS,
          "each micro-batch divides by its own count of tokens"),
    FAULT(loss_not_divided, token_weight, ACCUMULATION, "the micro-batches' mean losses are added"),
    FAULT(input_grad_not_reduced, reduce_input_grad, TP | LAYERS,
          "a column linear's input gradient is not summed"),
    FAULT(grad_reduced_twice, gather_output_grad, TP | LAYERS, "a row linear's complete gradient is summed"),
    FAULT(backward_wrong_shard, gather_output_grad, SP | LAYERS,
          "backward takes its own rows for every rank's"),
    FAULT(recompute_mismatch, dropout_stream, LAYERS | DROPOUT, "backward draws other masks than forward"),
    FAULT(replicated_grad_not_reduced, reduce_token_grad, SP | LAYERS | NORMS,
          "the norms' gradients are not summed"),
    FAULT(dp_grad_not_synced, reduce_replica_grads, DP, "replicas keep their own gradients"),
    FAULT(grad_wrong_divisor, reduce_replica_grads, DP, "replicas' gradients are summed, not averaged"),
    FAULT(accumulation_lost, clears_grads, ACCUMULATION, "gradients are cleared at every micro-batch"),
    FAULT(buffer_race, reduce_replica_grads, DP | LAYERS,
          "at step 2 one bucket still holds step 1's gradients"),
    FAULT(grad_norm_partial, grad_norm, TP | CLIPPING, "the norm covers the local shards only"),
    FAULT(grad_norm_counts_replicas, grad_norm, TP | CLIPPING, "the norm counts whole weights once a rank"),
    FAULT(clip_on_one_rank, clip_factor, TP | CLIPPING, "only rank 0 clips the whole weights"),
    FAULT(stale_params, gather_update, DP | LAYERS | SHARDED_OPTIMIZER,
          "one bucket is not gathered after the update"),
    FAULT(overflow_skip_not_shared, overflowed, TP | FP16, "at step 2 one rank skips the update alone"),
};

static const fault *find_fault(const char *kind) {
    for (size_t i = 0; i < SC_COUNT(faults); i++)
        if (sc_equal(faults[i].kind, kind)) return &faults[i];
    return NULL;
}

static const char *first_missing(const sc_engine_config *c, unsigned needs) {
    const struct {
        unsigned need;
        bool met;
        const char *remedy;
    } rules[] = {
        {TP | SP, c->tp > 1, "`--tensor-model-parallel-size` of 2 or more"},
        {SP, c->sequence_parallel, "`--sequence-parallel`"},
        {DP, c->dp > 1, "`--data-parallel-size` of 2 or more"},
        {RANKS, c->tp * c->dp > 1, "`--tensor-model-parallel-size` or `--data-parallel-size` of 2 or more"},
        {ACCUMULATION, c->global_batch > c->micro_batch * c->dp,
         "a `--global-batch-size` of several micro-batches a rank"},
        {BATCHES, c->global_batch > c->micro_batch, "a `--global-batch-size` of several micro-batches"},
        {LAYERS, c->layers > 0, "`--num-layers` of 1 or more"},
        {NORMS, c->normalization != SC_NORM_NONE, "a `--normalization`"},
        {BIASES, !c->no_bias, "biases: leave out `--disable-bias-linear`"},
        {COPIES, c->dp > 1 || c->positions == SC_POSITIONS_LEARNED,
         "`--position-embedding-type learned_absolute`"},
        {WHOLE_INIT, c->whole_init || c->without & SC_WITHOUT_INIT_BY_LAYOUT, "`--use-cpu-initialization`"},
        {ALIBI, c->positions == SC_POSITIONS_ALIBI, "`--position-embedding-type alibi`"},
        {DROPOUT, c->hidden_dropout + c->attention_dropout > 0,
         "`--hidden-dropout` or `--attention-dropout` above 0"},
        {MASKS, c->mask_end_of_document, "`--eod-mask-loss`"},
        {CLIPPING, c->clip > 0, "`--clip-grad` above 0"},
        {SHARDED_OPTIMIZER, c->sharded_optimizer, "`--use-distributed-optimizer`"},
        {FP16, c->dtype == SC_F16, "`--fp16`"},
    };
    for (size_t i = 0; i < SC_COUNT(rules); i++)
        if (needs & rules[i].need && !rules[i].met) return rules[i].remedy;
    return NULL;
}

sc_status sc_fault_check(sc_arena *arena, const sc_engine_config *config, sc_error *err) {
    if (!config->fault) return SC_OK;
    const fault *found = find_fault(config->fault);
    if (!found) {
        const char *kinds[SC_COUNT(faults)];
        for (size_t i = 0; i < SC_COUNT(faults); i++) kinds[i] = faults[i].kind;
        const char *near = sc_suggest(config->fault, kinds, SC_COUNT(kinds));
        const char *hint =
            near ? sc_format(arena, "did you mean `%s`?", near) : "`shardcheck train --help` lists them";
        return sc_refuse(err, hint, "`--fault %s` is none of the engine's faults", config->fault);
    }
    const char *missing = first_missing(config, found->needs);
    if (missing)
        return sc_refuse(err, sc_format(arena, "it needs %s", missing),
                         "`--fault %s` would change nothing in this job", config->fault);
    if (config->fault_layer >= config->layers)
        return sc_refuse(err, "layers count from 0", "`--fault-layer %lld` is past the last layer",
                         (long long)config->fault_layer);
    return SC_OK;
}

const sc_seams *sc_fault_seams(sc_arena *arena, const sc_engine_config *config) {
    const fault *found = find_fault(config->fault);
    if (!found) return sound;
    sc_seams *seams = SC_COPY(arena, sound, 1);
    memcpy((char *)seams + found->seam, (const void *)&found->replacement, sizeof found->replacement);
    return seams;
}

void sc_fault_help(sc_text *out) {
    for (size_t i = 0; i < SC_COUNT(faults); i++)
        sc_text_printf(out, "  %-29s %s\n", faults[i].kind, faults[i].mistake);
}
