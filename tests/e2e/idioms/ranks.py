"""This process's place among the ranks, and sums over them."""

import os

import torch
import torch.distributed as dist

RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class Exchange(torch.autograd.Function):
    """Sums over the ranks in one direction."""

    @staticmethod
    def forward(ctx, x, forward):
        ctx.forward = forward
        return summed(x) if forward else x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return (gradient if ctx.forward else summed(gradient)), None


def summed(x):
    x = x.clone(memory_format=torch.contiguous_format)
    if WORLD > 1:
        dist.all_reduce(x)
    return x
