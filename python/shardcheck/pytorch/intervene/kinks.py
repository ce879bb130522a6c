"""In a twin, moves inputs of a ReLU that lie within rounding of zero to its other side.

One such input changes a gradient by far more than rounding does, and a twin that meets none would miss that.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import state
from ..patches import Function, argument, with_argument, wrap
from ..tensors import has_values, local

if TYPE_CHECKING:
    from ..session import Session

UNITS = 32  # of roundoff, times the tensor's root mean square
FINE = (torch.float32, torch.float64)


def install() -> None:
    for owner in (torch, Tensor):  # F.relu calls these
        wrap(owner, "relu", functools.partial(_kink, False))
        wrap(owner, "relu_", functools.partial(_kink, True))
    wrap(nn.functional, "relu_", functools.partial(_kink, True))
    wrap(nn.functional, "leaky_relu_", functools.partial(_kink, True))
    wrap(nn.functional, "leaky_relu", functools.partial(_kink, False))


def _kink(in_place: bool, original: Function, *args: Any, **kwargs: Any) -> Any:
    tensor = argument(args, kwargs, 0, "input")
    if state.active() and isinstance(tensor, Tensor) and tensor.dtype in FINE:
        flipped = _flip(tensor, in_place or bool(argument(args, kwargs, 2, "inplace")))
        if flipped is not None:
            args, kwargs = with_argument(args, kwargs, 0, "input", flipped)
    return original(*args, **kwargs)


@state.guarded
def _flip(session: Session, tensor: Tensor, in_place: bool) -> Tensor | None:
    if session.latest is None or session.latest.compute not in FINE or not has_values(tensor):
        return None
    values = local(tensor)
    near = values.abs() < UNITS * torch.finfo(values.dtype).eps / 2 * values.square().mean().sqrt()
    if not bool((near & (values != 0)).any()):
        return None
    flipped = tensor if in_place else tensor.clone()
    local(flipped).copy_(torch.where(near, -values, values))
    return flipped
