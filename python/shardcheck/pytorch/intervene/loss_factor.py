"""Scales the loss of a steered run, so that its clip stays idle and its twin rounds differently."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from .. import compat, patches
from ..compat import Function
from ..model import masters
from ..observe.context import Backward, Context, Intervention, Update
from ..record import CODES
from ..tensors import leaves_behind, local, walk


def odd_part(factor: float) -> float:
    """A loss factor without its power of two: 1, except in a twin."""
    return float(factor / 2.0 ** math.ceil(math.log2(factor)))


class _Derived(torch.overrides.TorchFunctionMode):
    """Follows the tensors that are computed from a gradient's values, and not just from its shape or type."""

    def __init__(self, gradient: Tensor) -> None:
        self.tensors = {id(gradient): gradient}

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if not (patches.in_compiled_code() or name.startswith("new_") or name.endswith("_like")):
            read = args[:1] if name in ("to", "type_as") else (args, kwargs)
            if any(id(tensor) in self.tensors for _, tensor in walk(read)):
                self.tensors |= {id(tensor): tensor for _, tensor in walk(result)}
        return result


def _is_constant(gradient: Any, passed: Tensor) -> bool:
    if not isinstance(gradient, Tensor) or gradient.numel() in (0, passed.numel()):
        return False
    values = local(gradient).reshape(-1)
    return bool((values == values[0]).all())


class LossFactor(Intervention):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.factor = 1.0  # of the backward that is running
        patches.connect(function_backward=self._function_backward)

    def before_backward(self, backward: Backward) -> None:
        progress = self.progress
        if not masters.optimizers():
            return
        factor = self.factor = progress.loss_factor = self._factor_now()
        backward.undo.callback(setattr, self, "factor", 1.0)
        if factor == 1:
            return
        if not backward.accumulates:
            progress.accumulation.returned_at = progress.pass_count
        elif 0 < progress.accumulation.returned_at < progress.pass_count:
            self.record.doubt("inner_gradient")
        for index in backward.losses:
            seed = backward.seeds[index]
            backward.seeds[index] = (torch.ones_like(backward.roots[index]) if seed is None else seed) * factor
        if not progress.accumulation.losses and self.record.world == 1:
            self.record.doubt("no_loss")

    def before_early_backward(self, roots: list[Any], undo: contextlib.ExitStack) -> None:
        """What it leaves for the activations meets our factor later, in the function's backward. Weights do not."""
        if masters.optimizers():
            factor = self._factor_now()
            for weight in (leaf for leaf in leaves_behind(roots) if isinstance(leaf, torch.nn.Parameter)):
                undo.callback(weight.register_hook(lambda gradient: gradient * factor).remove)

    def _factor_now(self) -> float:
        progress = self.progress
        return float(self.record.call("loss_factor", CODES[progress.compute], progress.loss_scale is not None))

    def before_update(self, update: Update) -> None:
        if self.progress.accumulation.before_optimizer:
            self.record.doubt("late_optimizer")

    def _function_backward(self, original: Function, node: Any, *received: Any) -> Any:
        """A router's balance loss is often attached by a function that passes an activation through, and in its
        backward gives that loss a constant gradient. This does not come from the loss, so it would miss our factor."""
        if self.factor == 1 or len(received) != 1:
            return original(node, *received)
        derived = _Derived(received[0])  # any gradient of one element looks constant, so its source must decide
        with derived if compat.may_take_scalar(node) else contextlib.nullcontext():
            sent = original(node, *received)
        if not isinstance(sent, tuple) or not any(gradient is received[0] for gradient in sent):
            return sent
        injected = (id(gradient) not in derived.tensors and _is_constant(gradient, received[0]) for gradient in sent)
        return tuple(
            gradient * self.factor if scale else gradient for gradient, scale in zip(sent, injected, strict=True)
        )

    def clip_bound(self, bound: float) -> float:
        """A twin's gradients carry an odd factor. Unless the bound does too, the clip's effect would pass as noise."""
        return bound * odd_part(self.progress.loss_factor)
