"""Records each gradient at the innermost real optimizer step, and there gives the optimizer the stand-in."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ...recorder.plan import Plan
from .. import placements, state
from ..model import masters, settings
from ..patches import Function, argument, with_argument, wrap
from ..tensors import has_values, is_distributed, local, overwrite
from ..writer import LABELS, Fields
from . import compiled, inexact_updates, sketching, unrecorded, weights

if TYPE_CHECKING:
    from ..session import Session

_running: Step | None = None


def install(plan: Plan) -> None:
    wrap(Optimizer, "_patch_step_function", _track)  # it runs for a new optimizer and for a copied one


def _track(original: Function, optimizer: Optimizer) -> None:
    masters.track(optimizer)
    for kind in type(optimizer).__mro__:
        step = vars(kind).get("step")
        if kind is not Optimizer and inspect.isfunction(step) and not hasattr(step, "watched"):
            wrap(kind, "step", compiled.outside(functools.partial(_step, kind)))
            vars(kind)["step"].watched = True
    original(optimizer)


def _calls_base_step(kind: type, final: type) -> bool:
    later = final.__mro__[final.__mro__.index(kind) + 1 :]
    if not any("step" in vars(base) for base in later if base is not Optimizer):
        return False
    functions = [inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value)]
    return any("step" in function.__code__.co_names for function in functions)


def _step(kind: type, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    global _running
    if state.finished or _calls_base_step(kind, type(optimizer)) or masters.is_wrapper(optimizer):
        return original(optimizer, *args, **kwargs)
    if unrecorded.skips_step(args, kwargs):
        return unrecorded.step(original, optimizer, *args, **kwargs)
    if _running is not None:
        if _running.optimizer is not optimizer:
            _say_unsure("one optimizer's step ran inside another's")
        return original(optimizer, *args, **kwargs)
    step = _running = Step(optimizer)
    closure = argument(args, kwargs, 0, "closure")
    if callable(closure):
        args, kwargs = with_argument(args, kwargs, 0, "closure", functools.partial(_closure, step, closure))
    else:
        _before(step)
    try:
        with step.undo:
            result = original(optimizer, *args, **kwargs)
    finally:
        _running = None
    _after(step)
    return result


def _closure(step: Step, closure: Function) -> Any:
    loss = closure()
    if step.begun:
        _say_unsure("the optimizer evaluates its closure more than once in a step")
    else:
        _before(step)
    return loss


@state.guarded
def _say_unsure(session: Session, text: str) -> None:
    session.unsure(text)


def _collectives() -> int:
    """How many collectives this rank has started, whoever started them."""
    if not dist.is_available() or not dist.is_initialized():
        return 0
    total = 0
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        with contextlib.suppress(RuntimeError, AttributeError):  # not every backend counts
            total += group._get_sequence_number_for_group()
    return total


class Step:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.begun = False
        self.groups: list[tuple[dict[str, Any], Fields]] = []  # with their events
        self.draws: inexact_updates.Draws | None = None  # None if the step is not recorded
        self.collectives = 0
        self.undo = contextlib.ExitStack()
        self.spent: list[Tensor] = []  # stand-ins that took the place of gradients which were not kept


@state.guarded
def _before(session: Session, step: Step) -> None:
    step.begun = True
    optimizer = step.optimizer
    if session.closing:
        session.finish()
        return
    found_inf = getattr(optimizer, "found_inf", None)  # a fused step under a GradScaler, which skips by itself
    if not session.trained or (found_inf is not None and bool(found_inf.any())):
        return
    _start_late(session)
    session.masters.lookalikes.settle_by_gradients()
    if session.plan.pins:
        step.undo.enter_context(_pinned_groups(session, optimizer))
    grad_scale = getattr(optimizer, "grad_scale", None)
    scale = None if grad_scale is None else float(grad_scale)
    if scale is not None and session.plan.steer:
        optimizer.grad_scale = None  # type: ignore[attr-defined]
    for group in optimizer.param_groups:
        by_type: dict[torch.dtype, list[int]] = {}
        for tensor in group["params"]:
            runs = session.masters.runs(tensor)
            by_type.setdefault(tensor.dtype, []).extend(run.parameter.id for run in runs)
            if tensor.grad is not None and has_values(tensor.grad):
                _record_gradient(session, tensor, tensor.grad, runs, scale)
                if session.plan.steer:
                    _steer(session, step, tensor, tensor.grad, runs)
        shared = {"class": type(optimizer).__name__, "settings": settings.of_group(group)}
        for dtype, ids in by_type.items():
            if ids and dtype in LABELS:
                step.groups.append((group, shared | {"parameters": list(dict.fromkeys(ids)), "dtype": LABELS[dtype]}))
    step.collectives = _collectives()
    step.draws = inexact_updates.Draws(optimizer)


def _start_late(session: Session) -> None:
    """For an optimizer that was made after the first pass, and for weights that no forward has read."""
    if session.stepped:
        return
    if session.backwards.unscaled and session.plan.steer:
        session.unsure("the optimizer was made after `backward`, too late to scale the loss")
    for parameter in session.masters.adopt(late=True):
        parameter.started = True
    session.masters.start()
    started = [parameter for parameter in session.structure.parameters if parameter.started]
    weights.read(session, started)
    if session.step == 1:
        for parameter in started:
            weights.check_lasted(session, parameter)


def _record_gradient(
    session: Session, tensor: Tensor, gradient: Tensor, runs: list[masters.Run], scale: float | None
) -> None:
    values, ranks = placements.summand(gradient)
    for run in runs:
        parameter = run.parameter
        fields: Fields = {"parameter": parameter.id, "scale": scale, "partial": ranks}
        if tensor is parameter.part.tensor:
            if (held := placements.ranges(gradient)) != placements.ranges(tensor):
                fields["ranges"] = held
            norm = session.backwards.norms.get(parameter)
            if norm is not None and (norm.is_cpu or not session.recorder.sketches()) and bool(norm.isfinite()):
                fields["backward_norm"] = float(norm) / (session.backwards.scale or 1) * (scale or 1)
            session.recorder.tensor("grad", fields, values)
        elif run.count == parameter.values.numel():
            session.recorder.tensor("grad", fields, run.of(values).view(parameter.values.shape))
        else:
            session.recorder.tensor("grad", fields | {"first": run.first}, run.of(values))
            session.gathers_late = True  # or may: the rest of this weight comes from other ranks


def _steer(session: Session, step: Step, tensor: Tensor, own: Tensor, runs: list[masters.Run]) -> None:
    """The program gets its own gradient back after the step, so that one which it never clears still shows."""
    misplaced = is_distributed(own) and own.placements != tensor.placements  # type: ignore[attr-defined]
    if own.is_sparse:
        _steer_sparse(session, tensor, own, runs)
        return
    given = torch.zeros_like(tensor, dtype=own.dtype) if misplaced else own
    kept = None if misplaced or session.recorder.sketches() else local(own).to("cpu", copy=True)
    values = local(given).contiguous()
    for run in runs:
        whole = run.count == values.numel()
        session.recorder.stand_in(run.parameter.id, run.first, values if whole else run.of(values))
    overwrite(given, values)
    tensor.grad = given

    def give_back() -> None:
        if tensor.grad is not given or not has_values(given):
            return
        if misplaced:
            tensor.grad = own
        elif kept is None:
            step.spent.append(given)
        elif bool(local(given).any()):  # some optimizers clear the gradient themselves
            overwrite(own, kept.mul_(session.backwards.next_factor / session.backwards.latest_factor))

    step.undo.callback(give_back)


def _steer_sparse(session: Session, tensor: Tensor, own: Tensor, runs: list[masters.Run]) -> None:
    values = local(own)
    for run in runs:
        session.recorder.stand_in(run.parameter.id, run.first, run.of(values))
    tensor.grad = values.to_sparse(own.sparse_dim())


@contextlib.contextmanager
def _pinned_groups(session: Session, optimizer: Optimizer) -> Iterator[None]:
    """Split the groups for one step, so that each tensor gets the settings of its parameter in the reference."""
    own = optimizer.param_groups
    split: dict[tuple[int, str], dict[str, Any]] = {}
    for index, group in enumerate(own):
        for tensor in group["params"]:
            pins = [session.pinned("parameter", run.parameter.id) or {} for run in session.masters.runs(tensor)]
            if any(pin != pins[0] for pin in pins):
                session.unsure("a flat shard holds parameters whose optimizer settings differ in the reference")
            pin = {name: value for name, value in (pins[0] if pins else {}).items() if name in group}
            pin = {name: tuple(value) if isinstance(value, list) else value for name, value in pin.items()}
            split.setdefault((index, repr(pin)), group | pin | {"params": []})["params"].append(tensor)
    optimizer.param_groups = list(split.values())
    try:
        yield
    finally:
        optimizer.param_groups = own
        for (index, _), group in split.items():
            if "step" in group:  # fused optimizers count here
                own[index]["step"] = group["step"]


@state.guarded
def _after(session: Session, step: Step) -> None:
    if not step.begun:
        session.unsure("the optimizer never called its closure, so its gradients were not seen")
    if step.draws is None:
        return
    draws = step.draws.happened()
    sketching.leave_something(step.spent, session.backwards.next_factor)
    reduces = _collectives() != step.collectives
    for group, event in step.groups:
        bits = inexact_updates.state_bits(step.optimizer, group)
        session.recorder.event(
            "optimizer", event | {"reduces": reduces or None, "draws": draws or None, "state_bits": bits}
        )
    session.stepped = True
