"""What happens while a CUDA graph is captured. Nothing may be read then, since no kernel runs.

So the other handlers stand aside, and these note what the graph does. They only add kernels to it: copies of what a
replay must be recorded by, and in a steered run reads of a loss factor and of stand-ins, which are filled in later.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...recorder.plan import Plan
from .. import compat, patches
from ..compat import Function
from ..model import masters, naming
from ..patches import argument, with_argument
from ..tensors import first_floating, has_values, local, walk
from . import precision
from .passes import ARGUMENT_NESTING

SIGN_HASH = 0x9E3779B1


@dataclass
class CapturedPass:
    module: nn.Module
    arguments: list[tuple[str, Tensor]]  # copies
    training: bool
    compute: torch.dtype = torch.float64
    nudged: torch.dtype | None = None  # in a twin: the type by whose last place an activation was moved


def _trained() -> Iterator[tuple[Optimizer, Tensor]]:
    for optimizer in masters.optimizers():
        yield from ((optimizer, tensor) for group in optimizer.param_groups for tensor in group["params"])


def _nudged(output: Tensor, compute: torch.dtype) -> Tensor:
    """As the recorder's, from kernels alone."""
    moved = output.clone()
    values = local(moved)
    places = torch.arange(values.numel(), device=values.device).view(values.shape)
    signs = ((places * SIGN_HASH >> 7) * SIGN_HASH >> 24 & 1) * 2 - 1
    values += values.abs().float().log2().floor().exp2().mul(signs * torch.finfo(compute).eps).to(values.dtype)
    return moved


