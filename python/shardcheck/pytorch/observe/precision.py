"""Works out the type that a pass computes in."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..adapters.base import Adapter
from ..model.structure import Node

FINE_TO_COARSE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def coarser(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return max(a, b, key=FINE_TO_COARSE.index) if b in FINE_TO_COARSE else a


def in_use(compute: torch.dtype, seen: torch.dtype, device: str) -> torch.dtype:
    """The coarsest of the two types and that of autocast, which leaves fp64 alone."""
    compute = coarser(compute, seen)
    if compute in (FINE_TO_COARSE[0], FINE_TO_COARSE[-1]):
        return compute
    return coarser(compute, compat.autocast_type(device) or compute)


def at_start(adapters: list[Adapter], root: Node, inputs: list[Tensor]) -> tuple[torch.dtype, str]:
    tensors = [parameter.values for parameter in root.all_parameters()] or inputs
    device = tensors[0].device.type if tensors else "cpu"
    types = [tensor.dtype for tensor in tensors if tensor.dtype in FINE_TO_COARSE] or [torch.get_default_dtype()]
    types += [dtype for adapter in adapters if (dtype := adapter.compute_type())]
    types += _decorated_types(vars(root.module).get("forward")) if root.module is not None else ()
    return in_use(FINE_TO_COARSE[0], functools.reduce(coarser, types), device), device


def uses_tf32(device: str, root: Node) -> bool:
    convolves = (isinstance(node.module, (compat.CONVOLUTION, nn.RNNBase)) for node in root.tree())
    return device == "cuda" and (compat.tf32_products() or (any(convolves) and compat.tf32_convolutions()))


def _decorated_types(forward: Any) -> Iterator[torch.dtype]:
    """Accelerate replaces a model's `forward` with one under autocast, which compiled code would hide."""
    while forward is not None:
        if inspect.isfunction(forward):
            for value in inspect.getclosurevars(forward).nonlocals.values():
                if compat.is_enabled_autocast(value):
                    yield value.fast_dtype
        forward = getattr(forward, "__wrapped__", None)
