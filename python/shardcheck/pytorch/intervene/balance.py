"""Finds the statistics of the batch that a router's balance loss reads, and freezes them in a pinned rerun.

Such a loss sums each expert's scores over the tokens. It then multiplies those sums by the experts' loads, or puts them
through another function, such as a variance. Either way it is no sum over tokens, so the losses of two half batches do
not add up to the whole's. With the sums and the loads at fixed shares they do, and the loss keeps its weight.
"""

from typing import Any

import torch
from torch import Tensor

from .. import compat, patches
from ..compat import Function
from ..observe import precision
from ..observe.context import Backward, Context, Intervention, guarded
from ..record import LABELS
from ..tensors import local

SEARCHED_NODES = 16  # between a sum and its product: casts, divisions, a sum over layers or ranks


def _at_fixed_shares(values: Tensor) -> Tensor:
    """Uneven ones, since the scores' total has no gradient."""
    wide = torch.promote_types(values.dtype, torch.float32)
    ramp = torch.arange(1, values.shape[-1] + 1, device=values.device, dtype=wide)
    return values.detach().sum(-1, keepdim=True, dtype=wide) * (ramp / ramp.sum())


def _has_shares(values: Tensor) -> bool:
    return bool((local(values) >= 0).all() and local(values).any())


class Balance(Intervention):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._routers: dict[int, int] = {}  # the first module with each number of experts
        self._tokens = 0  # of the latest choice
        self._sums: dict[Any, Tensor | None] = {}  # by node; None once a load has multiplied it

    def routed(self, module: int, tokens: int, experts: int) -> None:
        """Only a program that routes pays for these wrappers."""
        if not self._routers:
            patches.connect(token_sum=self._sum, product=self._product)
            patches.apply()
        self._routers.setdefault(experts, module)
        self._tokens = tokens

    def _is_by_expert(self, thing: Any) -> bool:
        return type(thing) is Tensor and thing.dim() > 0 and thing.shape[-1] in self._routers

    def _sum(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        scores = patches.argument(args, kwargs, 0, "input")
        if not (self._is_by_expert(result) and result.requires_grad and self._is_by_expert(scores)):
            return result
        axes = patches.argument(args, kwargs, 1, "dim", kwargs.get("axis"))
        axes = axes if isinstance(axes, (tuple, list)) else [axes]
        if any(type(axis) is not int or axis % scores.dim() == scores.dim() - 1 for axis in axes):
            return result
        if result.numel() // result.shape[-1] >= self._tokens:  # a sum over each token's choices, say
            return result
        frozen = self._note_sum(result)
        return result if frozen is None else frozen

    @guarded
    def _note_sum(self, sums: Tensor) -> Tensor | None:
        if not _has_shares(sums):
            return None
        if self.record.plan.norms_frozen:  # the gradient still passes
            sums = sums + (_at_fixed_shares(sums) - sums.detach()).to(sums.dtype)
        self._sums[sums.grad_fn] = None if compat.in_backward() else sums.detach().clone()
        return sums

    def _product(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if self._sums and len(args) == 2 and all(map(self._is_by_expert, args)):
            at = int(args[0].requires_grad)
            if not args[at].requires_grad and (load := self._note_load(args[at], args[1 - at])) is not None:
                args, kwargs = patches.with_argument(args, kwargs, at, "other", load)
        return original(*args, **kwargs)

    @guarded
    def _note_load(self, load: Tensor, sums: Tensor) -> Tensor | None:
        nodes = [sums.grad_fn]
        for node in nodes:
            if node is not None and node not in self._sums and len(nodes) < SEARCHED_NODES:
                nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
        if not any(node in self._sums for node in nodes) or not _has_shares(load):
            return None
        self._sums = dict.fromkeys(self._sums)
        if self.record.plan.norms_frozen:
            load = _at_fixed_shares(load).to(load.dtype if load.is_floating_point() else sums.dtype)
        self._write(load)
        return load

    def before_backward(self, backward: Backward) -> None:
        for sums in self._sums.values():
            if sums is not None:
                self._write(sums)
        self._sums.clear()

    def _write(self, values: Tensor) -> None:
        if compat.in_backward() or self.record.closing:
            return
        rows = local(values).reshape(-1, values.shape[-1]).cpu().double()
        dtype = precision.coarser(torch.float32, values.dtype)
        fields = {"module": self._routers[values.shape[-1]], "dtype": LABELS[dtype]}
        for row in rows[rows.sum(1) > 0]:
            self.record.event("load", fields | {"shares": (row / row.sum()).tolist()})
