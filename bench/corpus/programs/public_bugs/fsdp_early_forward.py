"""FSDP2. With --probe a forward pass runs between fully_shard and the making of the optimizer."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 32), nn.Sequential(nn.GELU(), nn.Linear(32, 32), nn.GELU()), nn.Linear(32, 6))
xs, ys = torch.randn(5, 8, 12), torch.randint(6, (5, 8))
if world > 1:
    dist.init_process_group("gloo")
    fully_shard(model[1])
    fully_shard(model)
if "--probe" in sys.argv:
    print("output shape", model(xs[0].chunk(world)[rank]).shape)
opt = torch.optim.SGD(model.parameters(), lr=0.5)
for x, y in zip(xs, ys, strict=False):
    loss = nn.functional.cross_entropy(model(x.chunk(world)[rank]), y.chunk(world)[rank])
    loss.backward()
    print(sum(w.grad is not None for w in opt.param_groups[0]["params"]), "of the optimizer's weights have a gradient")
    opt.step()
    opt.zero_grad()
