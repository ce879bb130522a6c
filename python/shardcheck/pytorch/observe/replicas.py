"""A replica watch: hands each weight to src/trace/replica_log.h, which hashes it.

Weights are read just before the next update. By then every gather of the last one has finished, even one that
overlaps the forward, and the values are those that the step computed with.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections import Counter
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ...library import Failure
from ...recorder.plan import Plan
from ..model import naming
from ..tensors import has_values, is_distributed, quiet
from ..writer import RecorderError, _Host

_ERROR = POINTER(Failure)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "open": (c_int, c_char_p, c_int, c_int, POINTER(c_void_p), _ERROR),
    "due": (c_bool, c_void_p, c_int64),
    "weight": (c_int, c_void_p, c_char_p, c_int, c_void_p, _ERROR),
    "end_reading": (c_int, c_void_p, c_int64, _ERROR),
}


@dataclass
class _Weight:
    holder: weakref.ref[nn.Module]
    attribute: str
    name: str
    first_copy: int

    def read(self) -> Tensor | None:
        holder = self.holder()
        tensor: Tensor | None = None if holder is None else vars(holder)["_parameters"].get(self.attribute)
        return tensor if tensor is not None and has_values(tensor) else None


def _first_in_mesh(tensor: Any) -> int:
    """The lowest rank that a DTensor's placements give the same part."""
    if not is_distributed(tensor) or (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return -1
    place = [slice(None) if p.is_replicate() else at for p, at in zip(tensor.placements, coordinate, strict=True)]
    return int(tensor.device_mesh.mesh[tuple(place)].min())


def _first_in_ddp(model: list[nn.Module]) -> dict[int, int]:
    """By the parameter's identity. A communication hook may let the replicas part on purpose, as local SGD does."""
    return {
        id(parameter): min(dist.get_process_group_ranks(wrapper.process_group))
        for wrapper in model
        if isinstance(wrapper, nn.parallel.DistributedDataParallel) and not getattr(wrapper, "_comm_hooks", None)
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }


def _weights_of(model: list[nn.Module], seen: set[int]) -> list[_Weight]:
    found, in_ddp = [], _first_in_ddp(model)
    paths = {id(model[0]): ""}
    for module in model:
        path = paths[id(module)]
        inner = naming.wrapped(module, at_top=not path)
        for name, child in naming.children(module):
            paths.setdefault(id(child), path if child is inner else f"{path}{name}.")
        for attribute, tensor in vars(module).get("_parameters", {}).items():
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                first_copy = in_ddp.get(id(tensor), _first_in_mesh(tensor))
                found.append(_Weight(weakref.ref(module), attribute, path + attribute, first_copy))
    return found


def _all_weights() -> list[_Weight]:
    seen: set[int] = set()
    weights = [weight for model in naming.live_models() for weight in _weights_of(model, seen)]
    # A declaration goes by name, and ranks may find two models with the same names in either order.
    declared = Counter(weight.name for weight in weights if weight.first_copy >= 0)
    for weight in weights:
        if declared[weight.name] > 1:
            weight.first_copy = -1
    return weights


class ReplicaWatch:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._handle, self._error = c_void_p(), Failure()
        self._functions: dict[str, Any] = {}
        self._weights: list[_Weight] = []
        self._failed = False

    def read(self, steps: int) -> None:
        """`steps` are over. A failure of ours ends the watch, never the program."""
        from ..session import rank_and_world, report_failure

        if self._failed:
            return
        try:
            if not self._handle:
                self._open(*rank_and_world())
            if self._functions["due"](self._handle, steps):
                with quiet():
                    self._hash_all(steps)
        except Exception as error:
            self._failed = True
            report_failure(self._plan, rank_and_world()[0], error)

    def _open(self, rank: int, world: int) -> None:
        library = ctypes.CDLL(os.environ["SHARDCHECK_LIBRARY"])
        for name, (result, *arguments) in _SIGNATURES.items():
            function = self._functions[name] = getattr(library, f"sc_replica_log_{name}")
            function.restype, function.argtypes = result, arguments
        self._call("open", os.fsencode(self._plan.path), rank, world, byref(self._handle))
        self._weights = _all_weights()

    def _hash_all(self, steps: int) -> None:
        for weight in self._weights:
            tensor = weight.read()
            host = None if tensor is None else _Host(tensor)
            self._call("weight", self._handle, weight.name.encode(errors="replace"), weight.first_copy, host)
        self._call("end_reading", self._handle, steps)

    def _call(self, name: str, *arguments: Any) -> None:
        if self._functions[name](*arguments, self._error):
            file, message = (text.decode(errors="replace") for text in (self._error.file, self._error.message))
            raise RecorderError(f"{file}: {message}", "let the command start one training job, with room on its disk")
