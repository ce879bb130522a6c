"""A job that saves and resumes. `--lose` leaves one part of its state behind. It prints its weights' digest."""

import argparse
import copy
import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
for name in ("stop", "save", "rebuild", "reload", "crash"):
    parser.add_argument(f"--{name}", type=int, default=0)
for name in ("resume", "dropout", "norm", "scaler", "masters", "average", "constant"):
    parser.add_argument(f"--{name}", action="store_true")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--layout", choices=["ddp", "fsdp", "tp"], default="ddp")
parser.add_argument("--dcp", action="store_true")
parser.add_argument("--lose", default="")
args = parser.parse_args()
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SPLIT = {"up.weight": 0, "up.bias": 0, "down.weight": 1} if args.layout == "tp" else {}
if WORLD > 1:
    dist.init_process_group("gloo")


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(_, gradient):
        return gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(8, 32), nn.Linear(32, 16, bias=False), nn.Linear(16, 4)
        self.norm = nn.BatchNorm1d(16) if args.norm else nn.LayerNorm(16)
        self.drop = nn.Dropout(0.2 * args.dropout)

    def forward(self, x):
        hidden = self.down(self.up(x).tanh())
        return self.head(self.drop(self.norm(Reduce.apply(hidden) if SPLIT else hidden)))


def own_part(name, tensor, rank=RANK):
    return tensor.chunk(WORLD, SPLIT[name])[rank].clone() if name in SPLIT and tensor.dim() else tensor


class Job:
    def __init__(self):
        self.model = self.called = Model().to(torch.bfloat16 if args.masters else torch.float32)
        for name, weight in self.model.named_parameters():
            weight.data = own_part(name, weight.data)
        self.average = copy.deepcopy(self.model).requires_grad_(False) if args.average else None
        if WORLD > 1 and args.layout == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model, mesh=dist.device_mesh.init_device_mesh("cpu", (WORLD,)))
        elif WORLD > 1 and args.layout == "ddp":
            self.called = nn.parallel.DistributedDataParallel(self.model)
        self.weights = list(self.model.parameters())
        self.masters = [weight.detach().float().requires_grad_() for weight in self.weights if args.masters]
        self.make_optimizer()

    def make_optimizer(self):
        self.optimizer = torch.optim.AdamW(self.masters or self.weights, 1e-2)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda at: 1 if args.constant else 0.9**at)
        self.scaler = torch.amp.GradScaler("cpu", 256, growth_interval=2, enabled=args.scaler)
        self.step = 0

    def train(self):
        batch = torch.randn(8, 12, generator=torch.Generator().manual_seed(self.step)).to(self.weights[0].dtype)
        rows = batch if SPLIT else batch.chunk(WORLD)[RANK]
        self.scaler.scale(nn.functional.mse_loss(self.called(rows[:, :8]), rows[:, 8:])).backward()
        for master, weight in zip(self.masters, self.weights, strict=False):
            master.grad = weight.grad.float()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        self.model.zero_grad()
        for master, weight in zip(self.masters, self.weights, strict=False):
            weight.data.copy_(master)
        for mean, weight in zip(self.average.parameters() if self.average else (), self.weights, strict=False):
            mean.lerp_(weight.detach(), 0.1)
        self.step += 1

    def state(self):
        parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule, "scaler": self.scaler}
        state = {name: part.state_dict() for name, part in (parts | {"average": self.average}).items() if part}
        if args.dcp:
            from torch.distributed.checkpoint.state_dict import get_state_dict

            state["model"], state["optimizer"] = get_state_dict(self.called, self.optimizer)
        return state | {"masters": [m.data for m in self.masters], "step": self.step, "random": torch.get_rng_state()}

    def save(self):
        state = self.state()
        if args.dcp:
            import torch.distributed.checkpoint as dcp

            dcp.save(state, checkpoint_id="saved")
        elif RANK == 0:
            torch.save(state, "saved.tmp")
            os.replace("saved.tmp", "saved.pt")

    def read(self):
        if args.dcp:
            import torch.distributed.checkpoint as dcp

            dcp.load(state := self.state(), checkpoint_id="saved")
            return state
        state = torch.load("saved.pt")
        for (name, _), moments in zip(self.model.named_parameters(), state["optimizer"]["state"].values(), strict=True):
            state["model"][name] = own_part(name, state["model"][name])
            moments.update({k: own_part(name, v, 0 if args.lose == "shards" else RANK) for k, v in moments.items()})
        return state

    def load(self):
        state, fresh = self.read(), copy.deepcopy(self.state()) if args.lose else {}
        for moments in state["optimizer"]["state"].values():
            if args.lose == "count":
                moments["step"] += 1
            for key in ("exp_avg", "exp_avg_sq") if args.lose in ("moments", "bits") else ():
                moments[key] = moments[key].bfloat16().float() * (args.lose == "bits")
        for name in {"weight": ["head.weight"], "buffer": ["norm.running_mean"]}.get(args.lose, []):
            state["model"][name] = fresh["model"][name]
        if args.lose in fresh:
            state[args.lose] = fresh[args.lose]
        if args.dcp:
            from torch.distributed.checkpoint.state_dict import set_state_dict

            parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            set_state_dict(self.called, self.optimizer, **parts)
        else:
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
        self.schedule.load_state_dict(state["schedule"])
        self.scaler.load_state_dict(state["scaler"])
        if self.average:
            self.average.load_state_dict(state["average"])
        for master, saved, weight in zip(self.masters, state["masters"], self.weights, strict=False):
            master.data.copy_(weight if args.lose == "masters" else saved)
        self.step = state["step"] - (args.lose == "batch")
        torch.set_rng_state(state["random"])


torch.manual_seed(0)
job = Job()
if args.resume:
    job.load()
while job.step < (args.stop or args.steps):
    job.train()
    if job.step in (args.stop, args.save, args.rebuild, args.reload, args.crash):
        job.save()
    if job.step == args.crash:
        sys.exit("preempted")
    if job.step == args.reload:
        args.reload = 0
        job.make_optimizer()
        job.load()
    if job.step == args.rebuild:
        args.rebuild, job = 0, Job()
        job.load()
print(hashlib.sha256(repr([weight.data for weight in job.weights]).encode()).hexdigest())
