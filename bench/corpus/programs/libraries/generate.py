"""Greedy generation only, with or without the key-value cache, for left-padded prompts in one batch or one by one."""

import torch
from common import DECODER, flags, sentences
from transformers import LlamaConfig, LlamaForCausalLM

args = flags(cache=False, attention="sdpa", one_by_one=False)
model = LlamaForCausalLM(LlamaConfig(**DECODER, attn_implementation=args.attention, initializer_range=0.1)).eval()
prompts, texts = sentences(4, 4, 10), []
for group in [[p] for p in prompts] if args.one_by_one else [prompts]:
    ids = torch.tensor([[0] * (max(map(len, group)) - len(p)) + p for p in group])
    out = model.generate(
        ids, attention_mask=(ids != 0).long(), max_new_tokens=5, min_new_tokens=5, do_sample=False, use_cache=args.cache
    )
    texts += out[:, -5:].tolist()
print(texts)
