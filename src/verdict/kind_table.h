/* Every kind of finding, as SC_KIND(CONSTANT, its name in reports, its usual next step).
 * docs/findings.md explains each one. */

/* Any answer */
SC_KIND(UNEXPLAINED, "unexplained",
        "read the code that computes this tensor, and compare it with the reference's")
SC_KIND(ZERO_GRADIENT, "zero_gradient",
        "check with more `--steps`, or with starting weights, data and a precision that give gradients")
SC_KIND(WIDE_LIMITS, "wide_limits", "check, or record all runs, with `--in-fp32`")
SC_KIND(SEAM_NOT_COMPARED, "seam_not_compared",
        "let it save within 30 steps, or give `--from-step` the step before it saves; the reference must "
        "train straight on, in a full trace. `--seams 0` says that it never resumes")

/* Bugs */
SC_KIND(REPLICA_INIT_DIFFERS, "replica_init_differs",
        "seed all replicas alike, or broadcast the weights before the first step")
SC_KIND(SHARDS_SAME_INIT, "shards_same_init",
        "draw the whole tensor and slice it, or give each shard its own seed")
SC_KIND(
    FUSED_WEIGHT_SPLIT_WRONG, "fused_weight_split_wrong",
    "split each part of the fused weight (Q, K, V, or gate and up) by itself, then join the rank's pieces")
SC_KIND(WRONG_SLICE_LOADED, "wrong_slice_loaded",
        "add the rank's offset where this weight is sliced or loaded")
SC_KIND(BATCH_WRONG_RANK, "batch_wrong_rank",
        "index the sampler by the data-parallel rank, not by another one")
SC_KIND(DATA_REPEATS, "data_repeats",
        "give each epoch its own order: call `sampler.set_epoch(epoch)` before it, and seed the sampler only "
        "once")
SC_KIND(
    NOISE_REPEATS, "noise_repeats",
    "once the weights are made, seed each data-parallel rank differently: `torch.manual_seed(seed + rank)`")
SC_KIND(BIAS_ADDED_N_TIMES, "bias_added_n_times", "add the bias once, after the sum over ranks")
SC_KIND(OUTPUT_NOT_REDUCED, "output_not_reduced",
        "sum this output over the ranks (all-reduce or reduce-scatter) before it is used")
SC_KIND(OUTPUT_REDUCED_TWICE, "output_reduced_twice", "remove the second sum over ranks from this output")
SC_KIND(EMBEDDING_MASK_EDGE, "embedding_mask_edge",
        "check the bounds of the mask that picks this rank's part of the vocabulary")
SC_KIND(LOCAL_HEAD_INDEX, "local_head_index",
        "index per-head values by the global head number: add the rank's offset")
SC_KIND(POSITION_OFFSET_MISSING, "position_offset_missing", "give each sequence shard its true positions")
SC_KIND(CP_KEYS_DROPPED, "cp_keys_dropped",
        "check the key mask and the sequence length at the borders of the sequence shards")
SC_KIND(EXCHANGE_WRONG_AXIS, "exchange_wrong_axis",
        "check the axis of the gather, scatter or all-to-all, and the reshape after it")
SC_KIND(FP8_SCALE_NOT_SHARED, "fp8_scale_not_shared",
        "share one quantisation scale between the ranks, or send each shard's scale with it")
SC_KIND(DROPOUT_SEED_WRONG_GROUP, "dropout_seed_wrong_group",
        "use one dropout stream where an activation is replicated, and one for each rank where it is split")
SC_KIND(LABEL_SHIFT_AFTER_SPLIT, "label_shift_after_split", "shift the labels before the sequence is cut")
SC_KIND(VOCAB_LOSS_LOCAL, "vocab_loss_local",
        "take the maximum, the sums and the vocabulary size of the loss over all ranks")
SC_KIND(MEAN_OF_MEANS, "mean_of_means",
        "sum the token losses, and divide by the count of unmasked tokens in the whole step")
SC_KIND(LOSS_NOT_DIVIDED, "loss_not_divided", "divide each micro-batch's loss by the number of micro-batches")
SC_KIND(SHORT_WINDOW, "short_window",
        "divide the loss by the number of micro-batches that this step really has")
