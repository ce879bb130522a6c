"""A healthy net with a depthwise convolution, in the default memory format or in channels_last."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
)
if "--channels-last" in sys.argv:
    model.to(memory_format=torch.channels_last)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in zip(torch.randn(5, 8, 3, 8, 8), torch.randint(5, (5, 8)), strict=False):
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    opt.step()
    opt.zero_grad()
print(loss.item())
