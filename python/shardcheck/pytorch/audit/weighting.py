"""Reads from backward what weight each label has in the loss."""

import functools
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ...recorder.record import Fields
from .. import compat, patches
from ..compat import Function
from ..observe.context import Component, Context, guarded
from ..patches import argument
from ..tensors import has_values, local, walk
from .record import caller, hash_of, total, wide

CLASS_LOSSES = ("cross_entropy", "nll_loss")
VALUE_LOSSES = (  # each value of the target is a label
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)


class Weighting(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.rows = 0  # of the latest pass
        self.targets: list[Tensor] | None = None  # where the classes are to be kept, with -1 for none
        patches.connect(loss=functools.partial(self._loss, patches.handler("loss")))

    def after_pass(self, output: Tensor, arguments: Any) -> None:
        """A model may return a loss for each token."""
        if output.dim() in (1, 2) and any(
            t.shape == output.shape and not t.is_floating_point() for _, t in walk(arguments)
        ):
            self._watch_losses(output, output, (local(output) != 0), "sum")

    def _loss(self, observed: Function, name: str, *args: Any, **kwargs: Any) -> Any:
        result, args = observed(name, *args, **kwargs), args[1:]
        if (name in CLASS_LOSSES or name in VALUE_LOSSES) and not compat.in_backward():
            with compat.without_function_modes():
                self._count_labels(name, result, args, kwargs)
        return result

    @guarded
    def _count_labels(self, name: str, result: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        target, ignored = argument(args, kwargs, 1, "target"), argument(args, kwargs, 4, "ignore_index", -100)
        node: Any = result.grad_fn
        if node is None or not has_values(target) or "shardcheck" in node.metadata:
            return
        node.metadata["shardcheck"] = True  # a tensor subclass calls the function a second time
        if name in VALUE_LOSSES:
            plain = all(value is None for value in (*args[2:], kwargs.get("weight")))
            varied = local(target).numel() and local(target).min() != local(target).max()  # unlike a GAN's two halves
            if plain and varied and target.shape == argument(args, kwargs, 0, "input").shape:
                labelled = torch.ones_like(local(target), dtype=torch.bool)
                self._watch_losses(result, target, labelled, kwargs.get("reduction", "mean"), name)
            return
        if target.is_floating_point():
            return
        labelled = local(target) != ignored
        if self.targets is not None:
            self.targets.append(classes := local(target).masked_fill(~labelled, -1))
            if type(result) is Tensor and result.shape == classes.shape:  # the program may mask some
                result.register_hook(functools.partial(self._unlabel, classes))
        if argument(args, kwargs, 2, "weight") is None:
            self._watch_losses(result, target, labelled, argument(args, kwargs, 6, "reduction", "mean"))

    @guarded
    def _unlabel(self, classes: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            classes.masked_fill_(gradient == 0, -1)

    def _head(self, losses: Tensor) -> str | None:
        """The weight that is nearest to them."""
        waiting, seen = deque[Any]([losses.grad_fn]), set()
        while waiting:
            if (node := waiting.popleft()) is not None and node not in seen:
                if hasattr(node, "variable") and (parameter := self.structure.parameter(node.variable)):
                    return parameter.name
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        return None

    def _watch_losses(
        self, losses: Tensor, target: Tensor, labelled: Tensor, reduction: str, of_values: str | None = None
    ) -> None:
        values, count = wide(losses).clone(), int(labelled.sum())
        fields: Fields = {"labels": count, "rows": self.rows, "value": hash_of(values), "caller": caller()}
        fields |= {"of_values": of_values, "head": self._head(losses), "target": hash_of(target)}

        def arrived(gradient: Tensor | None) -> None:
            if not (self.record.is_open and count and gradient is not None and has_values(gradient)):
                return
            with compat.quiet():
                weights = (
                    wide(gradient)[labelled]
                    if gradient.dim()
                    else wide(gradient) / (count if reduction == "mean" else 1)
                )
                if 0 < len(kept := weights[weights != 0]) < weights.numel():  # the program masks them itself
                    weights = kept
                    fields.update(labels=len(kept), masked=True)
                sizes = {"least": weights.min(), "most": weights.max(), "share": total(values * wide(gradient))}
                self.record.event("weighting", fields | {name: float(size) for name, size in sizes.items()})

        losses.register_hook(arrived)
