"""A classifier under Lightning. The last step of an epoch is half full: step 5 with 36 rows, step 3 with 20."""

import argparse

import lightning as L
import torch
from torch import nn

p = argparse.ArgumentParser()
p.add_argument("--accum", type=int, default=1)
p.add_argument("--rows", type=int, default=36)
a = p.parse_args()


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 5))

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.body(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
model = Net()
data = torch.utils.data.TensorDataset(torch.randn(a.rows, 12), torch.randint(5, (a.rows,)))
L.Trainer(
    accelerator="cpu",
    max_epochs=2,
    accumulate_grad_batches=a.accum,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
).fit(model, torch.utils.data.DataLoader(data, batch_size=8 // a.accum))
