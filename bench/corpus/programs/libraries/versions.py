"""One Mixtral job in two releases of transformers: the first on the path, or with --last the last one.
Release 5 keeps all experts in two fused tensors where release 4 has a module for each, and draws other weights."""

import os
import sys

if "--last" in sys.argv:
    for package in ("transformers", "huggingface_hub", "tokenizers"):
        holders = [p for p in sys.path if os.path.isdir(os.path.join(p, package))]
        sys.path = [p for p in sys.path if p not in holders[:-1]]

import torch
import transformers
from common import BATCH, DECODER, causal_batch, flags, sentences

args = flags(last=False, dense=False, same_weights=False)
print("transformers", transformers.__version__)
config = (
    transformers.LlamaConfig(**DECODER) if args.dense else transformers.MixtralConfig(**DECODER, num_local_experts=4)
)
model = transformers.AutoModelForCausalLM.from_config(config).train()
if args.same_weights:  # both releases hold the same rows, and only order an expert's three matrices differently
    torch.manual_seed(0)
    for part in (model.model.embed_tokens, *model.model.layers, model.lm_head):
        rows = {"w1": [], "w2": [], "": []}
        for name, weight in part.named_parameters():
            is_up = name.endswith(("w1.weight", "w3.weight", "gate_up_proj"))
            role = "w1" if is_up else "w2" if name.endswith(("w2.weight", "down_proj")) else ""
            rows[role] += weight.detach().view(-1, weight.shape[-1]) if weight.dim() > 1 else []
        for row in (row for alike in rows.values() for row in alike):
            row.normal_(std=0.02)
optimizer, rows = torch.optim.AdamW(model.parameters(), 1e-3), sentences()
for step in range(6):
    model(**causal_batch(rows[step * BATCH : (step + 1) * BATCH])).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
