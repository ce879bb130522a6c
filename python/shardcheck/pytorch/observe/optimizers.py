"""Records each gradient, and the optimizer's settings, at the innermost real optimizer step."""

import dataclasses
import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...recorder.record import Fields
from .. import compat, patches, placements
from ..model import masters, settings, together
from ..model.masters import Run
from ..model.structure import Parameter
from ..patches import Function, argument, with_argument
from ..record import LABELS
from ..tensors import has_values
from . import randomness
from .context import Component, Context, Update, guarded
from .steps import Steps
from .weights import Weights


def _new_optimizer(original: Function, optimizer: Optimizer) -> None:
    masters.track(optimizer)
    for kind in type(optimizer).__mro__:
        if kind is not Optimizer and inspect.isfunction(vars(kind).get("step")):
            patches.attach("step", kind, kind)
    original(optimizer)


def _calls_base_step(kind: type, final: type) -> bool:
    later = final.__mro__[final.__mro__.index(kind) + 1 :]
    if not any("step" in vars(base) for base in later if base is not Optimizer):
        return False
    functions = [inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value)]
    names = (function.__code__.co_names for function in functions)
    return any("step" in used and masters.HELPER not in used for used in names)


class Updates(Component):
    def __init__(self, context: Context, steps: Steps, weights: Weights) -> None:
        super().__init__(context)
        self.steps, self.weights = steps, weights
        # Of the running update, if it is recorded: its groups with their events, and the state before it.
        self._groups: list[tuple[dict[str, Any], Fields]] = []
        self._collectives = 0
        self._state_bits: dict[tuple[int, int], int | None] = {}
        self._generators: tuple[Any, ...] = ()
        patches.connect(new_optimizer=_new_optimizer, step=self._step)

    def _step(self, kind: type, original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self.record.is_over or _calls_base_step(kind, type(optimizer)) or masters.is_wrapper(optimizer):
            return original(optimizer, *args, **kwargs)
        if self.progress.update is not None:
            if optimizer not in (self.progress.update.optimizer, masters.helper_of(self.progress.update.optimizer)):
                self.record.doubt("nested_step")
            return original(optimizer, *args, **kwargs)
        closure = argument(args, kwargs, 0, "closure")
        skipped = self.steps.skips_pass() if callable(closure) else self.steps.skipping  # it holds passes
        before = self.steps.before_skipped_update if skipped else self._before
        update = self.progress.update = Update(optimizer)
        self._groups, self._generators = [], ()

        def closure_then_before() -> Any:
            loss = closure()
            before(update)
            return loss

        with update.undo:
            update.undo.callback(setattr, self.progress, "update", None)
            if callable(closure):
                args, kwargs = with_argument(args, kwargs, 0, "closure", closure_then_before)
            else:
                before(update)
            result = original(optimizer, *args, **kwargs)
        self._after(update)
        return result

    def replayed(self, optimizer: Optimizer) -> None:
        """A CUDA graph has taken its step, so the weights must not be read again."""
        update, self._groups, self.record.stepped = Update(optimizer), [], True
        with update.undo:
            self._before(update)
        self._after(update)

    @guarded
    def _before(self, update: Update) -> None:
        if update.begun:
            self.record.doubt("closure_repeated")
            return
        update.begun = True
        if self.record.closing:
            self.steps.finish()
        elif self.progress.trained and not update.overflowed():
            self.sources.call("step")
            self.weights.before_update()
            self.steps.ledger.before_update()
            grad_scale = getattr(update.optimizer, "grad_scale", None)  # which a fused step removes by itself
            for intervention in self.interventions:
                intervention.before_update(update)
            scale = None if grad_scale is None else float(grad_scale)
            for group in update.optimizer.param_groups:
                self._record_group(update, group, scale)
            self.record.call("device_send")
            self._collectives, self._generators = compat.count_collectives(), randomness.mark(update.optimizer)

    def _record_group(self, update: Update, group: dict[str, Any], scale: float | None) -> None:
        by_type: dict[torch.dtype, list[int]] = {}
        norms, taken = self.progress.accumulation.norms, self.progress.accumulation.taken
        done = self._record_together(update, group["params"]) if scale is None and not taken else {}
        for tensor in group["params"]:
            if (parameter := done.get(id(tensor))) is not None:
                by_type.setdefault(tensor.dtype, []).append(parameter.id)
                continue
            runs, gradient = self.masters.runs(tensor), tensor.grad
            ids = by_type.setdefault(compat.real_type(tensor.dtype), [])
            for run in runs:
                ids.append(run.parameter.id)
                if run.parameter in self.masters.free and gradient is not None and run.parameter not in norms:
                    self.record.doubt("untraced_tensor", [run.parameter.id])
            readable = gradient is not None and has_values(gradient)
            if not (readable and self.structure.parameter(tensor)):
                self.structure.report_unreadable([tensor])
            if taken and any(run.parameter in taken for run in runs):
                self._record_taken(update, tensor, runs)
            elif readable:
                self._record_gradient(tensor, gradient, runs, scale)
                for intervention in self.interventions:
                    intervention.gradient(update, tensor, gradient, runs)
        shared = {"class": type(update.optimizer).__name__, "settings": settings.of_group(group)}
        for dtype, ids in by_type.items():
            if ids and dtype in LABELS:
                self._groups.append((group, shared | {"parameters": list(dict.fromkeys(ids)), "dtype": LABELS[dtype]}))

    def _record_together(self, update: Update, tensors: list[Tensor]) -> dict[int, Parameter]:
        """Returns the parameters whose gradients need nothing more, by their tensors' identities."""
        if not self.record.sketches() or self.masters.mapped or self.masters.free:
            return {}
        held = together.plain((p, p.part.tensor.grad) for p in map(self.structure.parameter, tensors) if p)
        done = together.call(self.record, "grad", held, [self._backward_norm(parameter) for parameter in held])
        for intervention in self.interventions:
            intervention.gradients_together(update, done)
        return {id(parameter.part.tensor): parameter for parameter in done}

    def _backward_norm(self, parameter: Parameter) -> float:
        norm = self.progress.accumulation.norms.get(parameter)
        known = norm is not None and (norm.is_cpu or not self.record.sketches())
        return float(norm) / (self.progress.loss_scale or 1) if known else math.nan  # type: ignore[arg-type]

    def _record_taken(self, update: Update, tensor: Tensor, runs: list[Run]) -> None:
        """All that Muon read of each, though this rank may update only a part."""
        taken = self.progress.accumulation.taken
        for run in (run for run in runs if run.parameter in taken):
            gradient = taken[run.parameter]
            self.record.tensor("grad", {"parameter": run.parameter.id}, gradient)
            self.progress.gathers_late |= run.count != gradient.numel()
            for intervention in self.interventions:
                intervention.gradient(update, tensor, gradient, [dataclasses.replace(run, offset=run.first)])

    def _record_gradient(self, tensor: Tensor, gradient: Tensor, runs: list[Run], scale: float | None) -> None:
        values, ranks = placements.summand(gradient)
        for run in runs:
            parameter = run.parameter
            fields: Fields = {"parameter": parameter.id, "scale": scale, "partial": ranks}
            if tensor is parameter.part.tensor:
                if (held := placements.ranges(gradient)) != placements.ranges(tensor):
                    fields["ranges"] = held
                if math.isfinite(norm := self._backward_norm(parameter)):
                    fields["backward_norm"] = norm * (scale or 1)
                self.record.tensor("grad", fields, values)
            elif run.count == parameter.values.numel():
                self.record.tensor("grad", fields, run.of(values).view(parameter.values.shape))
            else:
                self.record.tensor("grad", fields | {"first": run.first}, run.of(values))
                self.progress.gathers_late = True  # or may: the rest of this weight comes from other ranks

    @guarded
    def _after(self, update: Update) -> None:
        if not update.begun:
            self.record.doubt("closure_unused")
        if not self._generators:
            return
        optimizer, reduces = update.optimizer, compat.count_collectives() != self._collectives
        draws = randomness.mark(optimizer) != self._generators or randomness.rounds_stochastically(optimizer)
        facts = {
            "reduces": reduces or None,
            "draws": draws or None,
            "blockwise": settings.is_blockwise(optimizer) or None,
        }
        for group, event in self._groups:
            key = id(group), len(optimizer.state)
            if key not in self._state_bits or not self.progress.routine.begun:
                self._state_bits[key] = settings.state_bits(optimizer, group)
            self.record.event("optimizer", event | facts | {"state_bits": self._state_bits[key]})
        self.record.stepped = True
