"""A compiled function that is called from outside any module hides its module calls, so it stands for the pass."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import compat, patches
from ..compat import Function
from ..model import naming
from .context import Component, Context, Frame, guarded, stack
from .passes import Passes
from .randomness import Randomness
from .steps import Steps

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
        for item in (*naming.enclosed(thing), *map(thing.__globals__.get, thing.__code__.co_names)):
            yield from _models(item, depth - 1)


def reached_models(source: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[nn.Module]:
    reached = [model for thing in (*args, *kwargs.values()) for model in _models(thing, 0)] + list(_models(source))
    return [model for model in reached if naming.holds_parameters(model)]


_watch: Function  # a compiled function outlives the record that was current when it was made


def compile_watched(original: Function, model: Any = None, **options: Any) -> Any:
    """Stands for `torch.compile`."""
    if model is None:
        return functools.partial(compile_watched, original, **options)
    if compat.is_compiling():
        return original(model, **options)
    result = patches.run_compiled(original, model, **options)
    if isinstance(result, (nn.Module, type)) or result is model:
        return result

    @functools.wraps(result)
    def function(*args: Any, **kwargs: Any) -> Any:
        return result(*args, **kwargs) if patches.in_compiled_code() else _watch(model, result, args, kwargs)

    return function


class CompiledPasses(Component):
    def __init__(self, context: Context, steps: Steps, passes: Passes, randomness: Randomness) -> None:
        super().__init__(context)
        self.steps, self.passes, self.randomness = steps, passes, randomness
        global _watch
        _watch = self._call
        patches.connect(compile=compile_watched)

    def _call(self, source: Function, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = None
        if patches.stands_aside():
            run, handler = functools.partial(patches.run_compiled, function), patches.graph_handler("compiled")
            models = reached_models(source, args, kwargs)
            return handler(models[0], run, args, kwargs) if handler and models else run(*args, **kwargs)
        if not stack.frames and not self.record.is_over and not compat.in_backward():
            models = reached_models(source, args, kwargs)
            if models and self.steps.open():
                frame = self._begin(models[0], tuple(x for x in args if not isinstance(x, nn.Module)), kwargs)
        result = patches.run_compiled(function, *args, **kwargs)
        if frame is not None:
            self._end(frame, result)
        return result

    @guarded
    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame:
        node = self.structure.node(model) or self.structure.adopt(model)
        frame = Frame(node, self.passes.begin(None, node, args, kwargs))
        self.randomness.poll(None)
        return frame

    @guarded
    def _end(self, frame: Frame, result: Any) -> None:
        self.randomness.poll(frame)
        if frame.owner and not self.record.stepped:
            self.passes.end(frame.owner, result)
