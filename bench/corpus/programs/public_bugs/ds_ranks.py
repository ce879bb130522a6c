"""Starts DeepSpeed on the CPU, under torchrun or alone."""

import os

import deepspeed
import torch.distributed as dist

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo alone, so that nothing is compiled


def start_ranks():
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    os.environ.setdefault("LOCAL_RANK", "0")
    dist.init_process_group("gloo", **alone)
    deepspeed.init_distributed("gloo")
    return dist.get_world_size(), dist.get_rank()
