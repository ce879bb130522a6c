"""The training loop, with accumulation, data parallelism and clipping written by hand. Programs override parts."""

import contextlib
import json
import math
from pathlib import Path

import groups
import optimizers
import torch
import torch.nn.functional as F
from batches import IGNORED
from faults import planted
from groups import is_shard, replicas, tp, world
from optimizers import FlatShard, flatten, unflatten
from options import autocast, widen


def prepare(args, model):
    for name, parameter in model.named_parameters():
        if args.freeze and args.freeze in name:
            parameter.requires_grad_(False)
    return model.to(args.dtype)


def cross_entropy(logits, labels):
    return F.cross_entropy(widen(logits).flatten(0, 1), labels.flatten(), ignore_index=IGNORED, reduction="sum")


class Trainer:
    def __init__(self, args, model):
        self.args, self.model = args, model
        self.step_number = 0
        self.previous_bucket = None
        self.shards = []
        if args.infer:
            return
        decay_groups = optimizers.decay_groups(args, model)
        self.parameters = [p for group in decay_groups for p in group["params"]]
        if args.zero == "flat":
            dtype = torch.promote_types(args.dtype, torch.float32) if args.master_weights else args.dtype
            for group in decay_groups:
                self.shards.append(FlatShard(group["params"], self.copies, dtype))
                group["params"] = [self.shards[-1].parameter]
        self.stepped = [p for group in decay_groups for p in group["params"]]
        self.optimizers = optimizers.build(args, decay_groups)
        self.schedules = [torch.optim.lr_scheduler.LambdaLR(o, self.lr_factor) for o in self.optimizers]
        self.scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=args.scale_loss or args.precision == "fp16")
        self.scaler.scale(torch.zeros(()))  # creates the scale on pipeline stages that never see a loss

    def lr_factor(self, steps_done):
        return min(1.0, steps_done / self.args.warmup) if self.args.warmup else 1.0

    def summed_loss(self, inputs, labels):
        return cross_entropy(self.model(inputs), labels)

    def loss(self, inputs, labels, divisor):
        with autocast(self.args):
            return self.summed_loss(inputs, labels) / divisor

    def micro_batches(self, inputs, labels):
        """Each with the divisor that makes the losses, summed over them and averaged over ranks, a mean per label."""
        count = self.args.micro_batches
        divisor = replicas.sum((labels != IGNORED).sum()).item() / replicas.size
        if planted("loss_not_divided"):
            divisor /= count
        for some_inputs, some_labels in zip(inputs.tensor_split(count), labels.tensor_split(count), strict=True):
            if planted("mean_of_means"):
                divisor = (some_labels != IGNORED).sum().item() * count
            yield some_inputs, some_labels, divisor

    def accumulating(self, index):
        return contextlib.nullcontext()

    def forward_backward(self, inputs, labels):
        total = 0.0
        for index, micro_batch in enumerate(self.micro_batches(inputs, labels)):
            if planted("accumulation_lost"):
                self.model.zero_grad()
            with self.accumulating(index):
                loss = self.loss(*micro_batch)
                self.scaler.scale(loss).backward()
            total += loss.item()
        return total

    def average(self, parameters, group, divisor):
        gradients = [p.grad for p in parameters]
        bucket = group.sum(flatten(gradients)) / divisor
        if planted("buffer_race") and self.step_number == 2:
            raced = slice(len(bucket) // 3, len(bucket) // 2)
            bucket[raced] = self.previous_bucket[raced]
        self.previous_bucket = bucket
        unflatten(bucket, gradients)

    def reduce_gradients(self):
        for shard in self.shards:
            shard.reduce_gradient()
        if replicas.size > 1 and not self.shards and not planted("dp_grad_not_synced"):
            self.average(self.parameters, replicas, 1 if planted("grad_wrong_divisor") else replicas.size)

    def copies(self, parameter):
        """How many ranks hold this parameter's values."""
        if is_shard(parameter) or planted("grad_norm_counts_replicas"):
            return replicas.size
        return replicas.size * tp.size

    def gradient_norm(self):
        copies = [shard.copies for shard in self.shards] or [self.copies(p) for p in self.stepped]
        gradients = [p.grad if self.args.coarse_norm else widen(p.grad) for p in self.stepped]
        square = sum((g.square() / n).sum() for g, n in zip(gradients, copies, strict=True))
        return (square if planted("grad_norm_partial") else world.sum(square)).sqrt().item()

    def clip(self):
        norm = self.gradient_norm()
        factor = self.args.clip / (norm + 1e-6)  # as torch.nn.utils.clip_grad_norm_ has it
        if self.args.clip and factor < 1:
            for parameter in self.stepped:
                if not (planted("clip_on_one_rank") and tp.rank > 0 and not is_shard(parameter)):
                    parameter.grad.mul_(factor)
        return norm

    def unscale(self):
        """Every rank must skip the step if any overflowed, and a GradScaler looks only at its own."""
        first = optimizers.local(self.stepped[0].grad).view(-1)
        if self.step_number == self.args.overflow_step and tp.rank == tp.size - 1:
            first[0] = math.inf
        overflows = sum((~optimizers.local(p.grad).isfinite()).sum() for p in self.stepped)
        if not planted("overflow_skip_not_shared") and world.sum(overflows) > 0:
            first[0] = math.inf
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)

    def update(self):
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            self.scaler.step(optimizer)
            for _ in range(world.size if self.args.schedule_per_process else 1):
                schedule.step()
        self.scaler.update()
        for shard in self.shards:
            shard.gather_weights(stale=planted("stale_params") and shard is self.shards[0])

    def step(self, inputs, labels):
        self.step_number += 1
        loss = self.forward_backward(inputs, labels)
        self.reduce_gradients()
        if self.scaler.is_enabled():
            self.unscale()
        norm = self.clip()
        self.update()
        if not planted("accumulation_lost:never_cleared"):
            self.model.zero_grad()
        return loss, norm

    @torch.no_grad()
    def evaluate(self, inputs, labels):
        self.model.eval()
        loss = sum(self.loss(*micro_batch).item() for micro_batch in self.micro_batches(inputs, labels))
        self.model.train()
        return loss, 0.0

    def first_pass(self, inputs, labels):
        if self.args.first == "eval":
            self.evaluate(inputs.flip(1), labels)
        elif self.args.first == "warm-up":
            self.forward_backward(torch.zeros_like(inputs), labels)
            self.model.zero_grad()

    def run(self, batches):
        results = []
        for number, batch in enumerate(batches, 1):
            if number == 1:
                self.first_pass(*batch)
            own_loss, norm = self.evaluate(*batch) if self.args.infer else self.step(*batch)
            share = torch.tensor(own_loss / replicas.size, dtype=torch.float64)
            loss = replicas.sum(share).item()
            results.append({"loss": loss, "grad_norm": norm})
            if world.rank == world.size - 1:
                logged = share.item() if self.args.log_local_loss else loss
                print(f"step {number} | loss {logged:.6f} | grad_norm {norm:.6f}", flush=True)
        if self.args.results and world.rank == world.size - 1:
            Path(self.args.results).write_text(json.dumps(results))
        groups.leave()
