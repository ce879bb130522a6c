"""Takes out of a pinned rerun what depends on the layout by design: random draws, and batch statistics."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..patches import argument

DRAW = 0.5  # of a uniform or a standard normal. Not 0, which would give a noise's scale no gradient


def _constant(name: str, drawn: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = functools.partial(argument, args, kwargs)
    if name == "normal":
        return given(0, "mean", 0) + DRAW * given(1, "std", 1)
    if name == "normal_":
        return given(1, "mean", 0) + DRAW * given(2, "std", 1)
    if name == "uniform_":
        return (1 - DRAW) * given(1, "from", 0) + DRAW * given(2, "to", 1)
    if name == "exponential_":
        return DRAW / given(1, "lambd", 1)
    if name.startswith("bernoulli"):
        return given(1, "p", 0.5 if name.endswith("_") else given(0, "input")) >= DRAW
    if name == "randperm":
        return torch.arange(len(drawn))
    if name.startswith("randint"):
        bounds = [bound for bound in (*args, kwargs.get("low"), kwargs.get("high")) if type(bound) is int]
        return sum(bounds) // 2 if bounds else None
    return None if name == "multinomial" else DRAW


def make_constant(name: str, drawn: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """False for a draw that no constant can stand for."""
    with torch.no_grad():
        value = _constant(name, drawn, args, kwargs)
        if value is not None:
            drawn.copy_(value) if isinstance(value, Tensor) else drawn.fill_(value)
    return value is not None


def _use_running_statistics(module: nn.Module, _: Any) -> None:
    module.training = False


def freeze_batch_norm(module: nn.Module, _: int) -> None:
    """At every call, since trainers call `train()` at every step."""
    if isinstance(module, compat.BATCH_NORM):
        module.register_forward_pre_hook(_use_running_statistics)
