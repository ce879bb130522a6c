"""The usual loader: shuffle=True on one process, DistributedSampler on several. An epoch has two steps."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

world = int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 5))
data = TensorDataset(torch.randn(16, 12), torch.randint(5, (16,)))
sampler = None
if world > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler, shuffle=sampler is None)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
last_batches = set()
for epoch in range(3):
    if sampler and "--set-epoch" in sys.argv:
        sampler.set_epoch(epoch)
    for x, y in loader:
        nn.functional.cross_entropy(model(x), y).backward()
        opt.step()
        opt.zero_grad()
    last_batches.add(x.numpy().tobytes())
print("distinct ends of an epoch", len(last_batches))
