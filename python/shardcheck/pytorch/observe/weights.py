"""Declares parameters before they are trained, and records their values at each step."""

from collections.abc import Iterable

from torch import Tensor

from ..model import masters, together
from ..model.structure import Node, Parameter
from ..tensors import fingerprint, sample
from .context import Component, Context

NEAR = 0.5  # of their size: weights that have moved less were not loaded anew
_WEIGHT = b'{"phase":"weight","parameter":%d}'


class Weights(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._samples: dict[Parameter, Tensor] = {}  # of the weights at the first backward

    def before_pass(self, root: Node, training: bool, frozen: bool = False) -> None:
        """Declare what is new or was reloaded, and start what is about to be trained."""
        first_step = self.record.step == 1
        if self.record.step == 2 and training and self.record.world > 1:
            for parameter in (p for p in root.all_parameters() if p.read_at < 2):
                parameter.before_forward = parameter.before_forward or fingerprint(parameter.values)
        if not first_step and (root.id >= 0 or not training):
            return
        self.structure.regrow(root)
        known = len(self.structure.parameters) if first_step else 0
        parameters = self.structure.declare(root.tree())
        training = training or (first_step and not frozen and self._trains_soon())
        if training and not frozen:
            parameters += self.masters.adopt()
        changed = [p for p in parameters if p.id < known and p.readable and fingerprint(p.values) != p.fingerprint]
        if changed and not self._were_perturbed(changed):
            self._samples.clear()
            for parameter in changed:
                self.structure.write(parameter)
        if frozen:
            self.record.call("place", False)
        waiting = _mark_started(parameters) if training else self._not_pinned(parameters)
        for intervention in self.interventions if waiting else ():
            intervention.start(waiting)

    def _trains_soon(self) -> bool:
        """A pass without gradients may feed the step, and must then see the same weights in every micro-batch."""
        return self.record.plan.steer and bool(masters.optimizers()) and self.record.follows_format_3()

    def _not_pinned(self, parameters: list[Parameter]) -> list[Parameter]:
        """A model that is not about to train needs the pinned values too. As in the reference, it is not stirred."""
        waiting = [p for p in parameters if not (p.started or p.pinned)] if self.record.plan.pins else []
        for parameter in waiting:
            parameter.pinned = True
        return waiting

    def _were_perturbed(self, changed: list[Parameter]) -> bool:
        """SAM, adversarial training and line searches move the weights a little between the passes of one step."""
        moved = size = 0.0
        for parameter in changed:
            before, now = self._samples.get(parameter), sample(parameter.values)
            if before is None or before.shape != now.shape:
                return False
            if parameter.stirred and fingerprint(parameter.values) == parameter.declared:  # put back after a warm-up
                return False
            moved += float((now.float() - before.to(now.device).float()).square().sum())
            size += float(before.float().square().sum())
        return moved <= NEAR**2 * size

    def read(self, parameters: Iterable[Parameter], may_wait: bool = False) -> None:
        """Record the weights that this step has not recorded yet."""
        routine, step = self.progress.routine, self.record.step
        waiting = routine.lasting if may_wait and routine.begun and not self.record.closing else ()
        unread = {p: p.part.tensor for p in parameters if p.read_at != step and p not in waiting}
        done = together.call(self.record, "weight", together.plain(unread.items())) if routine.begun and unread else {}
        for parameter in unread:
            if parameter not in done:
                if not parameter.readable:
                    continue
                self.record.encoded_tensor(_WEIGHT % parameter.id, parameter.part.read())
            parameter.read_at = step
            if step == 1:
                self._check_lasted(parameter)
            elif step == 2:
                self.masters.check_update(parameter)
                if parameter.before_forward and not self.progress.gathers_late:
                    self.progress.gathers_late = parameter.before_forward != fingerprint(parameter.values)

    def before_backward(self) -> None:
        self.read(self._started(), may_wait=True)

    def after_backward(self) -> None:
        """A GPU is now busy for a while. A weight can wait so long if, at the first step, it was still the same."""
        routine = self.progress.routine
        if routine.begun:
            self.read(parameter for parameter in self._started() if parameter in routine.lasting)
        elif self.record.sketches() and not self.record.stepped and not routine.lasting:
            held = (parameter for parameter in self._started() if parameter.read_at and parameter.readable)
            routine.lasting = {p for p in held if fingerprint(p.values) == p.fingerprint}
        if self.record.step == 1 and not self._samples:
            self._samples = {p: sample(p.values) for p in self._started() if p.readable}
        self.masters.keep_gradients()

    def before_update(self) -> None:
        """For an optimizer that was made after the first pass, and for weights that no forward has read."""
        if not self.record.stepped:
            late = _mark_started(self.masters.adopt())
            for intervention in self.interventions:
                intervention.start_late(late)
            self.read(self._started())
            for parameter in self._started() if self.record.step == 1 else ():
                self._check_lasted(parameter)
        self.masters.settle_by_gradients()

    def _started(self) -> list[Parameter]:
        return [parameter for parameter in self.structure.parameters if parameter.started]

    def _check_lasted(self, parameter: Parameter) -> None:
        if not (now := fingerprint(parameter.values)):  # its memory is freed between uses
            return
        if parameter.stirred and now != parameter.fingerprint:
            self.record.doubt("start_overwritten", [parameter.id], stir=not self.record.plan.pins)
        parameter.fingerprint = now


def _mark_started(parameters: list[Parameter]) -> list[Parameter]:
    waiting = list(dict.fromkeys(parameter for parameter in parameters if not parameter.started))
    for parameter in waiting:
        parameter.started = True
    return waiting
