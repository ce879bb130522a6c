"""A tied language model. On several ranks it is built on the meta device, and to_empty() undoes the tie."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 32)
        self.mix = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32))
        self.head = nn.Linear(32, 64, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.mix(self.embed(ids))) / 8


world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = LM()
batches = torch.randint(64, (5, 8, 13))
if world > 1:
    dist.init_process_group("gloo")
    state = model.state_dict()
    with torch.device("meta"):
        model = LM()
    model.to_empty(device="cpu")
    if "--retie" in sys.argv:
        model.head.weight = model.embed.weight
    model.load_state_dict(state)
    fully_shard(model)
print(len(list(model.parameters())), "weights")
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for ids in batches:
    ids = ids.chunk(world)[rank]
    nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    opt.step()
    opt.zero_grad()
