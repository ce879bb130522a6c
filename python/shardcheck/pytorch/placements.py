"""Turns a DTensor's placements into the keys of the trace format."""

import math
from typing import Any

from torch import Tensor

from . import compat
from .tensors import is_distributed, local

Ranges = list[list[list[int]]]


def _chunk(indices: list[int], count: int, index: int) -> list[int]:
    size = -(-len(indices) // count)
    return indices[index * size : (index + 1) * size]


def runs(indices: list[int]) -> list[list[int]]:
    found: list[list[int]] = []
    for index in indices:
        if found and sum(found[-1]) == index:
            found[-1][1] += 1
        else:
            found.append([index, 1])
    return found


def held_indices(size: int, cuts: list[tuple[int, int, int]]) -> list[int]:
    """What is left of an axis after `cuts`, each (ranks, this rank's index, split factor), from left to right."""
    indices = list(range(size))
    deferred = []
    for position, (count, index, factor) in enumerate(cuts):
        if factor > 1 and factor == math.prod(cut[0] for cut in cuts[position + 1 :]):
            deferred.append((count, index))  # FSDP over a tensor-parallel weight: the later cuts came first
        else:
            indices = [i for piece in range(factor) for i in _chunk(_chunk(indices, factor, piece), count, index)]
    for count, index in reversed(deferred):
        indices = _chunk(indices, count, index)
    return indices


def cuts_of(tensor: Any) -> list[list[tuple[int, int, int]]]:
    """Those of each axis, for a rank in the tensor's mesh."""
    coordinate = tensor.device_mesh.get_coordinate()
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    for mesh_axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ == compat.STRIDED_SHARD or placement.is_shard():
            factor = int(getattr(placement, "split_factor", 1))
            cuts[placement.dim].append((tensor.device_mesh.size(mesh_axis), coordinate[mesh_axis], factor))
    return cuts


def ranges(tensor: Any) -> Ranges | None:
    """The part of each axis that this rank holds; None for a plain tensor or a placement that we cannot read."""
    if not is_distributed(tensor) or tensor.device_mesh.get_coordinate() is None:
        return None
    held = [
        runs(held_indices(size, axis_cuts)) if axis_cuts else [[0, size]]
        for size, axis_cuts in zip(tensor.shape, cuts_of(tensor), strict=True)
    ]
    held += [[[0, 2]]] if tensor.is_complex() else []
    if [sum(count for _, count in axis) for axis in held] != list(local(tensor).shape):
        return None
    return held


def summand(tensor: Any) -> tuple[Tensor, list[int] | None]:
    """The local values, and the ranks whose values add up to the tensor if it is `Partial`."""
    values = local(tensor)
    if not is_distributed(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return values, None
    place = list(tensor.device_mesh.get_coordinate())
    for mesh_axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            place[mesh_axis] = slice(None)
            if "avg" in str(placement.reduce_op).lower():
                values = values / tensor.device_mesh.size(mesh_axis)
    return values, tensor.device_mesh.mesh[tuple(place)].flatten().tolist()
