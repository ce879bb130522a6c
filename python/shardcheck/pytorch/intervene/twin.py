"""Makes a twin round differently from its run: it moves each pass's first activation, and crosses kinks."""

import contextlib
import functools
import inspect
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .. import compat, patches
from ..observe.compiled import compile_watched, reached_models
from ..observe.context import Call, Context, Frame, Intervention, Pass, guarded, stack
from ..patches import Function, argument, with_argument
from ..tensors import has_values, local, overwrite

KINK_UNITS = 32  # of roundoff, times the tensor's root mean square
FINE = (torch.float32, torch.float64)

_nudged_in: WeakKeyDictionary[Pass, torch.dtype] = WeakKeyDictionary()
_eager: list[contextlib.ExitStack] = []  # holds the switch, once something has needed it


def _awaits_nudge(current: Pass | None) -> bool:
    """A pass that turns out to compute in a coarser type needs another."""
    return current is not None and current.fresh and _nudged_in.get(current) != current.compute


class Twin(Intervention):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._nudged: WeakKeyDictionary[Call, Tensor] = WeakKeyDictionary()
        self._rows = 0  # of the batch
        patches.connect(kink=self._kink, compile=_compile)

    def batch(self, current: Pass, data: list[tuple[str, Tensor]], at_entry: bool) -> None:
        self._rows = len(data[0][1]) if data else self._rows

    def _shaken(self, output: Tensor) -> Tensor:
        """The first sample notices this only where the program reads the batch's rows together."""
        values = local(output).clone()
        if values.shape[:1] == (self._rows,):
            values[(self._rows + 1) // 2 :].neg_()
        return values

    def wants_outputs(self, current: Pass) -> bool:
        return current.fresh

    def output(self, frame: Frame, output: Tensor) -> Tensor | None:
        """The first activation, moved by one unit in the last place. Recomputation gets the same values."""
        values = self._nudged.get(frame.call) if frame.call and frame.again else None
        if not frame.again and frame.owner and frame.node and frame.node.has_parameters and _awaits_nudge(frame.owner):
            _nudged_in[frame.owner] = frame.owner.compute
            shaken = self.record.plan.shaken
            values = self._shaken(output) if shaken else self.record.nudged(output, frame.owner.compute)
            routine = self.progress.routine
            if frame.call and (routine.recomputes or not routine.begun):
                self._nudged[frame.call] = values.to("cpu", non_blocking=values.is_cuda)  # GPU memory is scarce
        if values is None:
            return None
        copy = output.clone()  # the output may be a view of a weight
        overwrite(copy, values)
        return copy

    def _kink(self, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        """A ReLU's input that rounding carries across zero changes a gradient by far more than rounding does. A twin
        that meets none would miss that, so it moves all that lie so near."""
        tensor = argument(args, kwargs, 0, "input")
        if isinstance(tensor, Tensor) and tensor.dtype in FINE and not self.record.plan.shaken:
            flipped = self._flip(tensor, in_place=name.endswith("_") or bool(argument(args, kwargs, 2, "inplace")))
            if flipped is not None:
                args, kwargs = with_argument(args, kwargs, 0, "input", flipped)
        return original(*args, **kwargs)

    @guarded
    def _flip(self, tensor: Tensor, in_place: bool) -> Tensor | None:
        if self.progress.latest is None or self.progress.latest.compute not in FINE or not has_values(tensor):
            return None
        values = local(tensor)
        near = values.abs() < KINK_UNITS * torch.finfo(values.dtype).eps / 2 * values.square().mean().sqrt()
        if not bool((near & (values != 0)).any()):
            return None
        flipped = tensor if in_place else tensor.clone()
        local(flipped).copy_(torch.where(near, -values, values))
        return flipped


def _force_eager() -> None:
    if not _eager:
        _eager.append(contextlib.ExitStack())
        _eager[0].enter_context(compat.force_eager())


def _with_compiler(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not _eager:
        return function(*args, **kwargs)
    try:
        _eager.pop().close()
        return function(*args, **kwargs)
    finally:
        _force_eager()


def _compile(original: Function, model: Any = None, **options: Any) -> Any:
    """A twin runs eagerly, to reach the first activation. But a function that hides none stays compiled: run eagerly,
    it would draw other random numbers."""
    if model is None:
        return functools.partial(_compile, original, **options)
    if patches.in_compiled_code():
        return original(model, **options)
    if not inspect.isfunction(model):
        _force_eager()
        return original(model, **options)
    result = _with_compiler(compile_watched, original, model, **options)

    @functools.wraps(model)
    def function(*args: Any, **kwargs: Any) -> Any:
        if patches.in_compiled_code():
            return result(*args, **kwargs)
        hides = _awaits_nudge(stack.frames[-1].owner) if stack.frames else reached_models(model, args, kwargs)
        return model(*args, **kwargs) if hides else _with_compiler(result, *args, **kwargs)

    return function
