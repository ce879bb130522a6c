"""Passes a router's choice of experts through the recorder, which settles near ties as the reference did."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import state
from ..observe.calls import Frame, stack
from ..patches import Function, argument, wrap
from ..tensors import local

if TYPE_CHECKING:
    from ..session import Session

MAX_EXPERTS = 512
FEATURES = 16  # enough of a token's activation to find it again in another layout


def install() -> None:
    for owner in (torch, Tensor):
        for name in ("topk", "max", "argmax"):
            wrap(owner, name, functools.partial(_choose, name))


def _choose(name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if state.active() is None or not stack.frames or "out" in kwargs:
        return result
    scores, frame = argument(args, kwargs, 0, "input"), stack.frames[-1]
    axis = argument(args, kwargs, 2, "dim", -1) if name == "topk" else argument(args, kwargs, 1, "dim")
    if frame.call is None or not frame.call.owner.training or type(scores) is not Tensor or type(axis) is not int:
        return result
    if not scores.is_floating_point() or scores.dim() < 2 or axis not in (-1, scores.dim() - 1) or not scores.numel():
        return result
    if name == "topk" and not argument(args, kwargs, 3, "largest", True):
        return result
    own = result if name == "argmax" else result[1]
    choices = _route(frame, name, scores, own)
    if choices is None:
        return result
    choices = choices.view(own.shape)
    if name == "argmax":
        return choices
    return type(result)((scores.gather(-1, choices.view(*scores.shape[:-1], -1)).view(own.shape), choices))


def _picks_expert(frame: Frame, name: str, scores: Tensor) -> bool:
    """`max` also steadies a softmax, and `argmax` also reads off a prediction."""
    columns = scores.shape[-1]
    if name == "topk" or not 1 < columns <= MAX_EXPERTS or frame.node is None:
        return 1 < columns <= MAX_EXPERTS
    if frame.node.parent is None or scores.dim() > 3:
        return False
    nodes = (frame.node, *frame.node.children)
    if not any(columns in p.part.tensor.shape for node in nodes for p in node.parameters.values()):
        return False
    values = local(scores)
    return name == "argmax" or bool(((values >= 0) & (values <= 1)).all())


@state.guarded
def _route(session: Session, frame: Frame, name: str, scores: Tensor, own: Tensor) -> Tensor | None:
    call = frame.call
    if call is None or not _picks_expert(frame, name, scores):
        return None
    frame.routes_made += 1
    if frame.again:
        return call.routes[frame.routes_made - 1] if frame.routes_made <= len(call.routes) else None
    rows = local(scores).reshape(-1, scores.shape[-1])
    inputs = (local(x) for x in (frame.child_input, frame.input) if x is not None and x.dim())
    features = next((x for x in inputs if x.numel() == len(rows) * x.shape[-1]), rows)
    features = features.reshape(len(rows), -1)[:, :FEATURES]
    fields = {"pass": call.owner.id, "module": call.node.id}
    call.routes.append(session.recorder.route(fields, rows, features, own.reshape(len(rows), -1), call.owner.compute))
    return call.routes[-1]
