"""A few sums that stand for a tensor of any size and kind. All but the pattern add up over shards, in any order."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import compat
from ..tensors import has_values, is_distributed, local

PERIOD = 1 << 16  # of the pattern's weights
ROWS_AT_ONCE = {"cpu": 2, "cuda": 128}  # of a period each: a CPU works within its cache, and a GPU in few launches
LARGEST = 1e30  # a mask holds infinity or its type's limit, which would drown all other values
_MULTIPLIER, PRIME = 40503, 65521


class UnreadableError(Exception):
    """Its text is the reason."""


def plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The dense real tensors that hold this rank's values. None for a tensor that has not been given any."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    if is_distributed(tensor):
        yield from plain_parts(compat.shard_of(tensor))
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(tensor, name))
    elif tensor.is_quantized:
        yield tensor.dequantize()
    elif tensor.is_sparse:
        yield from plain_parts(tensor.detach().coalesce().values())
    elif tensor.layout != torch.strided or tensor.is_nested:
        yield from plain_parts(tensor.detach().values())
    elif tensor.is_complex():
        yield torch.view_as_real(tensor.detach().resolve_conj())
    elif has_values(tensor):
        yield local(tensor)
    elif type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        raise UnreadableError("its memory was freed")
    else:
        raise UnreadableError(f"a `{type(tensor).__name__}` does not show its values")


def scattered_weights(count: int) -> Tensor:
    """Fixed integers between -PRIME and PRIME, so that a sum with them changes with the values' order."""
    places = torch.arange(1, count + 1, device="cpu")
    return places * places * _MULTIPLIER % PRIME * 2 - PRIME


@functools.cache
def _weights(device: torch.device) -> Tensor:
    return (scattered_weights(PERIOD).double() / PRIME).to(device)


def _sums(values: Tensor, tame: bool) -> Tensor:
    device = values.device if values.device.type in ROWS_AT_ONCE else torch.device("cpu")  # others may lack fp64
    weights, count, total = _weights(device), values.numel(), None
    whole_rows = count // PERIOD * PERIOD
    for first, end in itertools.pairwise(
        sorted({*range(0, whole_rows, PERIOD * ROWS_AT_ONCE[device.type]), whole_rows, count})
    ):
        wide = values[first:end].to(device).double()
        if tame:
            wide = torch.where(wide.abs() < LARGEST, wide, wide.sign().nan_to_num(1) * 0.5 + wide.isnan())
        columns = wide.view(-1, PERIOD).sum(0) if end - first > PERIOD else wide
        found = torch.stack([columns.sum(), wide.dot(wide), columns.dot(weights[: end - first])])
        total = found if total is None else total + found
    return torch.zeros(3, device="cpu") if total is None else total


def sums(parts: list[Tensor]) -> list[float]:
    """The count, the sum, the sum of squares, and the pattern: a sum with fixed scattered weights."""
    total = [0.0] * 4
    for values in (part.reshape(-1) for part in parts):
        found = _sums(values, tame=False).tolist()
        if not found[1] < LARGEST**2:
            found = _sums(values, tame=True).tolist()
        total = [so_far + more for so_far, more in zip(total, [len(values), *found], strict=True)]
    return total
