"""In a pinned rerun, masks the logits of a vocabulary's padded rows, wherever their weight produces them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import compat, patches
from ..compat import Function
from ..model.structure import Parameter
from ..observe.context import Backward, Context, Frame, Intervention, guarded, stack
from ..tensors import has_values, local, memory_of

PRODUCTS = frozenset(("linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum"))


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


class PaddedLogits(Intervention, TorchFunctionMode):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._masks: dict[Parameter, dict[str, Any]] = {}  # the `axis`, and the runs along it that are `masked`

    def start(self, parameters: list[Parameter]) -> None:
        self._masks |= {p: pin for p in parameters if (pin := self.record.pinned("padding", p.id))}
        if self._masks and self not in compat.function_modes():
            compat.push_lowest_function_mode(self)  # so that the program's own modes leave in the right order

    def before_backward(self, backward: Backward) -> None:
        """For recomputation: a mode is off inside the `backward` that it has seen."""
        if self._masks and self not in compat.function_modes():
            backward.undo.enter_context(self)

    def output(self, frame: Frame, output: Tensor) -> None:
        """For a layer whose forward uses a gathered or cast copy of its weight."""
        if self._masks and frame.node and isinstance(frame.node.module, nn.Linear):
            for parameter in filter(self._masks.get, frame.node.parameters.values()):
                self._mask(parameter, output)

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in PRODUCTS and not patches.in_compiled_code():
            self._mask_product([*args, *(kwargs or {}).values()], result)
        return result

    @guarded
    def _mask_product(self, operands: list[Any], result: Tensor) -> None:
        # A hand-written backward multiplies by the weight too, but with gradients off.
        if compat.in_backward() and not torch.is_grad_enabled() and not stack.frames:
            return
        for parameter in self._masks:
            if any(_is_weight(operand, parameter) for operand in operands):
                self._mask(parameter, result)

    def _mask(self, parameter: Parameter, logits: Tensor) -> None:
        """Only the values change, and not the graph: the softmax gives these logits no gradient."""
        mask, values = self._masks[parameter], local(logits)
        if values.dim() and values.shape[-1] == parameter.values.shape[mask["axis"]]:
            for first, count in mask["masked"]:
                values[..., first : first + count] = torch.finfo(values.dtype).min
