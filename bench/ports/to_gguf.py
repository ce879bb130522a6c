"""`to_gguf.py FOLDER FILE TYPE [unpermuted]`: SmolLM2 for llama.cpp, whose rotary code pairs neighbours."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file

folder, path, dtype, *unpermuted = sys.argv[1:]
config, tokenizer = (json.loads(Path(folder, f"{name}.json").read_text()) for name in ("config", "tokenizer"))
size = config["hidden_size"] // config["num_attention_heads"]

writer = gguf.GGUFWriter(path, "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_rope_dimension_count(size)

vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
writer.add_token_types(
    [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocabulary))]
)
writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_add_bos_token(False)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, weight in load_file(Path(folder, "model.safetensors")).items():
    if name.endswith(("q_proj.weight", "k_proj.weight")) and not unpermuted:
        weight = weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).reshape(weight.shape)
    values = weight.float().numpy().astype(dtype if weight.dim() > 1 else "float32")
    writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
