#include "verdict/kinds.h"

#include "base/text.h"

static const struct {
    const char *id, *advice;
} kinds[] = {
    {"unexplained", "read the code that computes this tensor, and compare it with the reference's"},
    {"replica_init_differs", "seed all replicas alike, or broadcast the weights before the first step"},
    {"shards_same_init", "draw the whole tensor and slice it, or give each shard its own seed"},
    {"fused_weight_split_wrong",
     "split each part of the fused weight (Q, K, V, or gate and up) by itself, then join the rank's pieces"},
    {"wrong_slice_loaded", "add the rank's offset where this weight is sliced or loaded"},
    {"batch_wrong_rank", "index the sampler by the data-parallel rank, not by another one"},
    {"bias_added_n_times", "add the bias once, after the sum over ranks"},
    {"output_not_reduced", "sum this output over the ranks (all-reduce or reduce-scatter) before it is used"},
    {"output_reduced_twice", "remove the second sum over ranks from this output"},
    {"embedding_mask_edge", "check the bounds of the mask that picks this rank's part of the vocabulary"},
    {"local_head_index", "index per-head values by the global head number: add the rank's offset"},
    {"position_offset_missing", "give each sequence shard its true positions"},
    {"cp_keys_dropped", "check the key mask and the sequence length at the borders of the sequence shards"},
    {"exchange_wrong_axis", "check the axis of the gather, scatter or all-to-all, and the reshape after it"},
    {"fp8_scale_not_shared",
     "share one quantisation scale between the ranks, or send each shard's scale with it"},
    {"dropout_seed_wrong_group",
     "use one dropout stream where an activation is replicated, and one for each rank where it is split"},
    {"label_shift_after_split", "shift the labels before the sequence is cut"},
    {"vocab_loss_local", "take the maximum, the sums and the vocabulary size of the loss over all ranks"},
    {"mean_of_means", "sum the token losses, and divide by the count of unmasked tokens in the whole step"},
    {"loss_not_divided", "divide each micro-batch's loss by the number of micro-batches"},
    {"input_grad_not_reduced", "sum the gradient of this layer's input over the ranks in backward"},
    {"grad_reduced_twice", "remove the sum over ranks from this backward: the gradient is already whole"},
    {"backward_wrong_shard", "check which shard this module's backward reads, and which slice it returns"},
    {"recompute_mismatch", "restore the random state and the precision mode before recomputing"},
    {"stage_grad_rescaled", "scale the loss once, on the last stage, and pass gradients on unchanged"},
    {"replicated_grad_not_reduced",
     "sum this weight's gradient over the ranks that each see part of the tokens or heads"},
    {"tied_grad_not_synced", "sum the gradients of the tied copies before the optimizer step"},
    {"dp_grad_not_synced", "average the gradients over the data-parallel ranks after the last micro-batch"},
    {"grad_wrong_divisor", "check the divisor of the gradient reduction: sum or mean, and over which group"},
    {"expert_grad_scale", "divide expert gradients by the full data-parallel size"},
    {"aux_loss_scale", "weight the auxiliary loss by the global token count"},
    {"accumulation_lost", "clear the gradients once per optimizer step, no more and no less"},
    {"buffer_race", "wait for the overlapped reduction before its buffer is reused"},
    {"grad_norm_partial", "sum the squared norm over all shards and stages before clipping"},
    {"grad_norm_counts_replicas", "count each replicated weight once in the clipping norm"},
    {"clip_on_one_rank", "apply the clipping factor to every copy of every weight"},
    {"stale_params", "gather the updated weights on every rank before the next forward"},
    {"overflow_skip_not_shared", "share the overflow flag, so that all ranks skip a step together"},
    {"optimizer_sees_shard",
     "give the optimizer's rule the whole matrix, or reduce its statistics over the shards"},
    {"vocab_padding",
     "pad both runs to one size (Megatron-LM: `--make-vocab-size-divisible-by`), or mask the padded logits"},
    {"init_by_layout", "load both runs from one checkpoint, or draw whole weights from one seed "
                       "(Megatron-LM: `--use-cpu-initialization`)"},
    {"dropout_streams", "set dropout and other noise to 0 in both runs (Megatron-LM: `--hidden-dropout 0 "
                        "--attention-dropout 0`)"},
    {"data_order", "make both runs read the same samples in each step"},
    {"global_batch", "keep the global batch equal: batch per rank x accumulation x data-parallel size"},
    {"lr_schedule_by_world", "advance the schedule once per optimizer step, whatever the number of ranks"},
    {"master_precision", "keep fp32 master weights in both runs, or in neither"},
    {"precision_flags", "run both in the same precision, with the same TF32 setting"},
    {"weight_decay_groups", "give each weight the same decay in both runs"},
    {"hidden_default", "give this setting the same value in both runs"},
    {"loss_scale_skip", "give both runs a fixed loss scale that does not overflow, or use bf16"},
    {"logged_value_differs", "log the value after it has been reduced over the ranks"},
};

const char *sc_kind_advice(const char *kind) {
    for (size_t i = 0; i < SC_COUNT(kinds); i++)
        if (sc_equal(kinds[i].id, kind)) return kinds[i].advice;
    return kinds[0].advice;
}
