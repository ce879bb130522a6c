"""Passes a router's choice of experts through the recorder, which settles near ties as the reference did."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from .. import patches
from ..observe.context import Call, Context, Frame, Intervention, guarded, stack
from ..patches import Function, argument
from ..tensors import has_values, local
from .balance import Balance

MAX_EXPERTS = 512
FEATURES = 16  # enough of a token's activation to find it again in another layout


def _picks_expert(frame: Frame, name: str, scores: Tensor) -> bool:
    """`max` also steadies a softmax, `argmax` also reads off a prediction, and `sort` has many uses."""
    columns = scores.shape[-1]
    if name == "topk" or not 1 < columns <= MAX_EXPERTS or frame.node is None:
        return 1 < columns <= MAX_EXPERTS
    if frame.node.parent is None or scores.dim() > 3:
        return False
    nodes = (frame.node, *frame.node.children)
    if not any(columns in p.part.tensor.shape for node in nodes for p in node.parameters.values()):
        return False
    values = local(scores)
    return name != "max" or bool(((values >= 0) & (values <= 1)).all())


class Routing(Intervention):
    def __init__(self, context: Context, balance: Balance) -> None:
        super().__init__(context)
        self.balance = balance
        self._routes: WeakKeyDictionary[Call, list[Tensor | None]] = WeakKeyDictionary()  # for recomputation
        self._repeated: WeakKeyDictionary[Frame, int] = WeakKeyDictionary()  # how many of them it has had
        patches.connect(choice=self._choose)

    def _choose(self, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not self.record.is_open or not stack.frames or "out" in kwargs:
            return result
        scores, frame = argument(args, kwargs, 0, "input"), stack.frames[-1]
        axis = argument(args, kwargs, 2 if name == "topk" else 1, "dim", None if name.endswith("max") else -1)
        if frame.call is None and name == "topk" and self.record.plan.less_capture:
            self.record.doubt("routing_unseen")
        owner = frame.call and frame.call.owner
        if not (owner and (owner.in_step or owner.reads_tokens)) or type(scores) is not Tensor or type(axis) is not int:
            return result
        if (
            not scores.is_floating_point()
            or scores.dim() < 2
            or axis not in (-1, scores.dim() - 1)
            or not scores.numel()
        ):
            return result
        if name == "topk" and not argument(args, kwargs, 3, "largest", True):
            return result
        own = result if name.startswith("arg") else result[1]
        choices = self._route(frame, name, scores, own)
        if choices is None:
            return result
        choices = choices.view(own.shape)
        if name.startswith("arg"):
            return choices
        return type(result)((scores.gather(-1, choices.view(*scores.shape[:-1], -1)).view(own.shape), choices))

    @guarded
    def _route(self, frame: Frame, name: str, scores: Tensor, own: Tensor) -> Tensor | None:
        call = frame.call
        self.progress.routine.needed.update((call.node, *call.node.children) if call else ())
        if call is None or not has_values(scores) or not _picks_expert(frame, name, scores):
            return None
        routes = self._routes.setdefault(call, [])
        if frame.again:
            index = self._repeated[frame] = self._repeated.get(frame, -1) + 1
            return routes[index] if index < len(routes) else None
        rows = local(scores).reshape(-1, scores.shape[-1])
        inputs = (local(x) for x in (frame.child_input, frame.input) if x is not None and x.dim() and has_values(x))
        features = next((x for x in inputs if x.numel() == len(rows) * x.shape[-1]), rows)
        features = features.reshape(len(rows), -1)[:, :FEATURES]
        self.balance.routed(call.node.id, *rows.shape)
        fields = {"pass": call.owner.id, "module": call.node.id}
        routes.append(self.record.route(fields, rows, features, own.reshape(len(rows), -1), call.owner.compute))
        return routes[-1]
