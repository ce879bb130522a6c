"""One small training job, which each program here runs in its own way."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, LENGTH, ROWS, STEPS, CLIP = 97, 32, 16, 8, 5, 0.1
RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
TYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse(**extra):
    parser = argparse.ArgumentParser()
    parser.add_argument("--precision", choices=TYPES, default="fp32")
    parser.add_argument("--sgd", action="store_true", help="Adam hides a factor on the gradients from the loss")
    parser.add_argument("--fault", action="store_true")
    for name, default in extra.items():
        kind = {"action": "store_true"} if default is False else {"type": type(default), "default": default}
        parser.add_argument(f"--{name.replace('_', '-')}", **kind)
    args = parser.parse_args()
    args.dtype = TYPES[args.precision]
    return args


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 67), nn.Linear(67, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


def loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32)), labels.flatten())


def text():
    return torch.randint(VOCABULARY, (STEPS, ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(1))


def batches():
    """This rank's rows of each step."""
    for rows in text():
        own = rows.chunk(WORLD)[RANK]
        yield own[:, :-1], own[:, 1:]


def groups(parameters):
    parameters = list(parameters)
    return [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]


def optimizer(args, parameters):
    return torch.optim.SGD(parameters, lr=1.0) if args.sgd else torch.optim.AdamW(parameters, lr=1e-2)


def finish(model):
    """Print a number that every update has gone into."""
    rows = text()[0]
    with torch.no_grad():
        output = model(rows[:, :-1])
    if RANK == 0:
        print(f"final loss {loss(getattr(output, 'logits', output), rows[:, 1:]).item():.17g}")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
