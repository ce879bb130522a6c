"""Replaces PyTorch's functions with wrappers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

replaced_operators: list[Function] = []


def wrap(owner: Any, name: str, around: Function) -> None:
    """Make `owner.name(...)` call `around(original, ...)`. A name that this version lacks is left alone."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    # TorchScript must go on seeing the function that it knows.
    vars(wrapper).update(__prepare_scriptable__=lambda: original)
    vars(wrapper).update(__script_if_tracing_wrapper=True, __original_fn=original)  # for PyTorch 2.2
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, operator)
    if dispatch := torch._jit_internal.boolean_dispatched.get(original) if hasattr(original, "__code__") else None:
        torch._jit_internal.boolean_dispatched[wrapper] = dispatch
    if owner is torch and inspect.isbuiltin(original):
        replaced_operators.append(original)
    setattr(owner, name, wrapper)


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, kwargs | {name: value}
