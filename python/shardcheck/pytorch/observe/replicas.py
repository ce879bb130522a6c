"""A replica watch: hands each weight to src/trace/replica_log.h, which hashes it.

Weights are read just before the next update. By then every gather of the last one has finished, even one that
overlaps the forward, and the values are those that the step computed with.
"""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ...library import Error
from ...recorder.binding import REPLICA_LOG, Handle
from ...recorder.plan import Plan
from ...recorder.record import report_failure
from .. import compat
from ..model import naming
from ..record import Host, rank_and_world
from ..tensors import has_values, is_distributed


@dataclass
class _Weight:
    holder: weakref.ref[nn.Module]
    attribute: str
    name: str
    first_copy: int

    def read(self) -> Tensor | None:
        holder = self.holder()
        tensor: Tensor | None = None if holder is None else compat.own_parameters(holder).get(self.attribute)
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
        if isinstance(wrapper, nn.parallel.DistributedDataParallel) and not compat.has_communication_hook(wrapper)
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }


def _weights_of(model: list[nn.Module], seen: set[int]) -> list[_Weight]:
    found, in_ddp = [], _first_in_ddp(model)
    paths = {id(model[0]): ""}
    for module in model:
        path = paths[id(module)]
        inner = naming.wrapped(module, at_top=not path)
        for name, child in compat.children(module):
            paths.setdefault(id(child), path if child is inner else f"{path}{name}.")
        for attribute, tensor in compat.own_parameters(module).items():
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
        self._log: Handle | None = None
        self._weights: list[_Weight] = []
        self._failed = False

    def read(self, steps: int) -> None:
        """`steps` are over. A failure of ours ends the watch, never the program."""
        try:
            if not self._failed:
                with compat.quiet():
                    self._hash_if_due(steps)
        except Exception as error:
            self._failed = True
            if isinstance(error, Error):
                error.hint = "let the command start one training job, with room on its disk"
            report_failure(self._plan, rank_and_world()[0], error)

    def _hash_if_due(self, steps: int) -> None:
        if self._log is None:
            self._log = Handle("sc_replica_log", REPLICA_LOG, self._plan, *rank_and_world())
            self._weights = _all_weights()
        if self._log.call("due", steps):
            for weight in self._weights:
                host = None if (tensor := weight.read()) is None else Host(tensor)
                self._log.call("weight", weight.name.encode(errors="replace"), weight.first_copy, host)
            self._log.call("end_reading", steps)
