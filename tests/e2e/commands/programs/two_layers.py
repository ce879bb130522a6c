"""Two layers, split over the ranks by hand. `test_api.py` works out the same tensors in NumPy."""

import os

import torch
import torch.distributed as dist
from torch import nn

import shardcheck

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")


class Net(nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16 // world, bias=False), nn.Linear(16 // world, 8, bias=False)
        self.up.weight.data, self.down.weight.data = up[rank::world].clone(), down[:, rank::world].clone()

    def forward(self, x):
        y = self.down(shardcheck.tap("squashed", self.up(x).tanh())).clone()
        if world > 1:
            dist.all_reduce(y.data)
        return y


start = torch.load("start.pt")
model = Net(start["up"], start["down"])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(start["x"]).square().sum().backward()
optimizer.step()
