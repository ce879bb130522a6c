"""In a pinned rerun, masks the logits of a vocabulary's padded rows, wherever their weight produces them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from .. import state
from ..patches import Function
from ..tensors import has_values, local, memory_of

if TYPE_CHECKING:
    from ..model.structure import Node, Parameter
    from ..session import Session

PRODUCTS = frozenset(("linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum"))

_masks: dict[Parameter, tuple[int, list[list[int]]]] = {}  # the axis, and the runs to mask along it


def watch(session: Session, parameter: Parameter) -> None:
    pin = session.pinned("padding", parameter.id)
    if not pin:
        return
    _masks[parameter] = pin["axis"], pin["masked"]
    if not _is_on():
        # At the bottom of the stack, so that the program's own modes leave in the right order.
        others = [_pop_mode() for _ in _get_current_function_mode_stack()]
        for mode in (_Masking(), *reversed(others)):
            _push_mode(mode)


def _is_on() -> bool:
    return any(isinstance(mode, _Masking) for mode in _get_current_function_mode_stack())


@contextlib.contextmanager
def masking() -> Iterator[None]:
    """For recomputation: a mode is off inside the `backward` that it has seen."""
    with _Masking() if _masks and not _is_on() else contextlib.nullcontext():
        yield


def _mask(parameter: Parameter, logits: Tensor) -> None:
    """Only the values change, and not the graph: the softmax gives these logits no gradient."""
    axis, runs = _masks[parameter]
    values = local(logits)
    if values.dim() and values.shape[-1] == parameter.values.shape[axis]:
        for first, count in runs:
            values[..., first : first + count] = torch.finfo(values.dtype).min


def mask_output(node: Node, output: Tensor) -> None:
    """For a layer whose forward uses a gathered or cast copy of its weight."""
    if _masks and isinstance(node.module, nn.Linear):
        for parameter in node.parameters.values():
            if parameter in _masks:
                _mask(parameter, output)


def _is_weight(operand: Any, parameter: Parameter) -> bool:
    if not isinstance(operand, Tensor) or not has_values(operand):
        return False
    weight, values = parameter.values, local(operand)
    if values.numel() != weight.numel():
        return False
    if memory_of(values) == memory_of(weight):
        return True
    oriented = values if values.shape == weight.shape else values.mT if values.dim() == 2 else values
    return oriented.shape == weight.shape and torch.equal(oriented[0], weight[0].to(oriented))  # a cast copy


class _Masking(TorchFunctionMode):
    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in PRODUCTS and state.active():
            _mask_product([*args, *(kwargs or {}).values()], result)
        return result


@state.guarded
def _mask_product(session: Session, operands: list[Any], result: Tensor) -> None:
    # A hand-written backward multiplies by the weight too, but with gradients off.
    if state.in_backward() and not torch.is_grad_enabled() and not _in_module():
        return
    for parameter in _masks:
        if any(_is_weight(operand, parameter) for operand in operands):
            _mask(parameter, result)


def _in_module() -> bool:
    from ..observe.calls import stack

    return bool(stack.frames)