SC_KIND(LABELS_SHIFTED, "labels_shifted", "shift the labels once: in the data or in the loss, not in both")
SC_KIND(
    GATHER_DROPS_GRADIENT, "gather_drops_gradient",
    "gather with a backward that sums over the ranks, such as `torch.distributed.nn.functional.all_gather`")
SC_KIND(REENTRANT_CHECKPOINT, "reentrant_checkpoint",
        "pass `use_reentrant=False`: a reentrant checkpoint needs an input that requires a gradient")
SC_KIND(WEIGHTS_UNTIED, "weights_untied",
        "tie them again after `to_empty`, loading or resizing, and before the model is wrapped")
SC_KIND(CLIP_BEFORE_SUM, "clip_before_sum", "clip once, after the step's last backward")
SC_KIND(CLIP_BEFORE_UNSCALE, "clip_before_unscale",
        "unscale the gradients before they are clipped (`scaler.unscale_(optimizer)`)")
SC_KIND(TOKEN_POSITIONS, "token_positions",
        "count positions from each sequence's first token, and go on from the cache's length when decoding")
SC_KIND(ATTENTION_MASK, "attention_mask",
        "mask the padding and the other sequences of a packed row, also in every call that reads the cache")
SC_KIND(INPUT_GRAD_NOT_REDUCED, "input_grad_not_reduced",
        "sum the gradient of this layer's input over the ranks in backward")
SC_KIND(GRAD_REDUCED_TWICE, "grad_reduced_twice",
        "remove the sum over ranks from this backward: the gradient is already whole")
SC_KIND(BACKWARD_WRONG_SHARD, "backward_wrong_shard",
        "check which shard this module's backward reads, and which slice it returns")
SC_KIND(RECOMPUTE_MISMATCH, "recompute_mismatch",
        "restore the random state and the precision mode before recomputing")
SC_KIND(STAGE_GRAD_RESCALED, "stage_grad_rescaled",
        "scale the loss once, on the last stage, and pass gradients on unchanged")
SC_KIND(REPLICATED_GRAD_NOT_REDUCED, "replicated_grad_not_reduced",
        "sum this weight's gradient over the ranks that each see part of the tokens or heads")
SC_KIND(TIED_GRAD_NOT_SYNCED, "tied_grad_not_synced",
        "sum the gradients of the tied copies before the optimizer step")
SC_KIND(DP_GRAD_NOT_SYNCED, "dp_grad_not_synced",
        "average the gradients over the data-parallel ranks after the last micro-batch")
SC_KIND(GRAD_WRONG_DIVISOR, "grad_wrong_divisor",
        "check the divisor of the gradient reduction: sum or mean, and over which group")
SC_KIND(EXPERT_GRAD_SCALE, "expert_grad_scale", "divide expert gradients by the full data-parallel size")
SC_KIND(AUX_LOSS_SCALE, "aux_loss_scale",
        "weight the auxiliary loss so that the step's ranks and micro-batches average it, by their tokens")
SC_KIND(ACCUMULATION_LOST, "accumulation_lost",
        "clear the gradients once per optimizer step, no more and no less")
SC_KIND(BUFFER_RACE, "buffer_race", "wait for the overlapped reduction before its buffer is reused")
SC_KIND(GRAD_NORM_PARTIAL, "grad_norm_partial",
        "sum the squared norm over all shards and stages before clipping")
SC_KIND(GRAD_NORM_COUNTS_REPLICAS, "grad_norm_counts_replicas",
        "count each replicated weight once in the clipping norm")
SC_KIND(CLIP_ON_ONE_RANK, "clip_on_one_rank", "apply the clipping factor to every copy of every weight")
SC_KIND(STALE_PARAMS, "stale_params", "gather the updated weights on every rank before the next forward")
SC_KIND(OVERFLOW_SKIP_NOT_SHARED, "overflow_skip_not_shared",
        "share the overflow flag, so that all ranks skip a step together")
SC_KIND(OPTIMIZER_SEES_SHARD, "optimizer_sees_shard",
        "give the optimizer's rule the whole matrix, or reduce its statistics over the shards")
SC_KIND(ROTARY_LAYOUT, "rotary_layout",
        "pair the same features in the rotary code and in the query and key weights: halves, or neighbours")
