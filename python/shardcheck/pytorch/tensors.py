"""Reads any kind of tensor without disturbing the program."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import compat

SAMPLE_SIZE = 128
SUMMED_AT_ONCE = 1 << 23
MAX_NESTING = 3
MAX_ITEMS = 64
PLAIN = (Tensor, torch.nn.Parameter)


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN and compat.is_dtensor(tensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's values as a plain tensor outside the graph. It shares memory, but not the version counter.

    A complex value is a pair of reals, on one more axis.
    """
    values = _stored(tensor)
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _stored(tensor: Tensor) -> Tensor:
    if type(tensor) in PLAIN and not tensor.is_sparse:
        return tensor.data
    if is_distributed(tensor):
        tensor = compat.shard_of(tensor)
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = compat.awaited(tensor)
    if tensor.is_sparse:
        return tensor.detach().to_dense()
    return tensor.data


def has_values(tensor: Tensor) -> bool:
    """False for meta, fake, lazy, nested and quantised tensors, and for those whose memory was freed."""
    plain = type(tensor) in PLAIN and not tensor.is_sparse
    if (not plain and torch.nn.parameter.is_lazy(tensor)) or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    values = tensor if plain else _stored(tensor)
    if type(values).__torch_dispatch__ is not Tensor.__torch_dispatch__ or values.layout != torch.strided:
        return False
    return values.numel() == 0 or values.untyped_storage().nbytes() > 0


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share their storage."""
    return compat.storage_id(_stored(tensor))


def walk(value: Any, path: str = "", depth: int = MAX_NESTING) -> Iterator[tuple[str, Tensor]]:
    """The tensors in `value`, through tuples, lists, mappings and dataclasses, each with its dotted path."""
    if isinstance(value, Tensor):
        yield path, value
        return
    if depth == 0:
        return
    items: Any
    if isinstance(value, (tuple, list)) and len(value) <= MAX_ITEMS:
        items = enumerate(value)
    elif isinstance(value, Mapping) and len(value) <= MAX_ITEMS:
        items = value.items()
    elif dataclasses.is_dataclass(type(value)):
        items = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    else:
        return
    for key, item in items:
        yield from walk(item, f"{path}.{key}" if path else str(key), depth - 1)


def returned(value: Any, path: str = "", depth: int = 2 * MAX_NESTING) -> Iterator[tuple[str, Tensor]]:
    """As `walk`, but through sequences of any length, and objects too. A cache only holds what later calls read."""
    if isinstance(value, Tensor):
        yield path, value
        return
    items: Any = ()
    if isinstance(value, tuple) and (names := getattr(value, "__match_args__", None)):  # a named tuple
        items = zip(names, value, strict=False)
    elif isinstance(value, (tuple, list)):
        items = enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(type(value)):
        items = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    elif not (callable(value) or isinstance(value, ModuleType) or "Cache" in type(value).__name__):
        items = list(getattr(value, "__dict__", {}).items())
    for key, item in items if depth else ():
        yield from returned(item, f"{path}.{key}" if path else str(key), depth - 1)


def first_floating(value: Any) -> Tensor | None:
    """A complex one only if there is no real one."""
    if type(value) is Tensor:
        return value if is_continuous(value) and has_values(value) else None
    real = next((t for _, t in walk(value) if t.is_floating_point() and has_values(t)), None)
    return next((t for _, t in walk(value) if t.is_complex() and has_values(t)), None) if real is None else real


def sample(tensor: Tensor, size: int = SAMPLE_SIZE) -> Tensor:
    """A few values from all over the tensor, left on its device."""
    values = local(tensor).reshape(-1)
    return values[:: max(1, len(values) // size) | 1].clone()


def same(a: Tensor | None, b: Tensor | None) -> bool:
    """Equality that counts a NaN as equal to itself."""
    if a is None or b is None or a.shape != b.shape or a.dtype != b.dtype:
        return False
    b = b.to(a.device)
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    """Changes when the values do, however they were written. `_version` misses writes through `.data`."""
    values = local(tensor).reshape(-1)
    if values.numel() == 0:
        return (values.dtype,)
    bits = values.contiguous().view(torch.int16 if values.element_size() > 1 else torch.int8)
    total = sum(chunk.sum() for chunk in bits.split(SUMMED_AT_ONCE))  # a sum widens all its input first
    return values.dtype, len(values), int(total), sample(bits).tolist()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Change a tensor's values behind autograd's back."""
    with torch.inference_mode(tensor.is_inference()):
        target = local(tensor)
        if values.is_complex():
            values = local(values)
        if tensor.is_conj():  # `target` is a copy
            torch.view_as_real(_stored(tensor).conj()).copy_(values.view(target.shape))[..., 1].neg_()
        elif 0 in target.stride() and target.numel() > 1:  # an expanded tensor has no room for them
            fitted = values.to(target).view(target.shape)
            tensor.data = torch.view_as_complex(fitted) if tensor.is_complex() else fitted
        elif not (target.is_contiguous() and target.data_ptr() == values.data_ptr()):  # else they are there already
            target.copy_(values.view(target.shape))
