"""Llama on padded rows, or on the same rows packed into one. --packed leaky forgets to restart the positions."""

import torch
from common import BATCH, DECODER, causal_batch, flags, sentences
from transformers import DataCollatorWithFlattening, LlamaConfig, LlamaForCausalLM

args = flags(packed="", attention="sdpa", compile=False, checkpoint=False)
model = LlamaForCausalLM(LlamaConfig(**DECODER, attn_implementation=args.attention, use_cache=False)).train()
if args.checkpoint:
    model.gradient_checkpointing_enable()
optimizer, rows = torch.optim.AdamW(model.parameters(), 1e-3), sentences()
call = torch.compile(model, backend="aot_eager") if args.compile else model
flatten = DataCollatorWithFlattening(return_position_ids=args.packed != "leaky")
for step in range(6):
    mine = rows[step * BATCH : (step + 1) * BATCH]
    batch = (
        flatten([{"input_ids": row} for row in mine])
        if args.packed
        else causal_batch(mine, 20 if args.compile else None)
    )
    with torch.autocast("cpu", torch.bfloat16, args.bf16):
        loss = call(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
