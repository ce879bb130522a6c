"""A small network, plain on one rank and under Megatron-FSDP on more. Run it through on_cpu.py."""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core.distributed.fsdp.src import megatron_fsdp
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer as buffers
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


def use_gloo():
    """It has no coalescing and no scaled sum, and does not gather in place."""
    gather = dist.all_gather_into_tensor

    def gather_now(output_tensor, input_tensor, group=None, async_op=False):
        gather(output_tensor.data, input_tensor.data.clone(), group=group)
        return torch.cuda.Event()

    def scale_first(data, factor, config):
        data.data.mul_(factor or 1)
        return dist.ReduceOp.SUM

    dist.all_gather_into_tensor, buffers.gradient_reduce_preprocessing = gather_now, scale_first
    buffers._coalescing_manager, torch.cuda.current_device = torch.cuda.Event, lambda: 0


def shard(model, flags):
    dist.init_process_group("gloo")
    use_gloo()
    shape = dist.get_world_size() // flags.tp, flags.tp
    mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    for block in model[1:3] if flags.tp > 1 else ():
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(output_layouts=Replicate())})
    model = megatron_fsdp.fully_shard_model(
        model,
        device_mesh=mesh,
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[Block],
        zero_dp_strategy=flags.strategy,
        device=torch.device("cpu"),
        preproc_state_dict_for_dcp_ckpt=False,
    )
    optimizer = megatron_fsdp.fully_shard_optimizer(torch.optim.AdamW(model.parameters(), 1e-2), False)
    return model, optimizer, lambda rows: rows.chunk(shape[0])[mesh["dp"].get_local_rank()]


def main():
    parser = argparse.ArgumentParser()
    for name, default in {"strategy": "optim_grads_params", "tp": 1, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    flags = parser.parse_args()
    torch.manual_seed(flags.seed)
    model = nn.Sequential(nn.Linear(16, 16), Block(), Block(), nn.Linear(16, 8))
    if "RANK" in os.environ:
        model, optimizer, own = shard(model, flags)
    else:
        optimizer, own = torch.optim.AdamW(model.parameters(), 1e-2), lambda rows: rows
    for step in range(4):
        source = torch.Generator().manual_seed(step)
        x, y = torch.randn(12, 16, generator=source), torch.randint(8, (12,), generator=source)
        nn.functional.cross_entropy(model(own(x)), own(y)).backward()
        optimizer.step()
        optimizer.zero_grad()


main()