@dataclass(eq=False)
class Captured:
    """One graph. Its tensors hold a replay's values once that is over."""

    plan: Plan
    copies: bool  # else the steps are only counted
    passes: list[CapturedPass] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    norms: dict[Tensor, Tensor] = field(default_factory=dict)  # of the gradients that the last backward left
    max_norm: float | None = None
    updates: dict[Optimizer, dict[Tensor, Tensor]] = field(default_factory=dict)  # the gradients, by their tensors
    factor: Tensor | None = None
    stand_ins: dict[Tensor, Tensor] = field(default_factory=dict)
    clears: bool = False  # it begins by dropping the gradients
    differentiates: bool = False
    injects: bool = False  # a gradient that does not come from the loss
    hidden: bool = False  # it does something that a replay cannot account for
    _depth: int = 0  # in modules, backward or an optimizer

    def begin(self) -> None:
        """A graph's own memory is reused within it, so what it reads from us is made beforehand."""
        if self.plan.steer:
            self.factor = torch.ones((), device=next((local(tensor).device for _, tensor in _trained()), None))
            for optimizer, tensor in _trained():
                if all(group.get("capturable", True) for group in optimizer.param_groups) and has_values(tensor):
                    self.stand_ins[tensor] = torch.zeros_like(local(tensor), memory_format=torch.contiguous_format)

    def end(self) -> None:
        updated = {tensor for kept in self.updates.values() for tensor in kept}
        self.stand_ins = {tensor: values for tensor, values in self.stand_ins.items() if tensor in updated}

    def handlers(self) -> dict[str, Function]:
        if not self.copies:
            return {"step": self._step}
        return {
            "call": self._call,
            "compiled": self._run_module,
            "backward": self._backward,
            "grad": self._other_backward,
            "run_backward": self._other_backward,
            "function_backward": self._function_backward,
            "clear": self._clear,
            "clip": self._clip,
            "clip_values": self._unknown,
            "step": self._step,
        }

    @property
    def trains(self) -> bool:
        return self.differentiates or bool(self.updates) or any(one.training for one in self.passes)

    def _inside(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return run(*args, **kwargs)
        finally:
            self._depth -= 1

    def _call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, module)
        if compat.is_compiled_wrapper(module) and not self.plan.twin:
            run = functools.partial(patches.run_compiled, run)
        return self._run_module(module, run, args, kwargs)

    def _run_module(self, module: nn.Module, run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not naming.holds_parameters(module) or compat.in_backward():
            return run(*args, **kwargs)
        if not self._depth:
            self.hidden |= bool(self.updates) and torch.is_grad_enabled()
            given = [*walk(args, depth=ARGUMENT_NESTING), *walk(kwargs, depth=ARGUMENT_NESTING)]
            data = [(slot, one.clone()) for slot, one in given if not one.requires_grad and has_values(one)]
            self.passes.append(CapturedPass(module, data, torch.is_grad_enabled()))
        result = self._inside(run, *args, **kwargs)
        if not self.passes or (output := first_floating(result)) is None:
            return result
        current = self.passes[-1]
        current.compute = precision.in_use(current.compute, output.dtype, output.device.type)
        if self.plan.twin and current.nudged != current.compute and result is output:
            current.nudged = current.compute
            return _nudged(output, current.compute)
        return result

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        roots, seeds = argument(args, kwargs, 0, "tensors"), argument(args, kwargs, 1, "grad_tensors")
        root = roots[0] if isinstance(roots, (tuple, list)) and len(roots) == 1 else roots
        if self._depth or not isinstance(root, Tensor) or seeds is not None:
            return self._other_backward(original, *args, **kwargs)
        self.hidden |= bool(self.updates)
        self.differentiates = True
        self.losses.append(root.detach().clone())
        if self.factor is not None:
            seed = torch.ones_like(root) * self.factor.to(root.dtype)
            args, kwargs = with_argument(args, kwargs, 1, "grad_tensors", (seed,))
        result = self._inside(original, *args, **kwargs)
        for _, tensor in _trained() if self.plan.steer else ():
            if tensor.grad is not None and has_values(tensor.grad):
                values = local(tensor.grad)
                wide = torch.promote_types(values.dtype, torch.float32)
                self.norms[tensor] = torch.linalg.vector_norm(values, dtype=wide)
        return result

    def _other_backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """One with no plain loss, which our factor would miss. Replayed within an eager backward, it has that one's."""
        self.differentiates = True
        self.hidden |= not self._depth and not kwargs.get("create_graph")
        self.injects |= compat.in_function_forward() and not compat.in_backward()
        return self._inside(original, *args, **kwargs)

    def _function_backward(self, original: Function, node: Any, *received: Any) -> Any:
        sent = original(node, *received)
        if len(received) == 1 and isinstance(sent, tuple) and any(one is received[0] for one in sent):
            self.injects |= any(isinstance(one, Tensor) and one.numel() == 1 for one in sent if one is not received[0])
        return sent

    def _unknown(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self.hidden = True
        return original(*args, **kwargs)

    def _clear(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self.clears |= not self.differentiates and not self.updates
        return original(*args, **kwargs)

    def _clip(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if isinstance(given := argument(args, kwargs, 1, "max_norm"), (int, float)):
            self.max_norm = float(given)
        return original(*args, **kwargs)

    def _step(self, _: type, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._depth or masters.is_wrapper(optimizer):
            return original(optimizer, *args, **kwargs)
        scaled = getattr(optimizer, "grad_scale", None) is not None
        self.hidden |= optimizer in self.updates or scaled or callable(argument(args, kwargs, 0, "closure"))
        held = (tensor for group in optimizer.param_groups for tensor in group["params"] if self.copies)
        gradients = {tensor: tensor.grad for tensor in held if tensor.grad is not None}
        kept = self.updates[optimizer] = {tensor: gradient.clone() for tensor, gradient in gradients.items()}
        steered = {
            tensor: local(gradient)
            for tensor, gradient in gradients.items()
            if tensor in self.stand_ins and not gradient.is_sparse
            if local(gradient).shape == self.stand_ins[tensor].shape
        }
        self.hidden |= self.plan.steer and len(steered) < len(gradients)
        for tensor, values in steered.items():
            values.copy_(self.stand_ins[tensor])
        result = self._inside(original, optimizer, *args, **kwargs)
        for tensor, values in steered.items():  # so that a gradient which is never cleared still shows
            values.copy_(local(kept[tensor]))
        return result
