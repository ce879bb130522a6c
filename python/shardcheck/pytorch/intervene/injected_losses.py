"""Scales auxiliary losses that enter during backward, as the loss itself was scaled.

A router's balance loss is often attached by a function that passes an activation through, and in its backward gives
the auxiliary loss a constant gradient. That gradient does not come from the loss, so it would miss our factor.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import state
from ..patches import Function, wrap
from ..tensors import local


def install() -> None:
    wrap(BackwardCFunction, "apply", _backward)


def _backward(original: Function, node: Any, *received: Any) -> Any:
    sent = original(node, *received)
    session = state.active()
    factor = session.backwards.factor if session else 1
    if factor == 1 or len(received) != 1 or not isinstance(sent, tuple) or not any(g is received[0] for g in sent):
        return sent
    return tuple(gradient * factor if _is_injected(gradient, received[0]) else gradient for gradient in sent)


def _is_injected(gradient: Any, passed: Tensor) -> bool:
    if not isinstance(gradient, Tensor) or gradient.numel() in (0, passed.numel()):
        return False
    values = local(gradient).reshape(-1)
    return bool((values == values[0]).all())
