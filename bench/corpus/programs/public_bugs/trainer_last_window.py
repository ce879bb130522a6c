"""A regression model under the Trainer. With 20 rows, the third step of an epoch is half full."""

import argparse

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

p = argparse.ArgumentParser()
p.add_argument("--accum", type=int, default=1)
p.add_argument("--rows", type=int, default=20)
a = p.parse_args()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.body(x), labels)}


torch.manual_seed(0)
model = Net()
rows = [{"x": torch.randn(12), "labels": 3 * torch.randn(4)} for _ in range(a.rows)]
args = TrainingArguments(
    "out",
    per_device_train_batch_size=8 // a.accum,
    gradient_accumulation_steps=a.accum,
    num_train_epochs=2,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
Trainer(model=model, args=args, train_dataset=rows).train()
