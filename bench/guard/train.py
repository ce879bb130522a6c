"""A data-parallel job that saves over `run/last.pt` at each step, for slurm.py and gpu.py."""

import argparse
import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

flags = argparse.ArgumentParser()
flags.add_argument("--steps", type=int, default=10**6)
flags.add_argument("--device", default="cpu")
flags.add_argument("--compile", action="store_true")
flags.add_argument("--await-signal", help="after the steps, wait for this signal and save slowly")
args = flags.parse_args()

rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
world = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_STEP_NUM_TASKS", 1)))
on_gpu = args.device == "cuda"
if on_gpu and torch.cuda.device_count() < world:  # NCCL lets ranks share a GPU only across "hosts"
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
if on_gpu:
    torch.cuda.set_device(rank % torch.cuda.device_count())
if world > 1:
    dist.init_process_group("nccl" if on_gpu else "gloo", rank=rank, world_size=world)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(args.device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 4))
loader = torch.utils.data.DataLoader(rows, 8, num_workers=int(on_gpu), pin_memory=on_gpu)
wrapped = nn.parallel.DistributedDataParallel(model) if world > 1 else model
if args.compile:
    assert torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=args.device)).sum() == 8


def batches():
    while True:
        yield from loader


for _, batch in zip(range(args.steps), batches(), strict=False):
    inputs, labels = (part.chunk(world)[rank].to(args.device) for part in batch)
    optimizer.zero_grad()
    nn.functional.mse_loss(wrapped(inputs), labels).backward()
    optimizer.step()
    if rank == 0:
        torch.save(model.state_dict(), "run/last.pt")
        subprocess.run(["cp", "run/last.pt", "run/best.pt"], check=True)
    if world > 1:
        dist.barrier()
    torch.load("run/best.pt")  # the user's is no checkpoint, so every rank must see rank 0's
    if world > 1:
        dist.barrier()

if args.await_signal:
    got = []
    signal.signal(signal.Signals[args.await_signal], lambda *_: got.append(1))
    open(f"ready{rank}", "w").close()
    while not got:
        time.sleep(0.05)
    time.sleep(5)
    with open(f"saved{rank}", "w") as file:
        file.write(str(len(got)))
    sys.exit(0)
