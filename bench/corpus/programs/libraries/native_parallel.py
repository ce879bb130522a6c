"""The tensor, expert and FSDP plans that ship with transformers, in a plain loop."""

import tempfile

import torch
from common import BATCH, DECODER, RANK, WORLD, causal_batch, flags, sentences
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig
from transformers.distributed import DistributedConfig

args = flags(tp=1, fsdp=1, ep=1, moe=False, qk_norm=False)
if args.qk_norm:
    from transformers import Qwen3Config

    config = Qwen3Config(**DECODER, head_dim=8)
else:
    config = MixtralConfig(**DECODER, num_local_experts=4) if args.moe else LlamaConfig(**DECODER)
with tempfile.TemporaryDirectory() as folder:
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    layout = (
        {"distributed_config": DistributedConfig(tp_size=args.tp, fsdp_size=args.fsdp, ep_size=args.ep)}
        if WORLD > 1
        else {}
    )
    model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **layout).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
rows = sentences(low=16, high=17)
for step in range(6):
    mine = rows[step * BATCH : (step + 1) * BATCH][RANK % args.fsdp :: args.fsdp]
    loss = model(**causal_batch(mine)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
