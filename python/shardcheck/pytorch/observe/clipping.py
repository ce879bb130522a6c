"""Records the threshold of PyTorch's own gradient clipping."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch import nn

from ...recorder.plan import Plan
from .. import state
from ..patches import Function, argument, with_argument, wrap
from . import compiled

if TYPE_CHECKING:
    from ..session import Session


def install(plan: Plan) -> None:
    for name, watch in {
        "clip_grad_norm_": clip,
        "clip_grads_with_norm_": clip,
        "clip_grad_value_": _clip_values,
    }.items():
        wrap(nn.utils, name, compiled.outside(watch))
        if hasattr(nn.utils.clip_grad, name):
            setattr(nn.utils.clip_grad, name, getattr(nn.utils, name))


def clip(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Wraps any function whose second argument is `max_norm`."""
    given = argument(args, kwargs, 1, "max_norm")
    max_norm = None if given is None else threshold(float(given))
    if max_norm is not None and max_norm != given:
        args, kwargs = with_argument(args, kwargs, 1, "max_norm", max_norm)
    return original(*args, **kwargs)


def _clip_values(original: Function, *args: Any, **kwargs: Any) -> Any:
    given = argument(args, kwargs, 1, "clip_value")
    bound = None if given is None else _bound(float(given))
    if bound is not None:
        args, kwargs = with_argument(args, kwargs, 1, "clip_value", bound)
    return original(*args, **kwargs)


@state.guarded
def _bound(session: Session, given: float) -> float:
    """A twin's gradients carry an odd factor. Unless the bound does too, the clip's effect would pass as noise."""
    if math.isfinite(given) and not session.closing:
        session.recorder.event("clip_values", {"bound": given})
    return given * session.backwards.odd_factor


def read_adapters(session: Session) -> None:
    for adapter in session.adapters:
        for owner, name in adapter.clip_settings():
            given = float(getattr(owner, name) or 0)
            if given > 0 and (max_norm := threshold(given)) not in (None, given):
                setattr(owner, name, max_norm)


@state.guarded
def threshold(session: Session, max_norm: float) -> float:
    """Record the clipping threshold, and return the one to use."""
    if max_norm == float("inf") or session.closing:  # the first only measures the norm
        return max_norm
    pinned = session.pinned("clip")
    if pinned is not None:
        max_norm = float(pinned["max_norm"])
    session.recorder.event("clip", {"max_norm": max_norm})
    return max_norm
