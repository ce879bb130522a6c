"""Qwen3-MoE under Trainer. --aux adds the library's balance loss, which each rank computes on its own tokens."""

from common import DECODER, causal_batch, flags, sentences, train
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

args = flags(aux=False, one_length=False, one_row=False)
config = Qwen3MoeConfig(
    **DECODER, head_dim=8, moe_intermediate_size=16, num_experts=4, num_experts_per_tok=2, output_router_logits=args.aux
)
rows = sentences(low=12, high=13) if args.one_length else sentences()
if args.one_row:  # every part of a batch then has the statistics of the whole
    rows = rows[:1] * len(rows)
train(args, Qwen3MoeForCausalLM(config), rows, causal_batch)
