"""Checks master copies that were matched by order alone, since several parameters start with the same values."""

import torch
from torch import Tensor

from ..record import TensorRecord
from ..tensors import local
from .masters import Masters
from .structure import Parameter, Structure

SAME_DIRECTION = 0.9999
CLEARLY_CLOSER = 0.25  # in cosine: a rank's own gradient is only a part of the reduced one


class Lookalikes:
    def __init__(self, record: TensorRecord, structure: Structure, masters: Masters) -> None:
        self.record, self.structure, self.guesses = record, structure, masters.guesses
        self._gradients: dict[Parameter, Tensor] = {}

    def keep_gradients(self) -> None:
        """After a backward of the first step: the program may drop them before its optimizer runs."""
        if self.record.step == 1 and self.guesses:
            alike = [run.parameter.fingerprint for _, run in self.guesses]
            for parameter in self.structure.parameters:
                if parameter.fingerprint in alike and parameter.part.tensor.grad is not None:
                    self._gradients[parameter] = parameter.part.tensor.grad

    def settle_by_gradients(self) -> None:
        """At the first step: a copy's gradient points the way that its own parameter's does."""
        for tensor, run in self.guesses if self._gradients else ():
            if tensor.grad is None or run.parameter not in self._gradients:
                continue
            given = run.of(local(tensor.grad)).double()
            cosines = {
                parameter: _cosine(given, local(gradient).reshape(-1)[run.first : run.first + run.count])
                for parameter, gradient in self._gradients.items()
                if parameter.fingerprint == run.parameter.fingerprint
            }
            best = max(cosines, key=cosines.__getitem__)
            if cosines[best] > SAME_DIRECTION > cosines[run.parameter]:
                run.parameter = best
            elif cosines[best] > cosines[run.parameter] + CLEARLY_CLOSER:
                self.record.doubt("lookalikes", [run.parameter.id, best.id])

    def check_update(self, parameter: Parameter) -> None:
        """After the first update: a parameter has the values of the copy that really stands for it."""
        self._gradients.clear()
        if not all(run.agrees(local(tensor)) for tensor, run in self.guesses if run.parameter is parameter):
            self.record.doubt("lookalikes", [parameter.id])


def _cosine(a: Tensor, b: Tensor) -> float:
    b = b.to(a)
    return float(torch.nan_to_num(a @ b / (a.norm() * b.norm())))
