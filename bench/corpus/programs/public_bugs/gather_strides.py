"""Context parallelism by torch.distributed.nn.all_gather. On gloo its backward scrambles a transposed gradient."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn

p = argparse.ArgumentParser()
p.add_argument("--contiguous", action="store_true", help="copy the gradient before it reaches the gather")
a = p.parse_args()
world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))


def gathered(part):
    whole = torch.cat(dist.nn.all_gather(part.contiguous()), 1) if world > 1 else part
    if a.contiguous:
        whole.register_hook(torch.Tensor.contiguous)
    return whole


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + self.out((q @ gathered(k).mT).softmax(-1) @ gathered(v))


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(30, 16), Attention(), Attention(), nn.Linear(16, 30))
if world > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
opt = torch.optim.AdamW(model.parameters(), 1e-3)
for batch in torch.randint(30, (5, 2, 3, 12)):
    tokens, labels = batch.chunk(world, 2)[rank]
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()).backward()
    opt.step()
    opt.zero_grad()
