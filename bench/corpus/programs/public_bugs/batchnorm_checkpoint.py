"""A small convolutional net. Checkpointing runs its batch norm twice a step."""

import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU())
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = checkpoint(self.block, x, use_reentrant=False) if "--checkpoint" in sys.argv else self.block(x)
        return self.head(x.mean((2, 3)))


torch.manual_seed(0)
model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for x, y in zip(torch.randn(5, 8, 3, 8, 8) + 1, torch.randint(5, (5, 8)), strict=False):
    nn.functional.cross_entropy(model(x), y).backward()
    opt.step()
    opt.zero_grad()
    print("running mean", model.block[1].running_mean.norm().item())
