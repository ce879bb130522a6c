"""Llama or Qwen3-Next on rows of unequal length: padded, or packed into one row by DataCollatorWithFlattening."""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening

torch.manual_seed(0)
sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
if "--hybrid" in sys.argv:  # its first layer is a recurrence
    sizes |= {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1], "head_dim": 8}
    sizes |= {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
config = AutoConfig.for_model("qwen3_next" if "--hybrid" in sys.argv else "llama", **sizes, use_cache=False)
model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").train()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(5):
    rows = [torch.randint(1, 96, (int(n),)) for n in torch.randint(5, 16, (4,))]
    if "--packed" in sys.argv:
        batch = DataCollatorWithFlattening()([{"input_ids": r.tolist()} for r in rows])
    else:
        ids = pad_sequence(rows, batch_first=True)
        batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
    loss = model(**batch).loss
    loss.backward()
    print(loss.item(), torch.nn.utils.get_total_norm([w.grad for w in model.parameters()]).item())
    opt.step()
    opt.zero_grad()
