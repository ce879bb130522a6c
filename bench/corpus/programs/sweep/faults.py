"""Faults that fit any architecture. One with @NAME acts on that module or weight; sweep.py holds the loop's own."""

import torch
from torch import nn


def with_gradient_times(x, factor):
    return x.detach() + factor * (x - x.detach())


# Each takes a module, its own forward and its input.
IN_A_MODULE = {
    "output_scaled": lambda module, forward, x: forward(x) * 1.25,
    "bias_twice": lambda module, forward, x: forward(x) + module.bias,
    "off_by_one": lambda module, forward, x: forward(x).roll(1, -2),
    "halves_swapped": lambda module, forward, x: forward(x.roll(x.shape[-1] // 2, -1)),
    "input_detached": lambda module, forward, x: forward(with_gradient_times(x, 0)),
    "input_grad_doubled": lambda module, forward, x: forward(with_gradient_times(x, 2)),
}


def plant(model, fault):
    kind, _, name = fault.partition("@")
    if kind in IN_A_MODULE:
        module = model.get_submodule(name)
        forward = module.forward
        module.forward = lambda x: IN_A_MODULE[kind](module, forward, x)
    elif kind == "grad_halved":
        model.get_parameter(name).register_hook(lambda gradient: gradient / 2)
    elif kind == "not_reduced":
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [name])


def trained(model, fault, rank):
    return [weight for name, weight in model.named_parameters() if rank == 0 or fault != f"stale@{name}"]


def shards(model):
    """This rank's parts of the weights, as plain tensors with their gradients."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.grad is not None:
                shard = weight.to_local().detach()
                shard.grad = weight.grad.to_local()
                yield shard


def clear(model, fault):
    for name, weight in model.named_parameters():
        if fault != f"never_cleared@{name}":
            weight.grad = None
