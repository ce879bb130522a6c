"""The steps before `--from-step`. A steered run goes through them with its weights held where they started."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..model import naming
from ..observe.context import Context, Intervention, Update
from ..observe.steps import Steps
from ..tensors import fingerprint, has_values, local

MOVERS = ("lr", "weight_decay")  # what can change a weight, or an optimizer's state, with no gradient


class LeadIn(Intervention):
    def __init__(self, context: Context, steps: Steps) -> None:
        super().__init__(context)
        self.steps = steps
        self._starts: dict[int, tuple[Tensor, tuple[Any, ...]]] = {}
        self._buffers: list[tuple[nn.Module, str, tuple[Any, ...]]] = []

    def before_skipped_update(self, update: Update) -> None:
        """The step itself still runs, so that its counters advance and its state exists for a checkpoint."""
        if not self.record.plan.steer:
            return
        tensors = [tensor for group in update.optimizer.param_groups for tensor in group["params"]]
        with compat.quiet(), torch.no_grad():
            if not self._starts:
                self._buffers = _floating_buffers()
            for tensor in tensors:
                if id(tensor) not in self._starts and has_values(tensor):
                    self._starts[id(tensor)] = tensor, fingerprint(tensor)
            for gradient in (tensor.grad for tensor in tensors if tensor.grad is not None):
                (compat.sparse_values(gradient) if gradient.is_sparse else local(gradient)).zero_()
        for group in update.optimizer.param_groups:
            for name in MOVERS:
                own = group.get(name)
                divides_by_it = name == "lr" and group.get("capturable")  # as Adam then does
                if isinstance(own, (float, Tensor)) and not divides_by_it:
                    group[name] = zero = torch.zeros_like(own) if isinstance(own, Tensor) else 0.0
                    update.undo.callback(_restore, group, name, zero, own)

    def skipped_gradient(self, gradient: Tensor) -> None:
        if self.record.plan.steer:
            gradient.mul_(0)  # which leaves an overflow for the loss scaler to find

    def opened(self) -> None:
        moved = any(has_values(tensor) and fingerprint(tensor) != before for tensor, before in self._starts.values())
        self.record.event("lead_in", {"steps": self.steps.skipped, "moved": moved or not self.record.plan.steer})
        for module, name, before in self._buffers:  # a router's bias, say, gathers the rounding of every step
            now = compat.own_buffers(module).get(name)
            if now is not None and has_values(now) and fingerprint(now) != before:
                self.record.doubt("buffer_drifted", name=f"{naming.class_name(module)}.{name}")
                return


def _floating_buffers() -> list[tuple[nn.Module, str, tuple[Any, ...]]]:
    """Less a batch norm's statistics, which training does not read."""
    modules = (module for model in naming.live_models() for module in model)
    return [
        (module, name, fingerprint(buffer))
        for module in modules
        if not isinstance(module, compat.NORM_WITH_STATISTICS)
        for name, buffer in compat.own_buffers(module).items()
        if buffer is not None and buffer.is_floating_point() and has_values(buffer)
    ]


def _restore(group: dict[str, Any], name: str, zero: Any, own: Any) -> None:
    if group[name] is zero:  # else the optimizer keeps its own schedule
        group[name] = own
