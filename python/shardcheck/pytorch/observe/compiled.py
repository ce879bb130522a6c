"""Keeps the capture out of compiled code, so that what is checked is what the compiler makes of the program."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn

from ...recorder.plan import Plan
from .. import state
from ..model import naming
from ..patches import Function, replaced_operators, wrap

_plain_call = _usual_call = nn.Module.__call__
_eager = False


def install(plan: Plan) -> None:
    """Call it after `calls.install`."""
    global _eager, _usual_call
    _usual_call = nn.Module.__call__
    _eager = plan.twin > 0  # a twin must reach the first activation
    wrap(torch, "compile", _compile_for_twin if _eager else _compile)


def _compile_for_twin(original: Function, model: Any = None, **options: Any) -> Any:
    """A function that hides no first activation stays compiled: run eagerly, it would draw other random numbers."""
    if model is None:
        return functools.partial(_compile_for_twin, original, **options)
    if not inspect.isfunction(model) or state.is_compiling():
        return _compile_nothing(original, model, **options)
    result = _compile(original, model, **options)

    @functools.wraps(model)
    def function(*args: Any, **kwargs: Any) -> Any:
        if state.is_compiling() or state.compiled:
            return result(*args, **kwargs)
        from .hidden_passes import may_hide_first_activation

        return (model if may_hide_first_activation(model, args, kwargs) else result)(*args, **kwargs)

    return function


def _compile_nothing(original: Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if hasattr(torch.compiler, "set_stance"):
        if not state.is_compiling():
            torch.compiler.set_stance("force_eager")
    else:
        torch._dynamo.config.disable = True
    return result


def _compile(original: Function, model: Any = None, **options: Any) -> Any:
    if model is None:
        return functools.partial(_compile, original, **options)
    if state.is_compiling():
        return original(model, **options)
    while replaced_operators:  # the compiler knows them by their names, which now lead to our wrappers
        torch.compiler.allow_in_graph(replaced_operators.pop())  # type: ignore[no-untyped-call]
    result = run(original, model, **options)
    if isinstance(result, (nn.Module, type)) or result is model:
        return result

    @functools.wraps(result)
    def function(*args: Any, **kwargs: Any) -> Any:
        if state.is_compiling() or state.compiled:
            return result(*args, **kwargs)
        from .hidden_passes import call

        return call(model, result, args, kwargs)

    return function


def run(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with PyTorch's own `Module.__call__` in place."""
    state.compiled += 1
    nn.Module.__call__ = _plain_call  # type: ignore[method-assign]
    try:
        return function(*args, **kwargs)
    finally:
        state.compiled -= 1
        if not state.compiled:
            nn.Module.__call__ = _usual_call  # type: ignore[method-assign]


def outside(function: Function) -> Function:
    """`function`, made safe to reach from a compiled training step: the compiler leaves it alone."""
    hidden = torch._disable_dynamo(function)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (hidden if state.compiled else function)(*args, **kwargs)

    return choose


def is_compiled_module(module: nn.Module) -> bool:
    return not _eager and type(module).__name__ == "OptimizedModule"


def runs_compiled(module: nn.Module) -> bool:
    return not _eager and any(
        is_compiled_module(part)
        or getattr(part, "_compiled_call_impl", None) is not None
        or hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable")
        for part in naming.descendants(module)
    )
