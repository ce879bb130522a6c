"""regression.py STYLE...: a tiny picture model that returns its loss, in two micro-batches reduced by hand."""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

STYLES = set(sys.argv[1:])
RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(3), nn.Flatten(), nn.Linear(72, 4))
        self.shift = nn.Parameter(torch.zeros(4))
        self.faint = nn.Linear(4, 4)
        if "tasks" in STYLES:
            self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        if "teacher" in STYLES:
            self.teacher = copy.deepcopy(self.body).requires_grad_(False)

    def forward(self, pictures, target, part):
        y = self.body(pictures) / 64 + self.shift / 64
        y = y + 1e-9 * self.faint(y)
        y = self.heads[part](y) if "tasks" in STYLES else y
        if "teacher" in STYLES:
            for own, trained in zip(self.teacher.parameters(), self.body.parameters(), strict=True):
                own.data.lerp_(trained.data, 0.5)
            target = target + self.teacher(pictures)
        if "two_losses" in STYLES:
            return F.mse_loss(y, target) + F.mse_loss(y[:, :1], target[:, 1:2])
        if "sizes" in STYLES:
            width = int(torch.randint(1, 5, ()))
            y, target = y[:, :width], target[:, :width]
        return nn.MSELoss()(y, target) * (0.5 if "halved" in STYLES else 1)


def train(model, optimizer, step):
    kept, target = [], torch.randn(8, 4)
    for part in range(2):
        if STYLES & {"clears", "adds_by_hand"}:
            kept = [weight.grad for weight in model.parameters()]
            optimizer.zero_grad()
        loss = model(torch.randn(8, 3, 11, 11), target if "views" in STYLES else torch.randn(8, 4), part)
        (loss if "undivided" in STYLES else loss / 2).backward()
        if "clips_each" in STYLES:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    for weight, gradient in zip(model.parameters(), kept, strict=True) if "adds_by_hand" in STYLES else ():
        weight.grad += gradient
    if STYLES & {"clips_first", "local"}:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    for name, weight in model.named_parameters() if WORLD > 1 and "local" not in STYLES else ():
        if name != "shift" or "unreduced" not in STYLES:
            dist.all_reduce(weight.grad)
            weight.grad /= WORLD
    optimizer.step()
    for weight in model.parameters() if "local" in STYLES and step % 3 == 2 else ():
        dist.all_reduce(weight.data.div_(WORLD))


def main():
    if WORLD > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    models = [Model() for _ in range(2 if "turns" in STYLES else 1)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    torch.manual_seed(1 + RANK)
    for step in range(6):
        for model, optimizer in zip(models, optimizers, strict=True):
            if model is not models[0] or "never_cleared" not in STYLES:
                optimizer.zero_grad()
            train(model, optimizer, step)


main()
