"""Takes the program through an audit's four steps, and writes what its backward passes and updates show.

Step 1 runs as it is. Step 2 has an idle clip, and its passes are replayed before its update. In steps 3 and 4 the loss
is made large, so that a clip must act.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...recorder.record import Fields
from .. import patches, placements
from ..compat import Function
from ..intervene.loss_factor import LossFactor
from ..model import masters
from ..model.masters import Run
from ..model.structure import Parameter
from ..observe.context import Backward, Context, Intervention, Update, guarded
from ..patches import argument
from ..tensors import has_values, local
from . import updates
from .passes import Replays
from .record import PROBED_STEP, AuditRecord, caller, digest, samples, sums, total, wide
from .slopes import Directions

FACTORS = {2: 2.0**-16, 3: 2.0**6, 4: 2.0**7}
FP16_FACTORS = {2: 2.0**-4}


class Factors(LossFactor):
    ended = False  # the program has skipped a step, perhaps for its large gradient

    def _factor_now(self) -> float:
        factor = (FP16_FACTORS if self.progress.compute == torch.float16 else FACTORS).get(self.record.step, 1.0)
        return min(factor, 1.0) if self.ended else factor

    def before_update(self, update: Update) -> None:
        """Without a clip, a large loss would throw the weights far away."""
        if self.progress.loss_factor > 1:
            updates.slow_down(update, self.progress.loss_factor)


class Probes(Intervention):
    record: AuditRecord

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.factors, self.replays = Factors(context), Replays(context)
        self._accumulation = self.progress.accumulation
        self._directions: Directions | None = None
        self._first_optimizers: list[Optimizer] = []
        patches.connect(scaler_step=functools.partial(self._scaler_step, patches.handler("scaler_step")))

    def before_backward(self, backward: Backward) -> None:
        if self.progress.accumulation is not self._accumulation:  # a new step, or the gradients were dropped
            self._accumulation = self.progress.accumulation
            self.factors.ended |= self.replays.backwards > 0 and self.record.step > PROBED_STEP
            missed = self.replays.slopes.missed
            self.replays.slopes.forget()
            self.replays.slopes.missed = missed
        self.factors.before_backward(backward)
        fields: Fields = {"caller": caller(), "factor": self.progress.loss_factor, "scale": self.progress.loss_scale}
        losses = [(backward.roots[index], backward.seeds[index]) for index in backward.losses]
        fields["loss"] = sum(float(total(wide(root) * (1 if seed is None else wide(seed)))) for root, seed in losses)
        if self.replays.attempt in (PROBED_STEP, PROBED_STEP + 1) and not self.replays.backwards:
            fields["leftover"] = self._with_gradient(self.structure.parameters)
        if self.replays.attempt == PROBED_STEP:
            self.replays.slopes.watch(backward, fields["caller"])
            backward.undo.callback(self._after_backward)
        self.replays.backwards += 1
        self.record.event("backward", fields)

    def _with_gradient(self, parameters: list[Parameter]) -> list[int]:
        held = ((parameter.id, self.structure.gradient(parameter)) for parameter in parameters)
        return [number for number, gradient in held if gradient is not None and bool(local(gradient).any())]

    def before_early_backward(self, roots: list[Any], undo: contextlib.ExitStack) -> None:
        self.factors.before_early_backward(roots, undo)
        if self.replays.attempt == PROBED_STEP:
            self.replays.slopes.missed = "a function runs backward inside its forward"

    @guarded
    def _after_backward(self) -> None:
        for parameter in self.structure.parameters:
            if (gradient := self.structure.gradient(parameter)) is not None:
                self.replays.reduced[parameter] = sums(gradient)

    def _scaler_step(self, observed: Function, *args: Any, **kwargs: Any) -> Any:
        """Every rank gets here, also one that skips its update."""
        self._end_attempt(argument(args, kwargs, 2, "optimizer"))
        return observed(*args, **kwargs)

    def before_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if self.record.step == 1:
            self._first_optimizers.append(optimizer)
        self._end_attempt(optimizer)
        self.factors.before_update(update)
        held = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]
        strays = [tensor for tensor in held if tensor.grad is None and not self.structure.parameter(tensor)]
        strays += [p.part.tensor for p in self.masters.free if p.part.tensor.grad is None]
        updated = self._held(optimizer) if strays else None
        left_out = [p for p in self.structure.parameters if updated is not None and p not in updated]
        self.record.event("update", {"strays": len(strays), "left_out": self._with_gradient(left_out)})
        if self.record.step <= PROBED_STEP:
            update.undo.callback(self._after_update, list(updates.before(optimizer, self.masters)))

    @guarded
    def _after_update(self, sampled: list[tuple[Tensor, Fields]]) -> None:
        for tensor, fields in sampled:
            if has_values(tensor):
                self.record.measured("formula", fields | {"after": samples(tensor)})

    def gradient(self, update: Update, tensor: Tensor, gradient: Tensor, runs: list[Run]) -> None:
        values, ranks = placements.summand(gradient)
        held = placements.ranges(tensor)
        misplaced = placements.ranges(gradient) != held
        if misplaced and held and not ranks and values.shape == tensor.shape:  # whole, for a weight that is split
            for axis, spans in enumerate(held):
                values = torch.cat([values.narrow(axis, first, count) for first, count in spans], axis)
            misplaced = False
        if misplaced:
            for run in runs:  # only a collective could put it together
                self.record.event("gradient", {"parameter": run.parameter.id, "partial": True, "count": run.count})
            return
        scale, directions = getattr(update.optimizer, "grad_scale", None), self._directions
        for run in runs:
            parameter, own = run.parameter, wide(run.of(values)) / (1 if scale is None else float(scale))
            fields: Fields = {"parameter": parameter.id, "first": run.first, "samples": samples(own)}
            fields["partial"] = bool(ranks) or None
            if directions and parameter in directions.of:
                step = directions.step(parameter).reshape(-1)[run.first : run.first + run.count]
                fields["slope"] = total(own * step.to(own.device))
            if directions and parameter in self.replays.reduced and tensor is parameter.part.tensor:
                fields["before"] = self.replays.reduced[parameter]
            fields["flat"] = tensor is not parameter.part.tensor or None
            self.record.measured("gradient", fields | digest(own))

    @guarded
    def _end_attempt(self, optimizer: Optimizer) -> None:
        if self.replays.backwards:
            probed = self.replays.attempt == PROBED_STEP
            self._directions = self.replays.probe(self._stepped(optimizer)) if probed else None
            self.replays.attempt, self.replays.backwards = self.replays.attempt + 1, 0

    def _held(self, optimizer: Optimizer) -> dict[Parameter, bool]:
        """The weights of all optimizers, and whether each is updated along with this one's."""
        together = self._first_optimizers if optimizer in self._first_optimizers else [optimizer]
        held: dict[Parameter, bool] = {}
        for one in masters.optimizers():
            steps = one in together or masters.is_wrapper(optimizer)
            for tensor in (tensor for group in one.param_groups for tensor in group["params"]):
                held |= {run.parameter: steps or held.get(run.parameter, False) for run in self.masters.runs(tensor)}
        return held

    def _stepped(self, optimizer: Optimizer) -> list[Parameter]:
        """The weights that this step trains. With a sharded optimizer, other ranks hold the rest."""
        held = self._held(optimizer)
        sharded = self.record.world > 1 and (bool(self.masters.mapped) or masters.any_wrapper())
        trainable = (p for p in self.structure.parameters if p.part.tensor.requires_grad and p.readable)
        return [p for p in trainable if held.get(p, sharded) and p.values.is_floating_point()]
