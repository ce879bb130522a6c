"""Watches each backward that can train, however it is started, and records its losses."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from .. import compat, patches
from ..model import masters
from ..patches import Function, argument, with_argument
from ..tensors import has_values, leaves_behind, local, sample
from .activations import Activations
from .batches import was_received
from .context import Backward, Component, Context, guarded, stack
from .gradients import Gradients
from .pooling import pooled_inside, pools_rows
from .randomness import Randomness
from .steps import Steps
from .weights import Weights


def _listed(thing: Any, count: int = 1) -> list[Any]:
    return list(thing) if isinstance(thing, (tuple, list)) else [thing] * count


def _is_programs_own() -> bool:
    """Not one inside a pass or another backward, nor the compiler's, which differentiates fake tensors."""
    nested = compat.in_backward() or bool(stack.frames) or compat.in_function_forward()
    return not (nested or compat.is_compiling() or compat.tensors_are_fake())


def _passes_on_a_gradient(root: Tensor) -> bool:
    """`(output * received).sum()` is a stage's way to write `output.backward(received)`."""
    total: Any = root.grad_fn
    product = total.next_functions[0][0] if total is not None and total.name() == "SumBackward0" else None
    if product is None or product.name() != "MulBackward0" or all(node for node, _ in product.next_functions):
        return False
    sizes = compat.summed_shape(total)
    return len(sizes) > 1 and was_received(math.prod(sizes))


def _carries_on(node: Any, gradients: list[Tensor]) -> bool:
    """A gradient cache takes its loss on stored features, then runs each chunk again for `dot(output, gradient)`."""
    if node is None or not gradients:
        return False
    if node.name() in ("AddBackward0", "SumBackward0"):
        return all(_carries_on(earlier, gradients) for earlier, _ in node.next_functions if earlier)
    factor = compat.constant_factor(node)
    return factor is not None and any(bool(torch.isin(sample(factor), local(one)).all()) for one in gradients)


def _hands_on_a_total(root: Tensor, losses: list[Tensor]) -> bool:
    """A loss in chunks runs backward on each. A function then returns their total, and hands on their gradient."""
    if len(losses) < 2 or not isinstance(root.grad_fn, BackwardCFunction):
        return False
    totals = torch.stack([loss.double().cpu() for loss in reversed(losses)]).cumsum(0)[1:]
    roundings = torch.arange(2, len(losses) + 1, device="cpu").sqrt() * torch.finfo(root.dtype).eps
    return bool(((totals / local(root).double().cpu() - 1).abs() <= roundings).any())


def _is_loss(root: Any, seed: Tensor | None) -> bool:
    """A pipeline's earlier stages pass a gradient instead, which carries the factor already."""
    if not isinstance(root, Tensor) or not root.is_floating_point() or not has_values(root):
        return False
    if root.numel() == 1:  # a larger seed means an output whose memory was freed
        return not _passes_on_a_gradient(root) and (seed is None or seed.numel() == 1)
    if seed is None or seed.numel() == 0:
        return False
    values = local(seed).reshape(-1)
    return root.dim() == 1 and bool(values[0] != 0) and bool((values == values[0]).all())


