"""fp16 autocast with a loss scale. With --clip-first the gradients are clipped while they are still scaled."""

import sys

import torch
from torch import nn

half = "--fp16" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 8))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=half)
for x, y in zip(torch.randn(5, 16, 16), torch.randint(8, (5, 16)), strict=False):
    with torch.autocast("cpu", torch.float16, enabled=half):
        loss = nn.functional.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    if "--clip-first" in sys.argv:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.unscale_(opt)
    else:
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    print("applied norm", nn.utils.get_total_norm([w.grad for w in model.parameters()]).item())
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()
