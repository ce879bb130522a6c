"""Saves whole.pt's tensors from four ranks, each cut in another way."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

dist.init_process_group("gloo")
mesh, whole = dist.device_mesh.init_device_mesh("cpu", (2, 2)), torch.load("whole.pt")
CUTS = [(Shard(0), Shard(0)), (Shard(-1), Replicate()), (Shard(0), Shard(-1)), (Shard(-1), Shard(-1))]
parts = {name: distribute_tensor(whole[name], mesh, CUTS[n % 4]) for n, name in enumerate(whole)}
dcp.save({"model": parts, "step": 7}, checkpoint_id="sharded")
