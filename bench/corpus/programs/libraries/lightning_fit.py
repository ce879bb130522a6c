"""Lightning starts its own ranks: a transformer with dropout, validation first, clipping, a one-cycle schedule."""

import lightning as L
import torch
from common import BATCH, VOCAB, flags, sentences
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

args = flags(devices=1, in_order=False)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 32), nn.Linear(32, 5)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids)).mean(1))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)

    def validation_step(self, batch):
        self.log("valid", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 1e-2, total_steps=self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


L.seed_everything(0)
data = TensorDataset(torch.tensor(sentences(low=12, high=13)), torch.arange(64) % 5)
size = BATCH // args.devices // args.accum
trainer = L.Trainer(
    accelerator="cpu",
    devices=args.devices,
    max_epochs=1,
    accumulate_grad_batches=args.accum,
    gradient_clip_val=1.0,
    default_root_dir="run-output",
    enable_progress_bar=False,
    use_distributed_sampler=not args.in_order,
    precision="bf16-mixed" if args.bf16 else "32-true",
)
rows = range(trainer.global_rank, len(data), args.devices) if args.in_order else None
trainer.fit(Classifier(), DataLoader(data, size, shuffle=not rows, sampler=rows), DataLoader(data, size))
