"""transformers reads the lines of text.txt: in one forward, or with --cache a few tokens and then one at a time."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--cache", action="store_true")
parser.add_argument("--fault", choices=["positions"], help="count decoded tokens from one too far")
args = parser.parse_args()

PREFILL = 12
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(
    args.model, dtype=getattr(torch, args.dtype), attn_implementation=args.attention
)
rows = [tokenizer.encode(line) for line in Path(__file__).with_name("text.txt").read_text().splitlines()]
width = max(map(len, rows))
ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
positions = (mask.cumsum(1) - 1).clamp(min=0)

with torch.no_grad():
    if not args.cache:
        for row in rows:
            model(torch.tensor([row]), use_cache=False)
    else:
        cache = None
        for start, end in zip([0, *range(PREFILL, width)], range(PREFILL, width + 1), strict=True):
            given = positions[:, start:end] + (args.fault == "positions" and start > 0)
            result = model(ids[:, start:end], mask[:, :end], given, past_key_values=cache, use_cache=True)
            cache = result.past_key_values
