"""Records an unchanged PyTorch program, and steers it where the plan says so. docs/capture.md describes how."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def install() -> None:
    """Start watching. Call it once PyTorch is imported; with no plan in the environment it does nothing."""
    from . import state

    path = os.environ.get("SHARDCHECK_PLAN")
    if not path or state.plan is not None:
        return
    from ..recorder.plan import Plan
    from .intervene import injected_losses, kinks, routing
    from .observe import backward, batches, calls, clipping, compiled, optimizers, randomness, unrecorded

    plan = state.plan = Plan.read(path)
    for part in (calls, compiled, batches, backward, optimizers, clipping, randomness, unrecorded):
        part.install(plan)
    if plan.steer:
        routing.install()
        injected_losses.install()
    if plan.twin:
        kinks.install()


def tap(name: str, tensor: Tensor) -> Tensor:
    """Record `tensor` and its gradient as the output of a module called `name`, and return it."""
    from .observe import calls

    calls.tap(name, tensor)
    return tensor
