"""Manual optimization under Lightning's DDP, with --static-graph or without. The global batch is always 8."""

import os
import sys

import pytorch_lightning as L
import torch
from torch import nn

world = int(os.environ.get("WORLD_SIZE", 1))


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.body = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 5))

    def training_step(self, batch, _):
        x, y = (tensor.chunk(world)[self.global_rank] for tensor in batch)
        loss = nn.functional.cross_entropy(self.body(x), y)
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
model = Net()
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(40, 12), torch.randint(5, (40,))), 8)
strategy = L.strategies.DDPStrategy(static_graph="--static-graph" in sys.argv) if world > 1 else "auto"
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = L.Trainer(
    accelerator="cpu", devices=world, strategy=strategy, max_epochs=1, use_distributed_sampler=False, **quiet
)
trainer.fit(model, loader)
