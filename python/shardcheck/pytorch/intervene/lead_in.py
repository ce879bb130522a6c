"""The steps before `--from-step`. A steered run goes through them with its weights held where they started."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...recorder.plan import Plan
from ..model import naming
from ..tensors import fingerprint, has_values, local, quiet

MOVERS = ("lr", "weight_decay")  # what can change a weight, or an optimizer's state, with no gradient


class LeadIn:
    def __init__(self, plan: Plan) -> None:
        self.steps = plan.from_step - 1
        self._steered = plan.steer
        self._starts: dict[int, tuple[Tensor, tuple[Any, ...]]] = {}
        self._buffers: list[tuple[nn.Module, str, tuple[Any, ...]]] = []

    def hold(self, optimizer: Optimizer, undo: contextlib.ExitStack) -> None:
        """The step itself still runs, so that its counters advance and its state exists for a checkpoint."""
        if not self._steered:
            return
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        with quiet(), torch.no_grad():
            if not self._starts:
                self._buffers = _floating_buffers()
            for tensor in tensors:
                if id(tensor) not in self._starts and has_values(tensor):
                    self._starts[id(tensor)] = tensor, fingerprint(tensor)
            for gradient in (tensor.grad for tensor in tensors if tensor.grad is not None):
                (gradient._values() if gradient.is_sparse else local(gradient)).zero_()
        for group in optimizer.param_groups:
            for name in MOVERS:
                own = group.get(name)
                if isinstance(own, (float, Tensor)):
                    group[name] = zero = torch.zeros_like(own) if isinstance(own, Tensor) else 0.0
                    undo.callback(_restore, group, name, zero, own)

    def weights_moved(self) -> bool:
        starts = self._starts.values()
        return not self._steered or any(has_values(t) and fingerprint(t) != before for t, before in starts)

    def drifting_buffer(self) -> str | None:
        """The name of one that has changed. A router's bias, say, gathers the rounding of every step."""
        for module, name, before in self._buffers:
            now = vars(module)["_buffers"].get(name)
            if now is not None and has_values(now) and fingerprint(now) != before:
                return f"{naming.class_name(module)}.{name}"
        return None


def _floating_buffers() -> list[tuple[nn.Module, str, tuple[Any, ...]]]:
    """Less a batch norm's statistics, which training does not read."""
    modules = (module for model in naming.live_models() for module in model)
    return [
        (module, name, fingerprint(buffer))
        for module in modules
        if not isinstance(module, nn.modules.batchnorm._NormBase)
        for name, buffer in vars(module).get("_buffers", {}).items()
        if buffer is not None and buffer.is_floating_point() and has_values(buffer)
    ]


def _restore(group: dict[str, Any], name: str, zero: Any, own: Any) -> None:
    if group[name] is zero:  # else the optimizer keeps its own schedule
        group[name] = own
