"""Two towers under open_clip's ClipLoss, which gathers the other ranks' features. The global batch is always 8."""

import os
import sys

import of_timm  # noqa: F401 (it lets torchvision import)
import torch
from open_clip.loss import ClipLoss
from torch import nn


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = (nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(2))
        self.logit_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, texts):
        normalize = nn.functional.normalize
        return normalize(self.image(images)), normalize(self.text(texts)), self.logit_scale.exp()


world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model, pairs = Towers(), torch.randn(5, 2, 8, 12)
if world > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
loss = ClipLoss("--local-loss" in sys.argv, "--gather-with-grad" in sys.argv, rank=rank, world_size=world)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for pair in pairs:
    loss(*model(*pair.chunk(world, 1)[rank])).backward()
    opt.step()
    opt.zero_grad()
