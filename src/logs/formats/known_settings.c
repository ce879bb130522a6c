/* The table of settings. Names are Megatron-LM's. */
#include <string.h>

#include "logs/formats/settings.h"

static const sc_known_setting settings[] = {
    {"seed", SC_ACTS_AT_ONCE, "random_seed manual_seed "},
    {"data_seed", SC_ACTS_AT_ONCE, .kind = SC_KIND_DATA_ORDER},
    {"global_batch_size", SC_ACTS_AT_ONCE, "global_batch total_batch_size effective_batch_size ",
     SC_KIND_GLOBAL_BATCH},
    {"tokens_per_step", SC_ACTS_AT_ONCE, .kind = SC_KIND_GLOBAL_BATCH},
    {"rampup_batch_size", SC_ACTS_AT_ONCE, .kind = SC_KIND_GLOBAL_BATCH},
    {"padded_vocab_size", SC_ACTS_DERIVED},
    {"seq_length", SC_ACTS_AT_ONCE, "seq_len sequence_length block_size max_sequence_length max_seq_length "},
    {"num_layers", SC_ACTS_AT_ONCE, "n_layer n_layers num_hidden_layers "},
    {"hidden_size", SC_ACTS_AT_ONCE, "n_embd d_model "},
    {"num_attention_heads", SC_ACTS_AT_ONCE, "n_head n_heads num_heads "},
    {"norm_epsilon", SC_ACTS_AT_ONCE, "layernorm_epsilon norm_eps rms_norm_eps "},
    {"hidden_dropout", SC_ACTS_AT_ONCE, "dropout resid_pdrop hidden_dropout_prob "},
    {"attention_dropout", SC_ACTS_AT_ONCE, "attn_pdrop attention_probs_dropout_prob "},
    {"params_dtype", SC_ACTS_DERIVED, "precision mixed_precision mixed_precision_param "},
    {"dtype", SC_ACTS_DERIVED, "torch_dtype "},
    {"fp8", SC_ACTS_DERIVED, "fp8_format "},
    {"tf32", SC_ACTS_DERIVED, "allow_tf32 "},
    {"autocast", SC_ACTS_DERIVED, "amp use_amp "},
    {"lr", SC_ACTS_UPDATE, "learning_rate opt_base_learning_rate "},
    {"weight_decay", SC_ACTS_UPDATE, "opt_adamw_weight_decay "},
    {"clip_grad", SC_ACTS_UPDATE,
     "max_grad_norm grad_clip gradient_clipping gradient_clip_val opt_gradient_clip_norm "},
    {"adam_beta1", SC_ACTS_UPDATE, "beta1 opt_adamw_beta_1 "},
    {"adam_beta2", SC_ACTS_UPDATE, "beta2 opt_adamw_beta_2 "},
    {"adam_eps", SC_ACTS_UPDATE, "adam_epsilon opt_adamw_epsilon "},
    {"optimizer", SC_ACTS_UPDATE, "opt_name optimizer_type "},
    {"sgd_momentum", SC_ACTS_UPDATE, "momentum "},
    {"master_weights", SC_ACTS_UPDATE, "megatron_amp_o2 ", SC_KIND_MASTER_PRECISION},
    {"main_params_dtype", SC_ACTS_UPDATE, .kind = SC_KIND_MASTER_PRECISION},
    {"exp_avg_dtype", SC_ACTS_UPDATE, .kind = SC_KIND_MASTER_PRECISION},
    {"exp_avg_sq_dtype", SC_ACTS_UPDATE, .kind = SC_KIND_MASTER_PRECISION},
    {"train_iters", SC_ACTS_SCHEDULE, "max_steps max_iters "},
    {"lr_warmup_iters", SC_ACTS_SCHEDULE, "warmup_steps warmup_iters opt_learning_rate_warmup_steps "},
    {"lr_decay_style", SC_ACTS_SCHEDULE, "lr_scheduler_type "},
    {"data_path", SC_ACTS_SOURCE, "dataset train_data_path train_data_paths data_prefix ",
     SC_KIND_DATA_ORDER},
    {"load", SC_ACTS_SOURCE, "resume_from_checkpoint init_from model_name_or_path "},
    {"tensor_model_parallel_size", SC_ACTS_LAYOUT,
     "model_parallel_size tensor_parallel_size tensor_parallel_degree tp_size tp "},
    {"pipeline_model_parallel_size", SC_ACTS_LAYOUT,
     "pipe_parallel_size pipeline_parallel_size pipeline_parallel_degree pp_size pp "},
    {"data_parallel_size", SC_ACTS_LAYOUT, "dp_size dp "},
    {"micro_batch_size", SC_ACTS_LAYOUT, "batch_size per_device_train_batch_size "},
    {"gradient_accumulation_steps", SC_ACTS_LAYOUT, "grad_accum "},
};

