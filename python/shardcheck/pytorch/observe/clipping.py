"""Records the thresholds of gradient clipping. In a pinned rerun the record gives the reference's in return."""

import math
from typing import Any

from .. import patches
from ..compat import Function
from ..patches import argument, with_argument
from ..record import guarded
from .base import Component, Context


class Clipping(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        patches.connect(clip=self._clip, clip_values=self._clip_values)

    def _clip(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        given = argument(args, kwargs, 1, "max_norm")
        if given is not None and (max_norm := self._threshold(float(given))) is not None and max_norm != given:
            args, kwargs = with_argument(args, kwargs, 1, "max_norm", max_norm)
        return original(*args, **kwargs)

    def read_adapters(self) -> None:
        for owner, name in (setting for adapter in self.adapters for setting in adapter.clip_settings()):
            given = float(getattr(owner, name) or 0)
            if given > 0 and (max_norm := self._threshold(given)) not in (None, given):
                setattr(owner, name, max_norm)

    @guarded
    def _threshold(self, max_norm: float) -> float:
        """Record the threshold, and return the one to use."""
        if max_norm != math.inf and not self.record.closing:  # an infinite one only measures the norm
            max_norm = float(self.record.pinned("clip").get("max_norm", max_norm))
            self.record.event("clip", {"max_norm": max_norm})
        return max_norm

    def _clip_values(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        given = argument(args, kwargs, 1, "clip_value")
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
