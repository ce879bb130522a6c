"""Accelerate with a linear decay that is sized in optimizer steps. The global batch is always 8."""

import sys

import torch
from accelerate import Accelerator
from torch import nn

torch.manual_seed(0)
acc = Accelerator(cpu=True, step_scheduler_with_optimizer="--steps-once" not in sys.argv)
model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 4))
data = torch.utils.data.TensorDataset(torch.randn(80, 12), torch.randn(80, 4))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, opt, loader, schedule = acc.prepare(
    model,
    opt,
    torch.utils.data.DataLoader(data, batch_size=8 // acc.num_processes),
    torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.0, total_iters=10),
)
for x, y in loader:
    acc.backward(nn.functional.mse_loss(model(x), y))
    opt.step()
    schedule.step()
    opt.zero_grad()
    acc.print(schedule.get_last_lr())