SC_KIND(STALE_WEIGHT, "stale_weight", "export or load this weight again, from the reference's checkpoint")
SC_KIND(TOKEN_SHIFT, "token_shift", "pair each token with the log-probabilities from the position before it")
SC_KIND(
    RENORMALISED, "renormalised",
    "return log-probabilities from before sampling (vLLM: `--logprobs-mode raw_logprobs`), or sample with "
    "a top-p of 1")

/* Bugs in resuming */
SC_KIND(RESUME_WEIGHTS, "resume_weights",
        "save this weight after the step's update, in its own type, and load it with `strict=True`")
SC_KIND(RESUME_MASTER_WEIGHTS, "resume_master_weights", "save and load the fp32 master copies too")
SC_KIND(RESUME_OPTIMIZER_STATE, "resume_optimizer_state",
        "save and load the optimizer's whole `state_dict`, on every rank and in its own type")
SC_KIND(RESUME_SCHEDULE, "resume_schedule",
        "save the scheduler's `state_dict` after its step, and load it with the optimizer's")
SC_KIND(RESUME_LOSS_SCALE, "resume_loss_scale", "save and load the loss scaler's `state_dict`")
SC_KIND(RESUME_BUFFERS, "resume_buffers", "save and load this state too")
SC_KIND(RESUME_RANDOM_STATE, "resume_random_state",
        "save each rank's generators, and restore them last: after any skipping of batches, and before the "
        "next is fetched")
SC_KIND(RESUME_BATCH, "resume_batch",
        "save the epoch, the sampler's order and the place in it, and go on from there")

/* Between checkpoints */
SC_KIND(TENSOR_TRANSPOSED, "tensor_transposed",
        "transpose it where it is converted, unless the loading model expects it so")
SC_KIND(TENSOR_PERMUTED, "tensor_permuted",
        "check the order of its heads, rotary halves or shards where it is converted or joined")
SC_KIND(TENSOR_MISPLACED, "tensor_misplaced",
        "check the table of names, and the layers' numbers, in the conversion")
SC_KIND(TENSOR_MISSING, "tensor_missing", "save it in the test too, or leave it out of the reference")
SC_KIND(TENSOR_EXTRA, "tensor_extra", "save it in the reference too, or leave it out of the test")

/* Set-up differences */
SC_KIND(VOCAB_PADDING, "vocab_padding", "pad both runs to one size, or mask the padded logits")
SC_KIND(INIT_BY_LAYOUT, "init_by_layout",
        "load both runs from one checkpoint, or draw whole weights from one seed")
SC_KIND(DROPOUT_STREAMS, "dropout_streams", "set dropout and other noise to 0 in both runs")
SC_KIND(DATA_ORDER, "data_order", "make both runs read the same samples in each step")
SC_KIND(GLOBAL_BATCH, "global_batch",
        "keep the global batch equal: batch per rank x accumulation x data-parallel size")
SC_KIND(BATCH_STATISTICS, "batch_statistics",
        "take the statistics over all ranks and use one micro-batch, or accept that they follow the layout")
SC_KIND(LR_SCHEDULE_BY_WORLD, "lr_schedule_by_world",
        "advance the schedule once per optimizer step, whatever the number of ranks")
SC_KIND(MASTER_PRECISION, "master_precision", "keep fp32 master weights in both runs, or in neither")
SC_KIND(PRECISION_FLAGS, "precision_flags", "run both in the same precision, with the same TF32 setting")
SC_KIND(WEIGHT_DECAY_GROUPS, "weight_decay_groups", "give each weight the same decay in both runs")
SC_KIND(HIDDEN_DEFAULT, "hidden_default", "give this setting the same value in both runs")
SC_KIND(LOSS_SCALE_SKIP, "loss_scale_skip",
        "give both runs a fixed loss scale that does not overflow, or use bf16")
SC_KIND(LOGGED_VALUE_DIFFERS, "logged_value_differs",
        "log the value after it has been reduced over the ranks")
SC_KIND(VALUE_MISSING, "value_missing",
        "find out why the value is missing: many writers leave a NaN empty; if the run only ended, cut those "
        "rows")
SC_KIND(TOO_LITTLE_COMPARED, "too_little_compared",
        "log every step of both runs, for at least three steps that are not skipped")
