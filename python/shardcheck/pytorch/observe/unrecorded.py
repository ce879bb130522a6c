"""Counts the optimizer steps that are not recorded: those before `--from-step`, and all of a replica watch."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from ...recorder.plan import Plan
from .. import state
from ..intervene.lead_in import LeadIn
from ..patches import Function, argument, with_argument

if TYPE_CHECKING:
    from ..session import Session
    from .replicas import ReplicaWatch


class _Clock:
    """A step ends at the next pass, or when the same tensors are updated again. DeepSpeed updates group by group."""

    def __init__(self) -> None:
        self.begun = 0
        self._stepped: set[tuple[int, ...]] = set()

    def end_step(self) -> None:
        self._stepped.clear()

    def begins_step(self, optimizer: Optimizer) -> bool:
        updated = tuple(id(tensor) for group in optimizer.param_groups for tensor in group["params"][:1])
        if updated and updated in self._stepped:
            self.end_step()
        first = not self._stepped
        self._stepped.add(updated)
        self.begun += first
        return first


_running = False
_stepping = False
_clock = _Clock()
_lead_in: LeadIn | None = None
_watch: ReplicaWatch | None = None


def install(plan: Plan) -> None:
    global _running, _lead_in, _watch
    if plan.watch_replicas:
        from .replicas import ReplicaWatch

        _running, _watch = True, ReplicaWatch(plan)
    elif plan.from_step > 1:
        _running, _lead_in = True, LeadIn(plan)


def skips_pass() -> bool:
    """Called as a module is entered. The first one after the lead-in ends it."""
    global _running
    if _running and not _stepping and not state.in_backward():
        _clock.end_step()
        _running = _lead_in is None or _clock.begun < _lead_in.steps
    return _running


def skips_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Given the arguments of an optimizer's step. A closure holds the step's passes."""
    return skips_pass() if _running and callable(argument(args, kwargs, 0, "closure")) else _running


def report(session: Session) -> None:
    if _lead_in is None:
        return
    session.recorder.event("lead_in", {"steps": _clock.begun, "moved": _lead_in.weights_moved()})
    if name := _lead_in.drifting_buffer():
        session.unsure(f"the buffer `{name}` changed before the recorded steps, so it may differ between the runs")


def step(original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    global _stepping
    if _stepping:
        return original(optimizer, *args, **kwargs)
    undo = contextlib.ExitStack()
    closure = argument(args, kwargs, 0, "closure")
    if callable(closure):
        counted = False

        def then_count() -> Any:
            nonlocal counted
            loss = closure()
            _before_update(optimizer, undo, count=not counted)
            counted = True
            return loss

        args, kwargs = with_argument(args, kwargs, 0, "closure", then_count)
    else:
        _before_update(optimizer, undo, count=True)
    _stepping = True
    try:
        with undo:
            return original(optimizer, *args, **kwargs)
    finally:
        _stepping = False


def _before_update(optimizer: Optimizer, undo: contextlib.ExitStack, count: bool) -> None:
    found_inf = getattr(optimizer, "found_inf", None)  # a fused step under a GradScaler, which skips by itself
    if found_inf is not None and bool(found_inf.any()):
        return
    if count and _clock.begins_step(optimizer) and _watch is not None:
        _watch.read(_clock.begun - 1)
    if _lead_in is not None:
        _lead_in.hold(optimizer, undo)
