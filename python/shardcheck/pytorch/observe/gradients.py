"""What each backward leaves: its gradients' norms, the program's loss scale, and whether they are dropped unused."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .. import patches
from ..compat import Function
from ..model.structure import Parameter
from ..tensors import local
from .base import Component, Context
from .by_hand import HandUpdates
from .clipping import Clipping
from .progress import Accumulation

IDLE = 0.5  # a loss factor up to this keeps the clip idle

_scalers: weakref.WeakSet[Any] = weakref.WeakSet()


def _new_scaler(original: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    _scalers.add(scaler)


def _norm(gradient: Tensor) -> Tensor:
    values = local(gradient)
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.float32 if values.is_mps else torch.float64)
    return norm


def _norms_without_waiting(gradients: dict[Parameter, Tensor], loss_factor: float) -> dict[Parameter, Tensor]:
    """For sketches. Only a clip that acts is judged by the norms, so at other steps they stay on their device."""
    alike: dict[tuple[torch.device, torch.dtype], list[Parameter]] = defaultdict(list)
    for key, gradient in gradients.items():
        alike[gradient.device, gradient.dtype].append(key)
    found: dict[Parameter, Tensor] = {}
    for (_, dtype), keys in alike.items():
        wide = torch.promote_types(dtype, torch.float32)
        sizes = [torch.linalg.vector_norm(local(gradients[key]), dtype=wide) for key in keys]
        found.update(zip(keys, torch.stack(sizes).cpu().unbind() if loss_factor > IDLE else sizes, strict=True))
    return found


class Gradients(Component):
    def __init__(self, context: Context, by_hand: HandUpdates, clipping: Clipping) -> None:
        super().__init__(context)
        self.by_hand, self.clipping = by_hand, clipping
        patches.connect(new_scaler=_new_scaler, scaler_step=self._scaler_step)

    def _scaler_step(self, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self.progress.accumulation.scaler_stepped |= self.record.is_open and scaler.is_enabled()
        return result

    def loss_scale(self) -> float | None:
        for adapter in self.adapters:
            if (scale := adapter.loss_scale()) is not None:
                return scale
        return next((float(scaler.get_scale()) for scaler in _scalers if scaler.is_enabled()), None)

    def after_backward(self) -> None:
        held = ((parameter, self.structure.gradient(parameter)) for parameter in self.structure.parameters)
        gradients = {parameter: gradient for parameter, gradient in held if gradient is not None}
        if self.record.sketches():
            self.progress.accumulation.norms |= _norms_without_waiting(gradients, self.progress.loss_factor)
        else:
            self.progress.accumulation.norms |= {key: _norm(gradient) for key, gradient in gradients.items()}
        self.clipping.read_adapters()
        for cause in (cause for adapter in self.adapters for cause in adapter.doubts()):
            self.record.doubt(cause)
        self.by_hand.keep_gradients(final=False)

    def check_cleared(self) -> None:
        """Write `cleared` if the step was skipped, or the gradients that the last backward left are gone."""
        progress, norms = self.progress, self.progress.accumulation.norms
        skipped = progress.accumulation.scaler_stepped or any(adapter.skipped_step() for adapter in self.adapters)
        if skipped or self._vanished(norms):
            overflow = skipped or not all(bool(norm.isfinite()) for norm in norms.values())
            self.record.event("cleared", {"overflow": overflow or None, "before": progress.passes_before_backward})
            self.by_hand.forget()
            progress.accumulation = Accumulation()

    def _vanished(self, norms: dict[Parameter, Tensor]) -> bool:
        had = False
        for parameter in (parameter for parameter, norm in norms.items() if not bool(norm == 0)):
            had, gradient = True, self.structure.gradient(parameter)
            if gradient is not None and bool(local(gradient).any()):
                return False
        return had and not self.masters.hold_gradients()
