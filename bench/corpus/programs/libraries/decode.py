"""Scores fixed tokens in one forward, or with --cache token by token. --slip adds one to each decoded position."""

import torch
from common import DECODER, flags, sentences
from transformers import LlamaConfig, LlamaForCausalLM

args = flags(cache=False, slip=False)
model = (
    LlamaForCausalLM(LlamaConfig(**DECODER, initializer_range=0.1))
    .eval()
    .to(torch.bfloat16 if args.bf16 else torch.float32)
)
ids = torch.tensor(sentences(2, 12, 13))
with torch.inference_mode():
    out = model(ids[:, :8] if args.cache else ids, use_cache=args.cache)
    for place in range(8, 12) if args.cache else ():
        out = model(
            ids[:, place : place + 1],
            past_key_values=out.past_key_values,
            position_ids=torch.tensor([[place + args.slip]]),
        )
print(out.logits[:, -1, :4])
