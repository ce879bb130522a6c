"""Gives the optimizer a stand-in for each gradient, which is the same in both runs."""

import torch
from torch import Tensor

from .. import compat
from ..model import together
from ..model.masters import Run
from ..model.structure import Parameter
from ..observe.context import Context, Intervention, Update, guarded
from ..tensors import has_values, is_distributed, local, local_or_itself, overwrite
from .loss_factor import odd_part

LEFTOVER = 2.0**-3  # of the stand-in's size, which leaves about that of a real gradient


class StandIns(Intervention):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._spent: list[tuple[Tensor, Tensor]] = []  # the tensors whose gradients were not kept, with stand-ins
        self._spent_together: dict[Parameter, Tensor] = {}

    def before_update(self, update: Update) -> None:
        if getattr(update.optimizer, "grad_scale", None) is not None:
            update.optimizer.grad_scale = None  # type: ignore[attr-defined]
        update.undo.callback(self._leave_something)

    def gradient(self, update: Update, tensor: Tensor, gradient: Tensor, runs: list[Run]) -> None:
        """The program gets its own gradient back after the step, so that one which it never clears still shows."""
        if any(run.parameter in self.progress.accumulation.taken for run in runs):
            return  # it has had its stand-in
        if gradient.is_sparse:
            tensor.grad = self._fill(local(gradient), runs).to_sparse(gradient.sparse_dim())
            update.undo.callback(self._give_back_sparse, tensor, tensor.grad, gradient)
            return
        misplaced = is_distributed(gradient) and gradient.placements != tensor.placements  # type: ignore[attr-defined]
        given = torch.zeros_like(tensor, dtype=gradient.dtype) if misplaced else gradient
        kept = None if misplaced or self.record.sketches() else local(gradient).to("cpu", copy=True)
        filled = self._fill(local_or_itself(given).contiguous(), runs)
        if filled is not given:
            overwrite(given, filled)
        if kept is None and not misplaced:
            self._spent.append((tensor, given))
            return
        tensor.grad = given

        def give_back() -> None:
            if tensor.grad is not given or not has_values(given):
                return
            if kept is None:
                tensor.grad = gradient
            elif bool(local(given).any()):  # some optimizers clear the gradient themselves
                overwrite(gradient, kept.mul_(self._next_factor() / self.progress.loss_factor))

        update.undo.callback(give_back)

    def gradients_together(self, update: Update, recorded: dict[Parameter, Tensor]) -> None:
        self._spent_together |= together.call(self.record, "stand_in", recorded)

    def early_gradient(self, parameter: Parameter, gradient: Tensor) -> None:
        self.record.stand_in(parameter.id, 0, gradient)

    def _give_back_sparse(self, tensor: Tensor, given: Tensor, own: Tensor) -> None:
        if tensor.grad is given:
            tensor.grad = own * (self._next_factor() / self.progress.loss_factor)

    def _fill(self, values: Tensor, runs: list[Run]) -> Tensor:
        for run in runs:
            self.record.stand_in(run.parameter.id, run.first, values if run.count == values.numel() else run.of(values))
        return values

    def _next_factor(self) -> float:
        """A gradient that the program fails to clear must be left at the next step's scale, or it would not show."""
        factor = self.progress.loss_factor
        return odd_part(factor) if self.record.step == self.record.plan.steps - 1 else factor

    @guarded
    def _leave_something(self) -> None:
        """With sketches the program's gradients are gone. Small ones take their place, so one never cleared shows."""
        left = [local(given) for tensor, given in self._spent if tensor.grad is given and has_values(given)]
        left += together.plain(
            item for item in self._spent_together.items() if item[0].part.tensor.grad is item[1]
        ).values()
        self._spent, self._spent_together = [], {}
        if left:
            with torch.no_grad():
                compat.multiply_all(left, LEFTOVER * self._next_factor())
