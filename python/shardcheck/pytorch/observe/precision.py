"""Works out the type that a pass computes in."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..writer import LABELS

if TYPE_CHECKING:
    from ..model.structure import Node
    from ..session import Pass, Session

FINE_TO_COARSE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def coarser(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return max(a, b, key=FINE_TO_COARSE.index) if b in FINE_TO_COARSE else a


def autocast_type(device: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if enabled else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def at_start(session: Session, root: Node, inputs: list[Tensor]) -> tuple[torch.dtype, str]:
    tensors = [parameter.values for node in root.tree() for parameter in node.parameters.values()] or inputs
    device = tensors[0].device.type if tensors else "cpu"
    types = [tensor.dtype for tensor in tensors if tensor.dtype in FINE_TO_COARSE] or [torch.get_default_dtype()]
    types += [dtype for adapter in session.adapters if (dtype := adapter.compute_type())]
    types += _decorated_types(vars(root.module).get("forward")) if root.module is not None else ()
    compute = functools.reduce(coarser, types)
    if compute != torch.float64:
        compute = coarser(compute, autocast_type(device) or compute)
    return compute, device


def uses_tf32(device: str, root: Node) -> bool:
    if device != "cuda":
        return False
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # the old switch raises once the new one has been set
    if precision == "tf32" or (precision is None and matmul.allow_tf32):
        return True
    if not any(isinstance(node.module, (nn.modules.conv._ConvNd, nn.RNNBase)) for node in root.tree()):
        return False
    convolution = getattr(torch.backends.cudnn, "conv", None)
    return bool(convolution.fp32_precision == "tf32" if convolution else torch.backends.cudnn.allow_tf32)


def _decorated_types(forward: Any) -> Iterator[torch.dtype]:
    """Accelerate replaces a model's `forward` with one under autocast, which compiled code would hide."""
    while forward is not None:
        if inspect.isfunction(forward):
            for value in inspect.getclosurevars(forward).nonlocals.values():
                if isinstance(value, torch.autocast) and value._enabled:
                    yield value.fast_dtype
        forward = getattr(forward, "__wrapped__", None)


def observe(session: Session, current: Pass, output: Tensor) -> None:
    """A model may enter autocast, or cast, inside its own forward."""
    if current.compute == FINE_TO_COARSE[-1]:
        return
    compute = coarser(current.compute, output.dtype)
    if compute != torch.float64:
        compute = coarser(compute, autocast_type(output.device.type) or compute)
    if compute == current.compute or session.closing:
        return
    current.compute, current.to_nudge = compute, current.nudges
    if current.training:
        session.compute = coarser(session.compute, compute)
    if current.id >= 0:
        session.recorder.event("pass", current.event | {"compute": LABELS[compute]})
