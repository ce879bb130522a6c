"""What happens to gradients before an optimizer has them: their norms, loss scale and clipping, or being dropped."""

import itertools
import math
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .. import compat, patches
from ..model.structure import Parameter
from ..patches import Function, argument, with_argument
from ..tensors import local, local_or_itself
from .by_hand import HandUpdates
from .context import Accumulation, Component, Context, guarded

IDLE = 0.5  # a loss factor up to this keeps the clip idle

_scalers: list[weakref.ref[Any]] = []


def _new_scaler(original: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    _scalers.append(weakref.ref(scaler))


def scalers() -> list[Any]:
    """Those that are switched on, the newest first."""
    return [scaler for reference in reversed(_scalers) if (scaler := reference()) is not None and scaler.is_enabled()]


def _norms(gradients: dict[Parameter, Tensor], sketched: bool, loss_factor: float) -> dict[Parameter, Tensor]:
    """Only a clip that acts is judged by them, so at other steps a sketched run does not wait for its device."""
    alike: dict[tuple[torch.device, torch.dtype], list[Parameter]] = defaultdict(list)
    for key, gradient in gradients.items():
        alike[gradient.device, gradient.dtype].append(key)
    found: dict[Parameter, Tensor] = {}
    for (device, dtype), keys in alike.items():
        wide = torch.promote_types(dtype, torch.float32 if sketched or device.type == "mps" else torch.float64)
        sizes = compat.norms([gradients[key] for key in keys], wide)
        waits = not sketched or loss_factor > IDLE
        found.update(zip(keys, torch.stack(sizes).cpu().unbind() if waits else sizes, strict=True))
    return found


class Gradients(Component):
    def __init__(self, context: Context, by_hand: HandUpdates) -> None:
        super().__init__(context)
        self.by_hand = by_hand
        patches.connect(new_scaler=_new_scaler, scaler_step=self._scaler_step)
        patches.connect(clip=self._clip, clip_values=self._clip_values)

    def _scaler_step(self, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self.progress.accumulation.scaler_stepped |= self.record.is_open and scaler.is_enabled()
        return result

    def loss_scale(self) -> float | None:
        for adapter in self.adapters:
            if (scale := adapter.loss_scale()) is not None:
                return scale
        return next((float(scaler.get_scale()) for scaler in scalers()), None)

    def after_backward(self) -> None:
        held = ((parameter, self.structure.gradient(parameter)) for parameter in self.structure.parameters)
        gradients = {parameter: local_or_itself(gradient) for parameter, gradient in held if gradient is not None}
        self.progress.accumulation.norms |= _norms(gradients, self.record.sketches(), self.progress.loss_factor)
        self._read_adapters_clip()
        for cause in (cause for adapter in self.adapters for cause in adapter.doubts()):
            self.record.doubt(cause)
        self.by_hand.keep_gradients(final=False)

    def check_cleared(self) -> None:
        """Write `cleared` if the step was skipped, or the gradients that the last backward left are gone."""
        progress, norms = self.progress, self.progress.accumulation.norms
        skipped = progress.accumulation.scaler_stepped or any(adapter.skipped_step() for adapter in self.adapters)
        if skipped or (progress.accumulation.accumulated and self._vanished(norms)):
            # A pipeline learns its shapes from a pass on uninitialised memory, which may give any gradient.
            can_overflow = progress.compute == torch.float16 or progress.loss_scale is not None
            overflow = skipped or (can_overflow and not all(bool(norm.isfinite()) for norm in norms.values()))
            self.drop(overflow)

    def drop(self, overflow: bool = False) -> None:
        self.record.event("cleared", {"overflow": overflow or None, "before": self.progress.passes_before_backward})
        if overflow:
            self.progress.overflowed_at = self.record.step
        self.by_hand.forget()
        self.progress.accumulation = Accumulation()

    def _vanished(self, norms: dict[Parameter, Tensor]) -> bool:
        had = False
        for parameter in (parameter for parameter, norm in norms.items() if not bool(norm == 0)):
            had, gradient = True, self.structure.gradient(parameter)
            if gradient is not None and bool(local(gradient).any()):
                return False
        return had and not self.masters.hold_gradients()

    def _clip(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        given = argument(args, kwargs, 1, "max_norm")
        self._note_clip(given)
        if given is not None and (max_norm := self.threshold(float(given))) is not None and max_norm != given:
            args, kwargs = with_argument(args, kwargs, 1, "max_norm", max_norm)
        return original(*args, **kwargs)

    @guarded
    def _note_clip(self, bound: Any) -> None:
        if bound is not None and float(bound) != math.inf:
            self.sources.call("clip")

    def _read_adapters_clip(self) -> None:
        for owner, name in (setting for adapter in self.adapters for setting in adapter.clip_settings()):
            given = float(getattr(owner, name) or 0)
            if given > 0 and (max_norm := self.threshold(given)) not in (None, given):
                setattr(owner, name, max_norm)

    @guarded
    def threshold(self, max_norm: float) -> float:
        """Record the threshold, and return the one to use: in a pinned rerun, the reference's."""
        if max_norm != math.inf and not self.record.closing:  # an infinite one only measures the norm
            max_norm = float(self.record.pinned("clip").get("max_norm", max_norm))
            self.record.event("clip", {"max_norm": max_norm, "backward_norm": self._norm_before_last_step()})
        return max_norm

    def _norm_before_last_step(self) -> float | None:
        """It waits for the device, so it is read only at the step from which the last one's factor is chosen."""
        norms = self.progress.accumulation.norms.values()
        if self.record.step != self.record.plan.steps - 1 or self.record.world > 1:
            return None
        by_device = (list(alike) for _, alike in itertools.groupby(norms, lambda norm: norm.device))
        norm = math.hypot(*(size for alike in by_device for size in torch.stack(alike).tolist()))
        norm /= self.progress.loss_scale or 1
        return norm if math.isfinite(norm) else None

    def _clip_values(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        given = argument(args, kwargs, 1, "clip_value")
        self._note_clip(given)
        if given is not None and (bound := self._bound(float(given))) is not None:
            args, kwargs = with_argument(args, kwargs, 1, "clip_value", bound)
        return original(*args, **kwargs)

    @guarded
    def _bound(self, bound: float) -> float:
        if math.isfinite(bound) and not self.record.closing:
            self.record.event("clip_values", {"bound": bound})
        for intervention in self.interventions:
            bound = intervention.clip_bound(bound)
        return bound
