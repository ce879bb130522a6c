"""Measures what a bypassed block hands to its neighbours: its output, and its input's gradient.

Its weights' gradients show neither. Sums of squares do not depend on how rows and features lie over the ranks.
"""

import functools
from dataclasses import dataclass

from torch import Tensor

from .. import compat, placements
from ..tensors import has_values, local
from .context import Component, guarded


@dataclass
class _Call:
    module: int
    received: Tensor
    output: Tensor
    gradient_square: float | None = None
    input_sum: float | None = None
    backwards: int = 0


def _square(values: Tensor) -> float:
    """Scaled first, since the square of a steered gradient can underflow."""
    largest = float(values.abs().max()) if values.numel() else 0.0
    return float((values.float() / largest).square().sum()) * largest**2 if largest else 0.0


def _values(gradient: Tensor | None, like: Tensor) -> Tensor | None:
    if gradient is None or not (has_values(gradient) and has_values(like)):
        return None
    values, terms = placements.summand(gradient)
    return values if terms is None and values.shape == like.shape else None


class HandOvers(Component):
    @guarded
    def watch(self, module: int, received: Tensor, gated: Tensor, output: Tensor, passed: Tensor) -> None:
        """`gated` is the copy of `received` that only the block gets, and `passed` goes on in its output's place."""
        if passed.requires_grad:
            call = _Call(module, local(received), local(output))
            passed.register_hook(functools.partial(self._forward, call))
            if gated.requires_grad and not compat.writes_to(gated):
                gated.register_hook(functools.partial(self._backward, call))

    @guarded
    def _forward(self, call: _Call, gradient: Tensor | None) -> None:
        call.backwards += 1
        call.input_sum = float(call.received.float().sum()) if has_values(call.received) else None
        # The squares of a gradient that arrives in parts do not add up to its own.
        values = _values(gradient, call.output) if call.backwards == 1 else None
        call.gradient_square = None if values is None else _square(values)
        # Weighted by the gradient, since layouts fill padding in their own ways.
        self._report(call, "forward", None if values is None else _square(values.float() * call.output))

    @guarded
    def _backward(self, call: _Call, gradient: Tensor | None) -> None:
        values = _values(gradient, call.output)
        self._report(call, "backward", None if values is None else _square(values))

    def _report(self, call: _Call, phase: str, square: float | None) -> None:
        sums = {"square": square, "gradient_square": call.gradient_square, "input_sum": call.input_sum}
        self.record.event("hand_over", {"module": call.module, "phase": phase} | sums)
