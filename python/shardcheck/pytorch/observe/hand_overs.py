"""Measures what a bypassed block hands to its neighbours: its output, and its input's gradient.

Its weights' gradients show neither. Sums of squares do not depend on how rows and features lie over the ranks.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ...recorder.record import Fields
from .. import compat, placements
from ..tensors import has_values, local
from .context import Component, guarded


@dataclass
class _Call:
    module: int
    received: Tensor
    output: Tensor
    gradient_square: Tensor | None = None
    input_sum: Tensor | None = None
    backwards: int = 0


def _square(values: Tensor) -> Tensor:
    """In fp64, since the square of a steered gradient can underflow. It stays on its device if that has the type."""
    return torch.square(torch.linalg.vector_norm(values.cpu() if values.is_mps else values, dtype=torch.float64))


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
        call.input_sum = call.received.float().sum() if has_values(call.received) else None
        # The squares of a gradient that arrives in parts do not add up to its own.
        values = _values(gradient, call.output) if call.backwards == 1 else None
        call.gradient_square = None if values is None else _square(values)
        # Weighted by the gradient, since layouts fill padding in their own ways.
        self._report(call, "forward", None if values is None else _square(values.float() * call.output))

    @guarded
    def _backward(self, call: _Call, gradient: Tensor | None) -> None:
        values = _values(gradient, call.output)
        self._report(call, "backward", None if values is None else _square(values))

    def _report(self, call: _Call, phase: str, square: Tensor | None) -> None:
        sums = {"square": square, "gradient_square": call.gradient_square, "input_sum": call.input_sum}
        write = functools.partial(self._write, {"module": call.module, "phase": phase}, sums)
        if self.progress.backward is None:
            write()
        else:  # reading them now would make the host wait at every block
            self.progress.backward.afterwards.append(write)

    def _write(self, fields: Fields, sums: dict[str, Tensor | None]) -> None:
        self.record.event("hand_over", fields | {name: float(x) for name, x in sums.items() if x is not None})
