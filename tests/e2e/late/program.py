"""A small job whose faults begin at `--at`. The last rank prints a hash of its final weights."""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

flags = argparse.ArgumentParser()
flags.add_argument("--layout", default="by-hand", choices=["by-hand", "ddp", "dtensor", "late-gather", "apart"])
flags.add_argument("--fault", choices=["not-synced", "schedule", "epoch", "one-bit", "rescales"])
flags.add_argument("--at", type=int, default=20)
flags.add_argument("--steps", type=int, default=24)
flags.add_argument("--seed", type=int, default=0)
flags.add_argument("--average-every", type=int, default=0)
flags.add_argument("--balance", type=float, default=0, help="the rate of a buffer that is added to the outputs")
flags.add_argument("--by-tensor", action="store_true", help="call one optimizer several times in a step")
flags.add_argument("--closure", action="store_true")
args = flags.parse_args()

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(args.seed)
net = model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 16))
if args.balance:
    net.register_buffer("balance", torch.zeros(16))
    net[3].register_forward_hook(lambda _module, _inputs, output: output + net.balance.add_(args.balance))
if args.layout == "ddp":
    model = nn.parallel.DistributedDataParallel(net)
if args.layout == "dtensor":
    net.extra = nn.Parameter(distribute_tensor(torch.ones(16), init_device_mesh("cpu", (world,)), [Replicate()]))
if args.layout == "apart":
    net.idle = nn.Parameter(torch.randn(64))  # an expert that gets no tokens at first, and only decays
weights = [p for name, p in net.named_parameters() if name != "extra"]
optimizers = [
    torch.optim.AdamW([p for p in weights if p.dim() == 2], lr=0.01),
    torch.optim.SGD([p for p in weights if p.dim() == 1], lr=0.05, momentum=0.9, weight_decay=0.1),
]


def broken(fault, step):
    return args.fault == fault and step >= args.at


def batch(step):
    epoch = 1000 * broken("epoch", step)
    rows = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(step + epoch))
    return rows[0].chunk(world)[rank], rows[1].chunk(world)[rank]


def average(tensors):
    for tensor in tensors if world > 1 else ():
        dist.all_reduce(tensor)
        tensor /= world


def gradients(step):
    if args.layout == "late-gather":
        for parameter in weights:
            dist.broadcast(parameter.data, 0)
    inputs, targets = batch(step)
    net.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    if args.layout == "apart":
        loss = loss + net.idle.sum() * rank * (step >= args.at)
    loss.backward()
    if args.layout not in ("ddp", "apart"):
        average(p.grad for p in weights if not (broken("not-synced", step) and p is net[3].weight))
    return loss


for step in range(1, args.steps + 1):
    optimizers[0].param_groups[0]["lr"] = (0.02 if broken("schedule", step) else 0.01) / step**0.5
    if args.closure:
        optimizers[0].step(lambda step=step: gradients(step))
    elif args.by_tensor:
        gradients(step)
        group = optimizers[0].param_groups[0]
        matrices = group["params"]
        for matrix in matrices:
            group["params"] = [matrix]
            optimizers[0].step()
        group["params"] = matrices
    else:
        gradients(step)
        optimizers[0].step()
    if args.layout != "late-gather" or rank == 0:  # the others get its result before their next forward
        optimizers[1].step()
    if args.fault == "one-bit" and step == args.at and rank == 1:
        target = net.extra.to_local() if args.layout == "dtensor" else net[0].weight
        target.data.view(-1).view(torch.int32)[5] ^= 1 << 12
    if args.fault == "rescales" and step == args.at:
        net[0].weight.data *= 1.01
    if args.average_every and step % args.average_every == 0:
        average(p.data for p in weights)
if rank == world - 1:
    print("weights", hashlib.sha256(repr([p.tolist() for p in weights]).encode()).hexdigest(), flush=True)
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
