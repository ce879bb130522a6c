"""Accelerate's accumulate(), with the gradients cleared first or clipped on every micro-batch."""

import argparse

import torch
from accelerate import Accelerator
from torch import nn

p = argparse.ArgumentParser()
p.add_argument("--accum", type=int, default=1)
p.add_argument("--zero-first", action="store_true")
p.add_argument("--clip-always", action="store_true")
a = p.parse_args()

torch.manual_seed(0)
acc = Accelerator(cpu=True, gradient_accumulation_steps=a.accum)
model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 4))
data = torch.utils.data.TensorDataset(torch.randn(40, 12), 8 * torch.randn(40, 4))
model, opt, loader = acc.prepare(
    model, torch.optim.AdamW(model.parameters(), lr=1e-2), torch.utils.data.DataLoader(data, batch_size=8 // a.accum)
)
for x, y in loader:
    with acc.accumulate(model):
        if a.zero_first:
            opt.zero_grad()
        acc.backward(nn.functional.mse_loss(model(x), y))
        if a.clip_always or acc.sync_gradients:
            acc.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        if not a.zero_first:
            opt.zero_grad()
print("first weight", model[0].weight.norm().item())
