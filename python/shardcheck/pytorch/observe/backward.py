"""Watches `backward`: records and scales the loss, and notices gradients that are dropped again."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...recorder.plan import Plan
from .. import state
from ..intervene import padding
from ..patches import Function, argument, with_argument, wrap
from ..tensors import has_values, local
from . import batches, clipping, compiled, graph, sketching, weights

if TYPE_CHECKING:
    from ..model.structure import Parameter
    from ..session import Session

_scalers: weakref.WeakSet[Any] = weakref.WeakSet()


def install(plan: Plan) -> None:
    wrap(torch.autograd, "backward", compiled.outside(functools.partial(_backward, "tensors", "grad_tensors", 1)))
    wrap(torch.autograd, "grad", compiled.outside(_grad))
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    wrap(scaler, "__init__", _new_scaler)
    wrap(scaler, "step", compiled.outside(_scaler_step))
    wrap(torch.nn.Module, "zero_grad", compiled.outside(_zero_grad))


def _new_scaler(original: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    _scalers.add(scaler)


def _scaler_step(original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(scaler, *args, **kwargs)
    if state.session is not None and scaler.is_enabled():
        state.session.backwards.scaler_stepped = True
    return result


def _zero_grad(original: Function, *args: Any, **kwargs: Any) -> Any:
    _before_zero_grad()
    return original(*args, **kwargs)


@state.guarded
def _before_zero_grad(session: Session) -> None:
    session.by_hand.keep_gradients(final=True)


def _is_nested() -> bool:
    from .calls import stack

    return state.in_backward() or bool(stack.frames) or not torch._C._is_fwd_grad_enabled()


def _are_activations(inputs: Any) -> bool:
    inputs = inputs if isinstance(inputs, (tuple, list)) else [inputs]
    return all(isinstance(item, Tensor) and not isinstance(item, torch.nn.Parameter) for item in inputs)


def _grad(original: Function, *args: Any, **kwargs: Any) -> Any:
    if argument(args, kwargs, 4, "create_graph") or argument(args, kwargs, 7, "is_grads_batched"):
        return original(*args, **kwargs)  # part of a loss, such as a gradient penalty
    if not argument(args, kwargs, 3, "retain_graph") and _are_activations(argument(args, kwargs, 1, "inputs")):
        return original(*args, **kwargs)  # a probe, such as a pipeline's shape inference: it can train nothing
    return _backward("outputs", "grad_outputs", 2, original, *args, **kwargs)


def _backward(roots_name: str, seeds_name: str, position: int, original: Function, *args: Any, **kwargs: Any) -> Any:
    session = state.session
    if session is None or session.backwards.is_running or _is_nested() or _is_compilers():
        return original(*args, **kwargs)
    roots, seeds = argument(args, kwargs, 0, roots_name), argument(args, kwargs, position, seeds_name)
    roots = list(roots) if isinstance(roots, (tuple, list)) else [roots]
    seeds = list(seeds) if isinstance(seeds, (tuple, list)) else [seeds] * len(roots)
    factor = _begin(roots, seeds)
    if factor is None:
        return original(*args, **kwargs)
    if factor != 1:
        args, kwargs = with_argument(args, kwargs, position, seeds_name, seeds)
    with session.backwards.running(factor):
        result = original(*args, **kwargs)
    _end()
    return result


def watch(run: Function, roots: list[Tensor], seeds: list[Tensor | None]) -> Any:
    """For a framework's own `backward`, as `run(roots, seeds)`."""
    return _backward("roots", "seeds", 1, run, roots, seeds)


def _is_compilers() -> bool:
    """The compiler differentiates fake tensors while it traces."""
    return state.is_compiling() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _passes_on_a_gradient(root: Tensor) -> bool:
    """`(output * received).sum()` is a stage's way to write `output.backward(received)`."""
    total: Any = root.grad_fn
    product = total.next_functions[0][0] if total is not None and total.name() == "SumBackward0" else None
    if product is None or product.name() != "MulBackward0" or all(node for node, _ in product.next_functions):
        return False
    sizes = total._saved_self_sym_sizes
    return len(sizes) > 1 and batches.was_received(math.prod(sizes))


def _is_loss(root: Any, seed: Tensor | None) -> bool:
    """A pipeline's earlier stages pass a gradient instead, which carries the factor already."""
    if not isinstance(root, Tensor) or not root.is_floating_point() or not has_values(root):
        return False
    if root.numel() == 1:
        if _passes_on_a_gradient(root):
            return False
        return seed is None or seed.numel() == 1  # else it is an output whose memory was freed
    if seed is None or seed.numel() == 0:
        return False
    values = local(seed).reshape(-1)
    return root.dim() == 1 and bool(values[0] != 0) and bool((values == values[0]).all())


