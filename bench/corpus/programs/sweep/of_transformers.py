"""Architectures of transformers, by their `model_type`, with every size of the default configuration cut down."""

import re

import torch
import transformers

VOCABULARY, LENGTH, CLASSES = 96, 12, 5
SIZES = {
    VOCABULARY: "vocab_size",
    32: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim pooler_hidden_size image_size "
    "projection_dim classifier_proj_size attention_hidden_size lru_width",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner d_inner ffn_hidden_size",
    64: "max_position_embeddings n_positions max_seq_len",
    16: "moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank",
    8: "head_dim d_kv patch_size v_head_dim qk_nope_head_dim state_size sliding_window linear_key_head_dim "
    "linear_value_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts qk_rope_head_dim rotary_dim linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers eos_token_id "
    "num_key_value_heads num_experts_per_tok linear_num_key_heads",
    1: "bos_token_id decoder_start_token_id n_group topk_group first_k_dense_replace",
    0: "pad_token_id",
}
STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
WAVES = {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 8}
WAVES |= {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
OWN_SIZES = {
    "convnext": STAGES | {"num_stages": 2, "patch_size": 4, "layer_scale_init_value": 0.1},
    "convnextv2": STAGES | {"num_stages": 2, "patch_size": 4},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "hubert": WAVES,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 4},
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "resnet": STAGES | {"embedding_size": 8},
    "swin": {"depths": [2, 1], "num_heads": [2, 4], "embed_dim": 16, "patch_size": 4, "window_size": 4},
    "swinv2": {"depths": [2, 1], "num_heads": [2, 4], "embed_dim": 16, "patch_size": 4, "window_size": 4},
    "t5": {"decoder_start_token_id": 0},
    "wav2vec2": WAVES,
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"],
        "n_mamba_heads": 4,
        "mamba_d_state": 8,
        "hybrid_layer_ids": [1],
        "attention_hidden_size": 64,
    },
    "whisper": {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 16},
}


def words(rows):
    return torch.randint(3, VOCABULARY, (rows, LENGTH))


def next_words(rows):
    ids = words(rows)
    return {"input_ids": ids, "labels": ids}


def padded_words(rows):
    mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (rows, 1))
    labels = words(rows).masked_fill(torch.arange(LENGTH) >= LENGTH // 2, -100)  # as many in each row, and no padding
    return {"input_ids": words(rows) * mask, "attention_mask": mask.long(), "labels": labels}


def labelled(key, *shape):
    return lambda rows: {key: torch.randn(rows, *shape), "labels": torch.randint(CLASSES, (rows,))}


# The head, a batch, and the architectures.
TASKS = [
    (
        "AutoModelForCausalLM",
        next_words,
        "bloom codegen cohere deepseek_v3 falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neo gpt_neox "
        "gpt_oss gptj granite granitemoe lfm2 llama mamba mamba2 mistral mixtral mpt nemotron olmo2 olmoe opt phi "
        "phi3 qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next stablelm starcoder2 xglm zamba2",
    ),
    (
        "AutoModelForMaskedLM",
        padded_words,
        "albert bert convbert deberta-v2 distilbert electra modernbert mpnet roberta roformer",
    ),
    ("AutoModelForSeq2SeqLM", padded_words, "bart m2m_100 pegasus t5"),
    (
        "AutoModelForImageClassification",
        labelled("pixel_values", 3, 32, 32),
        "beit convnext convnextv2 dinov2 resnet swin swinv2 vit",
    ),
    ("AutoModelForAudioClassification", labelled("input_values", 100), "hubert wav2vec2"),
    (
        "AutoModelForSpeechSeq2Seq",
        lambda rows: {"input_features": torch.randn(rows, 8, 24), "labels": words(rows)},
        "whisper",
    ),
]


def tiny_config(architecture, dropout=False, **more):
    defaults = transformers.AutoConfig.for_model(architecture).to_dict()
    settings = {name: size for size, names in SIZES.items() for name in names.split() if name in defaults}
    if not dropout:
        rates = [name for name, value in defaults.items() if re.search("drop", name) and isinstance(value, float)]
        settings |= dict.fromkeys(rates, 0.0)
    if "use_cache" in defaults:
        settings["use_cache"] = False
    settings |= OWN_SIZES.get(architecture, {}) | more
    return transformers.AutoConfig.for_model(architecture, num_labels=CLASSES, **settings)


def build(args):
    head, draw, _ = next(task for task in TASKS if args.architecture in task[2].split())
    kernel = {"attn_implementation": "eager"} if args.eager else {}
    model = getattr(transformers, head).from_config(tiny_config(args.architecture, args.dropout, **args.set), **kernel)
    if args.recompute:
        model.gradient_checkpointing_enable()
    return model, draw, lambda model, rows: model(**rows).loss
