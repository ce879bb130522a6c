"""`FullyShardedDataParallel`, which keeps each unit's parameters as a shard of one flat tensor."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils

from ..observe import clipping
from ..patches import wrap
from .base import Adapter, Part


def _run_of(flat: Any, run: slice) -> Tensor:
    shard: Tensor = getattr(flat, "_local_shard", flat)  # during a call, `flat` itself is the gathered tensor
    return shard.data[run]


class FlatSharding(Adapter):
    def __init__(self) -> None:
        self._units: dict[int, Any] = {}
        self._parts: dict[int, dict[str, Part]] = {}
        self._runs: dict[int, tuple[Any, slice]] = {}
        wrap(FullyShardedDataParallel, "clip_grad_norm_", clipping.clip)

    def meet(self, module: nn.Module) -> None:
        handle: Any = vars(module).get("_handle") if isinstance(module, FullyShardedDataParallel) else None
        if handle is None or id(module) in self._units:
            return
        self._units[id(module)] = module
        flat, parts = handle.flat_param, []
        places = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        for index, (info, shape, held) in enumerate(places):
            run = slice(held.offset_in_shard, held.offset_in_shard + held.numel_in_shard) if held.in_shard else slice(0)
            # Without `use_orig_params` no tensor lasts that could stand for the parameter.
            tensor = flat._params[index] if flat._params else torch.empty(0, requires_grad=flat.requires_grad)
            fields = {"whole": list(shape), "first": held.intra_param_start_idx or 0, "gathered": True}
            parts.append(Part(tensor, functools.partial(_run_of, flat, run), fields))
            self._parts.setdefault(id(info.module), {})[info.param_name] = parts[-1]
            self._runs[id(tensor)] = flat, run
        for shared in flat._shared_param_infos:
            part = self._parts[id(shared.prim_module)][shared.prim_param_name]
            self._parts.setdefault(id(shared.module), {})[shared.param_name] = part

    def parts(self, module: nn.Module, held: dict[str, Part]) -> dict[str, Part]:
        held.pop("_flat_param", None)
        return held | self._parts.get(id(module), {})

    def compute_type(self) -> torch.dtype | None:
        types = (unit.mixed_precision.param_dtype for unit in self._units.values())
        return next((dtype for dtype in types if dtype), None)

    def weights_changed(self) -> None:
        for unit in self._units.values():
            handle = unit._handle
            if handle.uses_sharded_strategy and not handle.is_sharded(handle.flat_param):  # after an evaluation
                _runtime_utils._reshard(unit, handle, True)

    def gradient(self, part: Part) -> Tensor | None:
        flat, run = self._runs.get(id(part.tensor), (None, None))
        if flat is None or flat._params or flat.grad is None:
            return None
        self.moves_gradients |= flat.grad.shape != flat._local_shard.shape  # unreduced, under `no_sync`
        return flat.grad[run]  # type: ignore[no-any-return]