@state.guarded
def _begin(session: Session, roots: list[Any], seeds: list[Tensor | None]) -> float | None:
    """Record the losses among `roots`, and scale their `seeds`. Returns the factor, or None if not recording."""
    backwards = session.backwards
    session.end_step_if_over()
    if session.closing:
        session.finish()
        return None
    if any(_is_loss(root, seed) for root, seed in zip(roots, seeds, strict=False)):
        session.randomness.poll_outside_modules(in_loss=True)
    backwards.check_cleared()
    weights.read(session, (p for p in session.structure.parameters if p.started), may_wait=True)
    weights.check_unread(session, roots)
    backwards.scale = backwards.loss_scale()
    factor = 1.0
    if session.masters.optimizers():
        factor = backwards.latest_factor = session.recorder.loss_factor(session.compute, backwards.scale is not None)
    else:
        backwards.unscaled = True
    for index, (root, seed) in enumerate(zip(roots, seeds, strict=False)):
        if _is_loss(root, seed):
            backwards.has_loss = True
            loss = root.detach() if seed is None else (root.detach() * seed).sum()
            graph.record(session, "loss", {"scale": backwards.scale}, loss.reshape(()))
            if factor != 1:
                seeds[index] = (torch.ones_like(root) if seed is None else seed) * factor
    if factor != 1 and not backwards.has_loss and session.world == 1:
        session.unsure("`backward` was given a gradient and no loss, so the loss could not be scaled")
    return factor


@state.guarded
def _end(session: Session) -> None:
    backwards = session.backwards
    for share in list(backwards.shares):
        graph.flush(session, share)
    weights.read_after_backward(session)
    held = ((parameter, backwards.gradient(parameter)) for parameter in session.structure.parameters)
    gradients = {parameter: gradient for parameter, gradient in held if gradient is not None and has_values(gradient)}
    if session.recorder.sketches():
        backwards.norms |= sketching.norms(gradients, backwards.latest_factor)
    else:
        backwards.norms |= {parameter: _norm(gradient) for parameter, gradient in gradients.items()}
    session.masters.lookalikes.keep_gradients()
    clipping.read_adapters(session)
    for doubt in (doubt for adapter in session.adapters for doubt in adapter.doubts()):
        session.unsure(doubt)
    session.by_hand.keep_gradients(final=False)
    session.batches.expect_entry()
    session.rounds = 0
    backwards.passes_before = session.pass_count


def _norm(gradient: Tensor) -> Tensor:
    values = local(gradient)
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.float32 if values.is_mps else torch.float64)
    return norm


class Backwards:
    """What the backward passes of this step have done."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.is_running = False
        self.factor = 1.0  # on the loss of the backward that is running
        self.latest_factor = 1.0
        self.passes_before = 0  # the last backward
        self.shares: dict[graph.Share, None] = {}  # those that have arrived in part
        self.scale: float | None = None  # the program's own loss scale
        self.forget()

    def forget(self) -> None:
        self.norms: dict[Parameter, Tensor] = {}  # of the gradients that the last backward left
        self.sketched_passes: set[int] = set()  # those that need no further gradient of an activation
        self.has_loss = False
        self.unscaled = False  # a backward ran before any optimizer existed
        self.scaler_stepped = False

    @contextlib.contextmanager
    def running(self, factor: float) -> Iterator[None]:
        self.is_running, self.factor = True, factor
        try:
            with padding.masking():
                yield
        finally:
            self.is_running, self.factor = False, 1.0

    @property
    def odd_factor(self) -> float:
        """The latest factor without its power of two: 1, except in a twin."""
        return float(self.latest_factor / 2.0 ** math.ceil(math.log2(self.latest_factor)))

    @property
    def next_factor(self) -> float:
        """A gradient that the program fails to clear must be left at the next step's scale, or it would not show."""
        return self.odd_factor if self.session.step == self.session.plan.steps - 1 else self.latest_factor

    def loss_scale(self) -> float | None:
        for adapter in self.session.adapters:
            if (scale := adapter.loss_scale()) is not None:
                return scale
        return next((float(scaler.get_scale()) for scaler in _scalers if scaler.is_enabled()), None)

    def gradient(self, parameter: Parameter) -> Tensor | None:
        for adapter in self.session.adapters:
            if (gradient := adapter.gradient(parameter.part)) is not None:
                return gradient
        return parameter.part.tensor.grad

    def check_cleared(self) -> None:
        """Write `cleared` if the step was skipped, or the gradients that the last backward left are gone."""
        skipped = self.scaler_stepped or any(adapter.skipped_step() for adapter in self.session.adapters)
        if not skipped and not self._gradients_vanished():
            return
        overflow = skipped or not all(bool(norm.isfinite()) for norm in self.norms.values())
        self.session.recorder.event("cleared", {"overflow": overflow or None, "before": self.passes_before})
        self.session.by_hand.forget()
        self.forget()

    def _gradients_vanished(self) -> bool:
        had = False
        for parameter, norm in self.norms.items():
            if bool(norm == 0):
                continue
            had = True
            gradient = self.gradient(parameter)
            if gradient is not None and has_values(gradient) and bool(local(gradient).any()):
                return False
        return had and not self.session.masters.hold_gradients()
