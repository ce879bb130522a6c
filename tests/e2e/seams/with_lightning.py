"""Lightning saves at `--stop` and resumes, in a new process or with `--again` in this one. An epoch has two steps."""

import argparse
import hashlib

import lightning
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stop", type=int, default=0)
parser.add_argument("--lose", default="")
for name in ("resume", "again"):
    parser.add_argument(f"--{name}", action="store_true")
args = parser.parse_args()
lightning.seed_everything(0)
DATA = torch.utils.data.TensorDataset(torch.randn(16, 8), torch.randn(16, 4))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_load_checkpoint(self, checkpoint):
        if args.lose == "moments":
            checkpoint["optimizer_states"][0]["state"] = {}
        if args.lose == "schedule":
            checkpoint["lr_schedulers"] = []


def fit(steps, checkpoint):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
    end = {"max_steps": steps} if steps % 2 else {"max_epochs": steps // 2}
    model, trainer = Model(), lightning.Trainer(accelerator="cpu", **end, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(DATA, 8), ckpt_path=checkpoint)
    trainer.save_checkpoint("saved.ckpt")
    print(hashlib.sha256(repr([weight.tolist() for weight in model.parameters()]).encode()).hexdigest())


fit(args.stop or 6, "saved.ckpt" if args.resume else None)
if args.again:
    fit(6, "saved.ckpt")
