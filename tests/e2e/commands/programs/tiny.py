"""A small data-parallel program. `--before`, `--each` and `--after` are Python code, run around its steps."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # if imported later, its default arguments keep gloo's threads alive
from torch import nn

flags = argparse.ArgumentParser()
flags.add_argument("--steps", type=int, default=6)
for name in ("--before", "--each", "--after"):
    flags.add_argument(name, default="")
args = flags.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.Generator().manual_seed(1)
exec(args.before)
for step in range(1, args.steps + 1):  # noqa: B007
    inputs, labels = (torch.randn(8, width, generator=data).chunk(world)[rank] for width in (8, 4))
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), labels).backward()
    for parameter in model.parameters() if world > 1 else ():
        dist.all_reduce(parameter.grad)
        parameter.grad /= world
    optimizer.step()
    exec(args.each)
exec(args.after)
if dist.is_initialized():  # or gloo's threads may abort the exit
    dist.destroy_process_group()
