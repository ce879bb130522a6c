"""Programs with no optimizer: a step is over once the weights have changed."""

from typing import Any

from torch import Tensor

from ...recorder.record import Fields
from .. import patches, placements
from ..compat import Function
from ..model import masters
from ..model.structure import Parameter
from ..tensors import fingerprint, has_values, local, same
from .context import Component, Context, guarded


class HandUpdates(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.forget()
        patches.connect(zero_grad=self._zero_grad)

    def _zero_grad(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self.keep_gradients(final=True)
        return original(*args, **kwargs)

    def forget(self) -> None:
        self._kept: dict[Parameter, tuple[Tensor, Tensor]] = {}  # each gradient, and a copy of its values
        self._final = False
        self._before: dict[Parameter, tuple[Any, ...]] = {}  # the weights' fingerprints after the last backward

    @guarded
    def keep_gradients(self, final: bool) -> None:
        """After a backward, or (`final`) just before the program clears them."""
        if masters.optimizers() or (final and not self._kept):
            return
        self.structure.report_unreadable()
        for parameter in self.structure.parameters:
            gradient = parameter.part.tensor.grad
            if gradient is not None and has_values(gradient) and (not final or bool(local(gradient).any())):
                self._kept[parameter] = gradient, placements.summand(gradient)[0].clone()
        if not final:  # `autograd.grad` leaves no gradient behind, so any trainable weight may then be next
            trainable = (p for p in self.structure.parameters if p.part.tensor.requires_grad and p.readable)
            self._before = {parameter: fingerprint(parameter.values) for parameter in self._kept or trainable}
        self._final = final

    def updated(self) -> bool:
        """If the weights have changed since the last backward, record its gradients and return True."""
        if self._before and masters.optimizers():  # it was a warm-up, before the optimizer was made
            self.forget()
        if all(not p.readable or fingerprint(p.values) == before for p, before in self._before.items()):
            return False
        self.record.note("the program updates its weights without a torch.optim optimizer, so it could not be steered")
        for parameter, (gradient, copy) in self._kept.items():
            current = parameter.part.tensor.grad
            values, ranks = placements.summand(gradient if current is None else current)
            if self._final:
                values, early = copy, False
            elif not bool(values.any()):
                values, early = copy, True
            else:  # it may have been replaced by a reduced one before it was dropped
                early = current is None and self.record.world > 1 and same(values, copy)
            fields: Fields = {"parameter": parameter.id, "partial": ranks, "early": early or None}
            if (held := placements.ranges(gradient)) != placements.ranges(parameter.part.read()):
                fields["ranges"] = held
            self.record.tensor("grad", fields, values)
        self.forget()
        return True
