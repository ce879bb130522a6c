"""PyTorch's two kinds of FSDP."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from .. import compat
from .base import Adapter, Part


def _run_of(flat: Any, run: slice) -> Tensor:
    return compat.flat_shard(flat).data[run]


class FlatSharding(Adapter):
    """`FullyShardedDataParallel`, which keeps each unit's parameters as a shard of one flat tensor."""

    shards_weights = True

    def __init__(self) -> None:
        self._units: dict[int, Any] = {}
        self._parts: dict[int, dict[str, Part]] = {}
        self._runs: dict[int, tuple[Any, slice]] = {}  # of the parts whose gradients lie only in the flat one

    def meet(self, module: nn.Module) -> None:
        flat = compat.flat_parameter(module) if isinstance(module, FullyShardedDataParallel) else None
        if flat is None or id(module) in self._units:
            return
        self._units[id(module)] = module
        for info, shape, held, tensor in compat.flat_contents(flat):
            run = slice(held.offset_in_shard, held.offset_in_shard + held.numel_in_shard) if held.in_shard else slice(0)
            if tensor is None:  # without `use_orig_params` no tensor lasts that could stand for the parameter
                tensor = torch.empty(0, requires_grad=flat.requires_grad)
                self._runs[id(tensor)] = flat, run
            fields = {"whole": list(shape), "first": held.intra_param_start_idx or 0, "gathered": True}
            part = Part(tensor, functools.partial(_run_of, flat, run), fields)
            self._parts.setdefault(id(info.module), {})[info.param_name] = part
        for shared in compat.flat_aliases(flat):
            part = self._parts[id(shared.prim_module)][shared.prim_param_name]
            self._parts.setdefault(id(shared.module), {})[shared.param_name] = part

    def parts(self, module: nn.Module, held: dict[str, Part]) -> dict[str, Part]:
        held.pop(compat.FLAT_NAME, None)
        return held | self._parts.get(id(module), {})

    def compute_type(self) -> torch.dtype | None:
        types = (unit.mixed_precision.param_dtype for unit in self._units.values())
        return next((dtype for dtype in types if dtype), None)

    def weights_changed(self) -> None:
        for unit in self._units.values():
            compat.reshard_flat(unit)  # it stays gathered after an evaluation

    def gradient(self, part: Part) -> Tensor | None:
        flat, run = self._runs.get(id(part.tensor), (None, None))
        if flat is None or flat.grad is None:
            return None
        self.moves_gradients |= flat.grad.shape != compat.flat_shard(flat).shape  # unreduced, under `no_sync`
        return flat.grad[run]  # type: ignore[no-any-return]


class FullyShard(Adapter):
    """`fully_shard`, which swaps a module's sharded parameters for gathered ones around each call."""

    shards_weights = True

    def __init__(self) -> None:
        self._groups: dict[int, Any] = {}
        self._managed: dict[tuple[int, str], Any] = {}

    def meet(self, module: nn.Module) -> None:
        for group in compat.sharded_groups(module):
            self._groups[id(group)] = group
            for managed in group.fsdp_params:
                for holder, name in compat.holders_of(managed):
                    self._managed[id(holder), name] = managed

    def parts(self, module: nn.Module, held: dict[str, Part]) -> dict[str, Part]:
        for name in held:
            if managed := self._managed.get((id(module), name)):
                read = functools.partial(getattr, managed, "sharded_param")
                held[name] = Part(read(), read, {"gathered": True})
        return held

    def compute_type(self) -> torch.dtype | None:
        types = [group.mp_policy.param_dtype for group in self._groups.values() if group.mp_policy.param_dtype]
        return min(types, key=lambda dtype: dtype.itemsize, default=None)

    def weights_changed(self) -> None:
        for group in self._groups.values():
            if group.is_unsharded:  # the root stays gathered after an evaluation
                group.reshard()
