"""A compiled function that is called from outside any module hides its module calls, so it stands for the pass."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import state
from ..model import naming
from ..patches import Function
from ..session import Session, open_session
from . import calls, compiled, passes

MAX_DEPTH = 3


def _models(thing: Any, depth: int = MAX_DEPTH) -> Iterator[nn.Module]:
    """The modules that a callable can reach by name."""
    if isinstance(thing, nn.Module):
        yield thing
    elif depth == 0:
        return
    elif isinstance(thing, functools.partial):
        for item in (thing.func, *thing.args, *thing.keywords.values()):
            yield from _models(item, depth - 1)
    elif inspect.ismethod(thing):
        yield from _models(thing.__self__, 0)
        for name in thing.__func__.__code__.co_names:
            yield from _models(getattr(thing.__self__, "__dict__", {}).get(name), 0)
    elif inspect.isfunction(thing):
        variables = inspect.getclosurevars(thing)
        for item in (*variables.nonlocals.values(), *variables.globals.values()):
            yield from _models(item, depth - 1)


def _reached(source: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[nn.Module]:
    reached = [model for thing in (*args, *kwargs.values()) for model in _models(thing, 0)] + list(_models(source))
    return [model for model in reached if naming.holds_parameters(model)]


def may_hide_first_activation(source: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if frames := calls.stack.frames:
        return frames[-1].owner is not None and frames[-1].owner.to_nudge
    return bool(_reached(source, args, kwargs))


def call(source: Function, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    frames = calls.stack.frames
    frame = None
    if not frames and not state.finished and not state.in_backward():
        models = _reached(source, args, kwargs)
        if models and open_session():
            frame = _begin(models, tuple(thing for thing in args if not isinstance(thing, nn.Module)), kwargs)
    result = compiled.run(function, *args, **kwargs)
    if frame is not None:
        _end(frame, result)
    return result


@state.guarded
def _begin(session: Session, models: list[nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> calls.Frame:
    node = session.structure.node(models[0]) or session.structure.adopt(models[0])
    frame = calls.Frame(node, passes.begin(session, None, node, args, kwargs))
    session.randomness.poll(None)
    return frame


@state.guarded
def _end(session: Session, frame: calls.Frame, result: Any) -> None:
    session.randomness.poll(frame)
    if frame.owner and not session.stepped:
        passes.end(session, frame.owner, result)
