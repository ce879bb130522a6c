"""A job of 36 samples in steps of 8, so the fifth step is half full and ends the epoch. It evaluates twice."""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

flags = argparse.ArgumentParser()
flags.add_argument("--loop", default="plain", choices=["plain", "ahead", "stream", "by-hand", "endless"])
flags.add_argument("--sampler", default="in-order", choices=["in-order", "random", "distributed", "no-set-epoch"])
flags.add_argument("--fault", choices=["short-step"])
flags.add_argument("--accum", type=int, default=1)
flags.add_argument("--epochs", type=int, default=2)
flags.add_argument("--workers", type=int, default=0)
args = flags.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
net = model = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 5))
if world > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
samples = data.TensorDataset(torch.randn(36, 12), torch.randint(5, (36,)))
size = 8 // world // args.accum


class Stream(data.IterableDataset):
    def __iter__(self):
        return (samples[index] for index in range(len(samples)))


sampler = data.DistributedSampler(samples, world, rank, shuffle=args.sampler != "in-order")
loader = data.DataLoader(
    samples,
    size,
    sampler=data.RandomSampler(samples) if args.sampler == "random" else sampler,
    num_workers=args.workers,
    persistent_workers=args.workers > 0,
)


def batches():
    if args.loop == "stream":
        yield from data.DataLoader(Stream(), size)
    elif args.loop == "ahead":  # as Accelerate does
        yield from (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))
    elif args.loop == "plain":
        yield from loader
    else:
        yield from (samples[at : at + size] for at in range(0, len(samples), size))


def train():
    source = batches()
    for step in itertools.count(1):
        if not (window := list(itertools.islice(source, args.accum))):
            return
        for x, y in window:
            loss = nn.functional.cross_entropy(model(x), y)
            (loss / (args.accum if args.fault else len(window))).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item())
        if step in (2, 4) and args.loop in ("plain", "ahead"):
            with torch.no_grad():
                print([net(x).sum().item() for x, _ in data.DataLoader(samples, 18)])


if args.loop == "endless":
    while True:
        train()
for epoch in range(args.epochs):
    if args.sampler == "distributed":
        sampler.set_epoch(epoch)
    train()
loader = None  # which ends its workers
