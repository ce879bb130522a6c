"""Megatron-FSDP, alone or inside Megatron-LM. It cuts each weight where a rank's share of a flat bucket ends."""

import functools
import math
from typing import Any

import torch
from torch import nn

from .. import compat, placements
from .base import Adapter, Part


def _region(weight: Any, split: dict[str, int] | None) -> dict[str, Any]:
    """Its placements promise even chunks, in another order. The cut for tensor parallelism comes first."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in weight.shape]
    unsharded = weight.orig_param
    whole = list(unsharded.shape)
    if compat.is_dtensor(unsharded):
        cuts = placements.cuts_of(unsharded)
    elif split:
        cuts[split["axis"]] = [(split["count"], split["index"], split["stride"])]
        whole[split["axis"]] *= split["count"]
    held = [placements.held_indices(size, axis_cuts) for size, axis_cuts in zip(whole, cuts, strict=True)]
    shape = compat.shard_of(weight).shape
    if held and shape[0] < len(held[0]):
        first = weight.megatron_fsdp_slice.start // math.prod(shape[1:])
        held[0] = held[0][first : first + shape[0]]
    return {"whole": whole, "ranges": list(map(placements.runs, held))} if list(map(len, held)) == list(shape) else {}


class MegatronFSDP(Adapter):
    """A module holds the optimizer's weights between steps, and copies of them during its passes."""

    shards_weights = True

    def __init__(self) -> None:
        self._wrappers: dict[int, Any] = {}
        self._weights: dict[int, Any] = {}  # the optimizer's, by the id of either

    def meet(self, module: nn.Module) -> None:
        if any(kind.__name__ == "MegatronFSDP" for kind in type(module).__mro__) and id(module) not in self._wrappers:
            wrapper = self._wrappers[id(module)] = module
            self.moves_gradients = True
            for _, weight in vars(wrapper)["param_and_grad_buffer"].optimizer_named_parameters:
                self._weights[id(weight)] = self._weights[id(weight.orig_param)] = weight

    def parts(self, module: nn.Module, held: dict[str, Part]) -> dict[str, Part]:
        for name, part in held.items():
            if (weight := self._weights.get(id(part.tensor))) is not None:
                fields = {"gathered": True} | _region(weight, part.fields.get("split"))
                held[name] = Part(weight, functools.partial(compat.shard_of, weight), fields)
        return held

    def compute_type(self) -> torch.dtype | None:
        types = (weight.orig_param.dtype for weight in self._weights.values() if weight.is_floating_point())
        return min(types, key=lambda dtype: dtype.itemsize, default=None)

    def weights_changed(self) -> None:
        for wrapper in self._wrappers.values():
            wrapper.install_optimized_model_weights()
