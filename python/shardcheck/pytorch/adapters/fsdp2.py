"""`fully_shard`, which swaps a module's sharded parameters for gathered ones around each call."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _composable_state

from .base import Adapter, Part


def _groups(module: nn.Module) -> list[Any]:
    state = _composable_state._get_module_state(module)
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)  # type: ignore[union-attr]
    group = getattr(state, "_fsdp_param_group", None)
    return [group] if group else []


def _sharded(managed: Any) -> Tensor:
    return managed.sharded_param  # type: ignore[no-any-return]


class FullyShard(Adapter):
    def __init__(self) -> None:
        self._groups: dict[int, Any] = {}
        self._managed: dict[tuple[int, str], Any] = {}

    def meet(self, module: nn.Module) -> None:
        for group in _groups(module):
            self._groups[id(group)] = group
            for managed in group.fsdp_params:
                info = managed._module_info
                holders = [info.module, *info.shared_modules]
                for holder, name in zip(holders, [info.param_name, *info.shared_param_names], strict=True):
                    self._managed[id(holder), name] = managed

    def parts(self, module: nn.Module, held: dict[str, Part]) -> dict[str, Part]:
        for name in held:
            if managed := self._managed.get((id(module), name)):
                held[name] = Part(managed.sharded_param, functools.partial(_sharded, managed), {"gathered": True})
        return held

    def compute_type(self) -> torch.dtype | None:
        types = [group.mp_policy.param_dtype for group in self._groups.values() if group.mp_policy.param_dtype]
        return min(types, key=lambda dtype: dtype.itemsize, default=None)

    def weights_changed(self) -> None:
        for group in self._groups.values():
            if group.is_unsharded:  # the root stays gathered after an evaluation
                group.reshard()
