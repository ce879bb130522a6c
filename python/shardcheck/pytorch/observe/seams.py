"""Where a test stops and resumes: in a new process, or with a model and an optimizer that it builds again."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ...inject import stopping
from ...recorder import segments
from .. import compat, patches
from ..compat import Function
from ..model import masters
from ..record import rank_and_world
from ..tensors import has_values, sample
from .context import Component, Context, guarded

SAMPLED_WEIGHTS = 8


def may_train() -> bool:
    return torch.is_grad_enabled() or compat.in_function_forward()


def step_counts(optimizer: Optimizer) -> Iterator[float]:
    for holder in (*optimizer.state.values(), *optimizer.param_groups):
        count = holder.get("step") if isinstance(holder, dict) else None
        if isinstance(count, (int, float)) or (isinstance(count, torch.Tensor) and count.numel() == 1):
            yield float(count)


def _mark() -> segments.Mark:
    optimizers = masters.optimizers()
    held = [tensor for one in optimizers for group in one.param_groups for tensor in group["params"]]
    trained = [tensor for tensor in held if tensor.requires_grad and has_values(tensor)]
    samples = [sample(tensor).tolist() for tensor in trained[:: len(trained) // SAMPLED_WEIGHTS + 1]]
    weights = hashlib.sha256(repr(samples).encode()).hexdigest()[:16] if samples else None
    return segments.Mark(weights, max((count for one in optimizers for count in step_counts(one)), default=None))


class Seams(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.finish: Callable[[], None] = lambda: None
        self.go_on: Callable[[], None] = lambda: None  # in the next segment
        if self.record.plan.steer:
            patches.connect(new_group=self._new_group)

    def ready(self) -> bool:
        """A later segment opens at its first training pass, by when the program has loaded its checkpoint."""
        if not self.record.plan.segment:
            return True
        if not may_train():
            return False
        with compat.quiet():
            plan = segments.settled(self.record.plan, *rank_and_world(), _mark())
        self.record.plan = plan or stopping.stop()
        return True

    def mark(self) -> None:
        """At a step's start, or after the last."""
        record, plan = self.record, self.record.plan
        if record.step == 1 and plan.resumes and plan.is_test and not plan.segment:
            record.event("awaits_seam", {})
        if record.joins:
            record.event("mark", vars(_mark()))

    def _new_group(self, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        record = self.record
        trained = record.joins and (record.stepped or record.step > 1) and (record.is_open or record.plan.seams)
        if trained and len(optimizer.param_groups) == 1 and self.progress.update is None:
            tensors = optimizer.param_groups[0]["params"]
            # A new optimizer for the same model is a seam only where one is expected: it may be a second one.
            if tensors and (record.plan.seams or not any(self.masters.runs(tensor) for tensor in tensors)):
                self._cut(optimizer)
        return result

    def _cut(self, new: Optimizer) -> None:
        record = self.record
        goes_on = record.plan.seams or record.step + record.stepped <= record.plan.steps
        if goes_on:
            record.when_over = lambda: None
        masters.forget(lambda optimizer: optimizer is new)
        self._close()
        masters.forget(lambda optimizer: True)
        masters.track(new)
        if goes_on:
            self.go_on()

    @guarded
    def _close(self) -> None:
        self.record.event("awaits_seam", {})
        self.finish()