/* Settings that need nothing but their effect. */
static const struct {
    sc_setting_effect effect;
    const char *names;
} lists[] = {
    {SC_ACTS_AT_ONCE, "ffn_hidden_size kv_channels num_query_groups group_query_attention "
                      "max_position_embeddings position_embedding_type "
                      "rotary_base rotary_percent rotary_interleaved use_rope_scaling rope_scaling_factor "
                      "normalization apply_layernorm_1p "
                      "apply_residual_connection_post_layernorm swiglu squared_relu openai_gelu activation "
                      "add_bias_linear add_qkv_bias "
                      "add_position_embedding qk_layernorm untie_embeddings_and_output_weights "
                      "multi_latent_attention window_size "
                      "softmax_type linear_attention init_method_std "
                      "init_method_xavier_uniform embedding_init_method_std "
                      "data_parallel_random_init vocab_size tokenizer_type mock_data dataloader_type "
                      "eod_mask_loss reset_position_ids "
                      "reset_attention_mask label_smoothing label_smoothing_factor num_experts "
                      "moe_router_topk moe_ffn_hidden_size "
                      "moe_layer_freq moe_router_score_function moe_router_pre_softmax "
                      "moe_expert_capacity_factor moe_input_jitter_eps "
                      "moe_shared_expert_intermediate_size mtp_num_layers "},
    {SC_ACTS_BACKWARD,
     "moe_aux_loss_coeff moe_z_loss_coeff moe_router_load_balancing_type mtp_loss_scaling_factor "},
    {SC_ACTS_UPDATE, "start_weight_decay end_weight_decay weight_decay_incr_style decoupled_lr betas "
                     "moe_router_bias_update_rate iterations_to_skip "},
    {SC_ACTS_SCHEDULE, "min_lr train_samples lr_decay_iters lr_decay_samples lr_warmup_samples "
                       "lr_warmup_fraction lr_warmup_init "
                       "lr_wsd_decay_iters lr_wsd_decay_samples lr_wsd_decay_style warmup_ratio "},
    {SC_ACTS_SOURCE, "split vocab_file merge_file tokenizer_model pretrained_checkpoint "},
    {SC_ACTS_DERIVED, "bf16 fp16 make_vocab_size_divisible_by use_cpu_initialization log_interval "
                      "encoder_num_layers encoder_seq_length "
                      "world_size expert_tensor_parallel_size transformer_pipeline_model_parallel_size "
                      "consumed_train_samples without "},
    {SC_ACTS_LAYOUT, "context_parallel_size expert_model_parallel_size virtual_pipeline_model_parallel_size "
                     "num_layers_per_virtual_pipeline_stage "
                     "data_parallel_shard_size sequence_parallel use_distributed_optimizer use_torch_fsdp2 "
                     "use_custom_fsdp use_megatron_fsdp zero_stage "
                     "deepspeed recompute_granularity recompute_method recompute_num_layers "
                     "checkpoint_activations overlap_grad_reduce "
                     "overlap_param_gather tp_comm_overlap transformer_impl attention_backend use_flash_attn "
                     "attention_softmax_in_fp32 "
                     "apply_query_key_layer_scaling accumulate_allreduce_grads_in_fp32 grad_reduce_in_bf16 "
                     "fp32_residual_connection "
                     "calculate_per_token_loss moe_token_dispatcher_type moe_grouped_gemm deterministic_mode "
                     "initial_loss_scale loss_scale "},
};

sc_known_setting sc_setting_known(sc_bytes name) {
    for (size_t i = 0; i < SC_COUNT(settings); i++)
        if (sc_bytes_are(name, settings[i].name) ||
            (settings[i].aliases && sc_word_in(name, settings[i].aliases)))
            return settings[i];
    for (size_t i = 0; i < SC_COUNT(lists); i++)
        if (sc_word_in(name, lists[i].names)) return (sc_known_setting){.effect = lists[i].effect};
    return (sc_known_setting){0};
}

bool sc_setting_looks_harmless(sc_bytes name) {
    for (sc_bytes word; sc_next_word(&name, &word);)
        if (sc_word_in(word, "dir log logs logging logger wandb tensorboard mlflow comet save ckpt "
                             "checkpointing eval valid exit timeout timing "
                             "profile profiler rank world port addr host hosts hostfile inprocess straggler "
                             "name id cache workers threads overlap "
                             "fusion fused ddp nccl comm bucket backend async gc recompute parallel pipeline "
                             "allreduce gather scatter "
                             "url key token secret password job experiment run distributed "))
            return true;
    return false;
}
