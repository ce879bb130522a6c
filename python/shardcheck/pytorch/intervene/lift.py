"""Lifts a program's 16-bit and fp8 arithmetic to fp32, from the moment that PyTorch is imported.

One function mode sees every operation. It gives fp32 wherever a narrow type is asked for, and widens the narrow
tensors that arise out of its sight: in files, or on other threads. The patches cover types that no operation names.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import compat, patches
from ..compat import Function
from ..observe.context import Context, Intervention, guarded
from ..observe.passes import Passes
from ..observe.precision import FP8
from ..patches import argument, with_argument
from ..tensors import PLAIN, first_floating

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
NARROW = frozenset((*SIXTEEN_BITS, *FP8))
CASTS = {Tensor.bfloat16: torch.bfloat16, Tensor.half: torch.float16}


def _each(change: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Changes the arguments of a call, and the items of those that are lists of tensors."""

    def visit(value: Any) -> Any:
        if type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
            return type(value)([change(item) for item in value])
        return change(value)

    return [visit(value) for value in args], {name: visit(value) for name, value in kwargs.items()}


def _wide_type(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value


def _describes_bytes(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Here a type says how stored bytes are to be read. `torch.load` gives an empty tensor its storage afterwards."""
    if func is Tensor.view:
        return isinstance(argument(args, kwargs, 1, "dtype"), torch.dtype) and args[0].dtype != torch.float32
    if func is torch.empty or func is torch.tensor:
        return len(args) == 1 and type(args[0]) in (tuple, list) and args[0] in ((0,), [])
    return func is torch.frombuffer or func is torch.from_file


class _Mode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.asked = torch.bfloat16  # the 16-bit type that the program last asked for
        self.stayed_narrow: Callable[[str, Tensor], None] = lambda name, result: None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compat.is_compiling():
            args, kwargs = _each(_wide_type, args, kwargs)
            return args[0].float() if func is Tensor.bfloat16 or func is Tensor.half else func(*args, **kwargs)
        if hasattr(func, "shardcheck_hook"):  # a function in Python names itself, and so finds our wrapper again
            func = inspect.unwrap(func, stop=lambda inner: not hasattr(inner, "shardcheck_hook"))
        if _describes_bytes(func, args, kwargs):
            return func(*args, **kwargs)
        if func in CASTS:
            self.asked, func = CASTS[func], Tensor.float
        args, kwargs = _each(self.widen, args, kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not isinstance(error, torch.cuda.OutOfMemoryError):
                with contextlib.suppress(RuntimeError):
                    if (result := self._run_narrow(func, args, kwargs)) is not None:
                        return result
            raise

    def widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in SIXTEEN_BITS:
            self.asked = value
        if type(value) not in PLAIN or value.dtype not in NARROW or value.numel() == 0:
            return _wide_type(value)
        if value.grad_fn is not None:
            self.stayed_narrow(value.grad_fn.name().removesuffix("Backward"), value)
            return value.float()
        value.data = value.data.float()  # in place, since it may be a weight
        return value

    def _run_narrow(self, func: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """For a kernel that exists only in 16 bits. None if it gives no result in them, as one that works in place."""

        def cast(source: torch.dtype, target: torch.dtype, value: Any) -> Any:
            return value.to(target) if isinstance(value, Tensor) and value.dtype == source else value

        name = getattr(func, "__name__", str(func))
        if name.endswith("_") or "out" in kwargs:
            return None
        args, kwargs = _each(functools.partial(cast, torch.float32, self.asked), args, kwargs)
        result = func(*args, **kwargs)
        first = first_floating(result)
        if first is None or first.dtype != self.asked:
            return None
        self.stayed_narrow(name, first)
        return _each(functools.partial(cast, self.asked, torch.float32), [result], {})[0][0]


_mode = _Mode()


def begin() -> None:
    os.environ.update(NVIDIA_TF32_OVERRIDE="0", TRITON_F32_DEFAULT="ieee")  # for kernels that ignore PyTorch's switch
    patches.connect(autocast=_autocast, type_setting=_with_wide_types, engine=_with_mode, wide_product=_wide_product)
    compat.push_lowest_function_mode(_mode)


def _autocast(original: Function, *args: Any, **kwargs: Any) -> Any:
    if not compat.is_compiling():
        _mode.widen(argument(args, kwargs, 2, "dtype"))
    args, kwargs = with_argument(args, kwargs, 3, "enabled", False)
    return original(*args, **kwargs)


def _with_wide_types(original: Function, *args: Any, **kwargs: Any) -> Any:
    wide_args, wide_kwargs = _each(_mode.widen, args, kwargs)
    return original(*wide_args, **wide_kwargs)


def _with_mode(original: Function, *args: Any, **kwargs: Any) -> Any:
    """A mode is set aside while it handles `backward`, but hooks and recomputation need it."""
    with contextlib.nullcontext() if _mode in compat.function_modes() else _mode:
        return original(*args, **kwargs)


def _scaled(values: Tensor, scale: Tensor) -> Tensor:
    """There is one scale for the matrix, or one for each of its rows, columns or blocks."""
    for axis in range(scale.dim()):
        if 1 < scale.shape[axis] < values.shape[axis]:
            scale = scale.repeat_interleave(-(-values.shape[axis] // scale.shape[axis]), axis)
            scale = scale.narrow(axis, 0, values.shape[axis])
    return values.float() * scale


def _wide_product(
    _: Function,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *__: Any,
    **___: Any,
) -> Tensor:
    """The product of fp8 matrices has no kernel for fp32. The scales stay, so a fault in them still shows."""
    product = _scaled(a, scale_a) @ _scaled(b, scale_b)
    return product if bias is None else product + bias


class Lift(Intervention):
    def __init__(self, context: Context, passes: Passes) -> None:
        super().__init__(context)
        self.passes = passes
        _mode.stayed_narrow = self._stayed_narrow

    def before_pass(self) -> None:
        compat.switch_tf32_off()

    @guarded
    def _stayed_narrow(self, name: str, result: Tensor) -> None:
        if self.progress.latest is not None:
            self.passes.note_type(self.progress.latest, result)
            self.record.stayed_narrow(name)
