"""Gives each row of a batch a key that depends on its values alone, and so on no layout."""

import functools

import torch
from torch import Tensor

from ..tensors import local

FLOATS = 1024  # of a row, which are enough to tell pictures apart


def _keys(rows: Tensor, mask: Tensor | None) -> list[int]:
    flat = rows.reshape(len(rows), -1)
    if rows.is_floating_point():  # rounded, so that a cast of the same data is the same
        flat = flat[:, :: max(1, flat.shape[1] // FLOATS) | 1].bfloat16().contiguous().view(torch.int16)
    elif mask is not None and mask.shape == rows.shape:
        flat = flat.masked_fill(mask.reshape(flat.shape) == 0, -1)
        return [hash(tuple(token for token in row if token != -1)) for row in flat.tolist()]
    return [hash(tuple(row)) for row in flat.tolist()]


class Samples:
    """`data` are a pass's arguments. One token a row continues `before`, as in decoding with a cache."""

    def __init__(self, data: list[tuple[str, Tensor]], before: "Samples | None") -> None:
        self._data = [(slot, local(tensor)) for slot, tensor in data if tensor.numel()]
        self._before: Tensor | None = vars(before).get("keys") if before else None

    @functools.cached_property
    def keys(self) -> Tensor:
        """From the argument that best tells the rows apart. Most passes draw nothing, and never ask."""
        mask = next((tensor for slot, tensor in self._data if slot.endswith("attention_mask")), None)
        tables = [tensor for _, tensor in self._data if tensor.dim() > 1] or [tensor for _, tensor in self._data]
        keys = [_keys(tensor, mask) for tensor in tables if tensor is not mask]
        best = max(keys, key=lambda one: (len(one), len(set(one))), default=[])
        if self._before is not None and any(tensor.shape == (len(self._before), 1) for tensor in tables):
            tokens = next(tensor for tensor in tables if tensor.shape == (len(self._before), 1))
            best = [hash(pair) for pair in zip(self._before.tolist(), _keys(tokens, None), strict=True)]
        self._data = []
        return torch.tensor(best, dtype=torch.int64, device="cpu")
