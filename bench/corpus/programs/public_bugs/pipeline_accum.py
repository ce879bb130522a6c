"""torch.distributed.pipelining with its default `scale_grads`, which rescales what earlier calls have accumulated."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

p = argparse.ArgumentParser()
p.add_argument("--accum", type=int, default=1)
a = p.parse_args()

world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(2)))
xs, ys = torch.randn(5, 16, 16), torch.randint(16, (5, 16))


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits, labels) / a.accum


if world > 1:
    dist.init_process_group("gloo")
    model = model[rank]
    schedule = Schedule1F1B(PipelineStage(model, rank, world, torch.device("cpu")), 2, loss_of)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for rows, labels in zip(xs, ys, strict=True):
    for x, y in zip(rows.chunk(a.accum), labels.chunk(a.accum), strict=True):
        if world == 1:
            loss_of(model(x), y).backward()
        elif rank == 0:
            schedule.step(x)
        else:
            schedule.step(target=y)
    opt.step()
    opt.zero_grad()