class Backwards(Component):
    def __init__(
        self,
        context: Context,
        steps: Steps,
        weights: Weights,
        gradients: Gradients,
        activations: Activations,
        randomness: Randomness,
    ) -> None:
        super().__init__(context)
        self.steps, self.weights, self.gradients = steps, weights, gradients
        self.activations, self.randomness = activations, randomness
        backward = functools.partial(self._watch, "tensors", "grad_tensors", 1)
        patches.connect(backward=backward, grad=self._grad, run_backward=self._run_backward)
        patches.attach("run_backward", compat.open_engine())

    def _grad(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if argument(args, kwargs, 4, "create_graph") or argument(args, kwargs, 7, "is_grads_batched"):
            return original(*args, **kwargs)  # part of a loss, such as a gradient penalty
        inputs = _listed(argument(args, kwargs, 1, "inputs"))
        of_activations = all(isinstance(item, Tensor) and not isinstance(item, nn.Parameter) for item in inputs)
        if of_activations and not argument(args, kwargs, 3, "retain_graph"):
            return original(*args, **kwargs)  # a probe, such as a pipeline's shape inference: it can train nothing
        return self._watch("outputs", "grad_outputs", 2, original, *args, **kwargs)

    def _run_backward(self, original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, engine)
        if not argument(args, kwargs, 6, "accumulate_grad"):
            return run(*args, **kwargs)  # `grad` has had its say
        with contextlib.ExitStack() as undo:
            if self.progress.backward is None and compat.in_function_forward():
                self._begin_early(_listed(argument(args, kwargs, 0, "tensors")), undo)
            return self._watch("tensors", "grad_tensors", 1, run, *args, **kwargs)

    @guarded
    def _begin_early(self, roots: list[Any], undo: contextlib.ExitStack) -> None:
        self.progress.loss_scale = self.gradients.loss_scale()
        for intervention in self.interventions if not self.record.closing and self.record.follows_format_3() else ():
            intervention.before_early_backward(roots, undo)

    def _watch(self, roots_name: str, seeds_name: str, position: int, run: Function, *args: Any, **kwargs: Any) -> Any:
        """`run` takes its roots first, and their seeds at `position`."""
        if not self.record.is_open or self.progress.backward is not None or not _is_programs_own():
            return run(*args, **kwargs)
        roots = _listed(argument(args, kwargs, 0, roots_name))
        seeds = _listed(argument(args, kwargs, position, seeds_name), len(roots))
        backward = Backward(roots, seeds.copy(), accumulates=roots_name == "tensors")
        with backward.undo:
            self._begin(backward)
            if self.record.is_open and any(new is not own for new, own in zip(backward.seeds, seeds, strict=True)):
                args, kwargs = with_argument(args, kwargs, position, seeds_name, tuple(backward.seeds))
            self.progress.backward = backward
            backward.undo.callback(setattr, self.progress, "backward", None)
            result = run(*args, **kwargs)
        self._end(backward)
        return result

    def replayed(self, losses: list[Tensor]) -> None:
        """A CUDA graph has run backward from these."""
        backward = Backward(losses, [None] * len(losses))
        with backward.undo:
            self._begin(backward)
        self._end(backward)

    @guarded
    def _begin(self, backward: Backward) -> None:
        progress = self.progress
        self.steps.end_step_if_over()
        if self.record.closing:
            self.steps.finish()
            return
        given = list(zip(backward.roots, backward.seeds, strict=False))
        in_a_row = progress.pass_count == progress.passes_before_backward and self.record.follows_format_3()
        chunks = progress.accumulation.losses if in_a_row else []
        cached = [leaf.grad for leaf in progress.accumulation.features if leaf.grad is not None]
        backward.losses = [
            index
            for index, (root, seed) in enumerate(given)
            if _is_loss(root, seed)
            and not (root.numel() == 1 and (_hands_on_a_total(root, chunks) or _carries_on(root.grad_fn, cached)))
        ]
        self.randomness.poll_outside_modules(bool(backward.losses), in_loss=True)
        self.sources.call("backward")
        self.gradients.check_cleared()
        self.weights.before_backward()
        progress.loss_scale = self.gradients.loss_scale()
        progress.accumulation.losses += [local(given[index][0]).sum() for index in backward.losses]
        if progress.latest and not progress.latest.training:
            progress.accumulation.features += [leaf for leaf in leaves_behind(backward.roots) if type(leaf) is Tensor]
        progress.accumulation.accumulated |= backward.accumulates
        progress.accumulation.before_optimizer |= not masters.optimizers()
        for intervention in self.interventions:
            intervention.before_backward(backward)
        for root, seed in (given[index] for index in backward.losses):
            loss = root.detach() if seed is None else (root.detach() * seed).sum()
            self.record.summand("loss", {"scale": progress.loss_scale}, loss.reshape(()))
            if self.record.step == 1 and pools_rows(root):
                self.record.event("pools_rows", {})
        if self.record.step == 1 and not progress.passes_before_backward:
            self._report_statistics(backward.roots)

    def _report_statistics(self, roots: list[Any]) -> None:
        for rows, sequence in pooled_inside(roots).items():
            begun = [call for calls in self.progress.calls.values() for call in calls if call.sequence <= sequence]
            begun.sort(key=lambda call: call.number)
            maker = next((call.node.id for call in reversed(begun) if sequence < call.end), None)
            self.record.event("statistic", {"rows": rows, "module": maker, "call": begun[-1].number if begun else -1})

    @guarded
    def _end(self, backward: Backward) -> None:
        self.activations.after_backward()
        self.weights.after_backward()
        self.gradients.after_backward()
        for work in backward.afterwards:
            work()
        self.progress.passes_before_backward = self.progress.pass_count
        self.progress.rounds, self.progress.expects_batch = 0, True
