"""A classifier under DeepSpeed's pipeline engine, with a stage on each rank. The global batch is always 16."""

import argparse

import deepspeed
import torch
from ds_ranks import start_ranks
from torch import nn

p = argparse.ArgumentParser()
p.add_argument("--accum", type=int, default=1)
p.add_argument("--clip", type=float, default=0.0)
a = p.parse_args()

world, _ = start_ranks()
torch.manual_seed(0)
layers = [nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32), nn.Linear(32, 8)]
size = 16 // a.accum
batches = zip(torch.randn(80, 16).split(size), torch.randint(8, (80,)).split(size), strict=True)
model = deepspeed.PipelineModule(layers, world, loss_fn=nn.functional.cross_entropy, partition_method="uniform")
config = {"train_batch_size": 16, "gradient_accumulation_steps": a.accum, "gradient_clipping": a.clip}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2), config=config)
for _ in range(5):
    print("loss", engine.train_batch(batches).item())
