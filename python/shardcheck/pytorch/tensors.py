"""Reads any kind of tensor without disturbing the program."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import compat

SAMPLE_SIZE = 128
MAX_NESTING = 3
MAX_ITEMS = 64
LARGEST_MADE_DENSE = 1 << 24  # values: a graph's adjacency matrix would fill the memory
PLAIN = (Tensor, torch.nn.Parameter)
SKETCHED = (torch.float32, torch.bfloat16, torch.float16)
# Types that only hold bits, which no operation converts.
PACKED = frozenset(
    value
    for name, value in vars(torch).items()
    if type(value) is torch.dtype and re.fullmatch(r"bits.*|float4.*|u?int[1-7]|qu?int.*", name)
)


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN and compat.is_dtensor(tensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's values as a plain tensor outside the graph. It shares memory, but not the version counter.

    A complex value is a pair of reals, on one more axis.
    """
    values = _stored(tensor)
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj().resolve_neg())
    return values.resolve_neg() if values.is_neg() else values


def local_or_itself(tensor: Tensor) -> Tensor:
    """As `local` but cheaper, for a caller that needs only the type, the shape or the address."""
    is_plain = type(tensor) in PLAIN and not (tensor.is_sparse or tensor.is_complex() or tensor.is_neg())
    return tensor if is_plain else local(tensor)


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _content(wrapper: Any) -> Tensor | None:
    """The tensor in which a wrapper keeps this rank's values as they are, if it does."""
    if compat.is_dtensor(wrapper):
        return compat.shard_of(wrapper)  # type: ignore[no-any-return]
    if type(wrapper).__name__ == "AsyncCollectiveTensor":
        return compat.awaited(wrapper)  # type: ignore[no-any-return]
    held = [getattr(wrapper, name) for name in getattr(wrapper, "__tensor_flatten__", lambda: [()])()[0]]
    if hasattr(wrapper, "fsdp_pre_all_gather"):  # it is cast only while it is gathered, and keeps a scale for that
        held = held[:1]
    return held[0] if len(held) == 1 and (held[0].shape, held[0].dtype) == (wrapper.shape, wrapper.dtype) else None


def _unwrapped(tensor: Tensor) -> Tensor:
    while _is_wrapper(tensor) and (content := _content(tensor)) is not None:
        tensor = content
    return tensor


def _stored(tensor: Tensor) -> Tensor:
    if type(tensor) in PLAIN:
        return tensor.detach().to_dense() if tensor.is_sparse else tensor.data
    with compat.without_subclass_code():
        tensor = _unwrapped(tensor)
        return tensor.detach().to_dense() if tensor.is_sparse else tensor.data


def has_values(tensor: Tensor) -> bool:
    """False for meta, fake, lazy, nested, transformed and quantised tensors, and for those whose memory was freed."""
    if type(tensor) in PLAIN:
        with compat.without_function_modes():  # each attribute would pass through the lift
            return _is_in_memory(tensor)
    with compat.without_subclass_code():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
            return False
        content = _unwrapped(tensor)
        return not _is_wrapper(content) and _is_in_memory(content)


def _is_in_memory(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_nested or tensor.dtype in PACKED or compat.is_transformed(tensor):
        return False
    if tensor.layout is not torch.strided:  # an embedding's gradient has dense rows, and is no larger than its weight
        return tensor.is_sparse and (tensor.dense_dim() > 0 or tensor.numel() <= LARGEST_MADE_DENSE)
    reach = tensor.numel()
    if reach and not tensor.is_contiguous():
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not reach or (tensor.storage_offset() + reach) * tensor.element_size() <= compat.bytes_held(tensor)


def form_of(tensor: Tensor) -> tuple[Any, ...]:
    """Empty unless it is a plain matrix or the like, of real numbers."""
    plain = type(tensor) in PLAIN and tensor.dtype in SKETCHED and tensor.numel() and (tensor.is_cpu or tensor.is_cuda)
    return (torch.strided, tensor.dtype, tensor.shape, tensor.device) if plain else ()


def has_form(tensor: Tensor, form: tuple[Any, ...]) -> bool:
    """Whether it has values, and they lie in a row. Freed memory leaves only the offset as an address."""
    return (
        type(tensor) in PLAIN
        and (tensor.layout, tensor.dtype, tensor.shape, tensor.device) == form
        and tensor.is_contiguous()
        and tensor.data_ptr() > tensor.storage_offset() * 4
        and not tensor.is_neg()
    )


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share their storage."""
    return compat.storage_id(_stored(tensor))


def _items(value: Any, most: float) -> list[tuple[Any, Any]]:
    """Of a sequence, mapping or dataclass. These may run the program's own code, whose errors are not ours to raise."""
    kind = type(value)
    with contextlib.suppress(Exception):
        if issubclass(kind, (tuple, list)) and len(value) <= most:
            # A tensor that comes with the handle of a collective is still being written.
            return [] if any(type(item) is compat.PENDING_WORK for item in value) else list(enumerate(value))
        if issubclass(kind, Mapping) and len(value) <= most:
            return list(value.items())
        if dataclasses.is_dataclass(kind):
            return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def walk(value: Any, path: str = "", depth: int = MAX_NESTING) -> Iterator[tuple[str, Tensor]]:
    """The tensors in `value`, through tuples, lists, mappings and dataclasses, each with its dotted path."""
    if issubclass(type(value), Tensor):  # `isinstance` would ask a proxy, whose object may be gone
        yield path, value
    elif depth and value is not None:
        for key, item in _items(value, MAX_ITEMS):
            yield from walk(item, f"{path}.{key}" if path else str(key), depth - 1)


def returned(value: Any, path: str = "", depth: int = 2 * MAX_NESTING) -> Iterator[tuple[str, Tensor]]:
    """As `walk`, but through sequences of any length, and objects too. A cache only holds what later calls read."""
    kind = type(value)
    if issubclass(kind, Tensor):
        yield path, value
        return
    items: Any = _items(value, float("inf"))
    if issubclass(kind, tuple) and (names := getattr(value, "__match_args__", None)):  # a named tuple
        items = zip(names, value, strict=False)
    elif not (items or callable(value) or issubclass(kind, ModuleType) or "Cache" in kind.__name__):
        with contextlib.suppress(TypeError, ReferenceError):
            items = list(vars(value).items())
    for key, item in items if depth else ():
        yield from returned(item, f"{path}.{key}" if path else str(key), depth - 1)


def leaves_behind(roots: list[Any]) -> list[Tensor]:
    """Those to which a backward from these tensors would give a gradient."""
    waiting, seen = [getattr(root, "grad_fn", None) for root in roots], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def first_floating(value: Any) -> Tensor | None:
    """A complex one only if there is no real one."""
    if type(value) is Tensor:
        return value if is_continuous(value) and has_values(value) else None
    real = next((t for _, t in walk(value) if t.is_floating_point() and has_values(t)), None)
    return next((t for _, t in walk(value) if t.dtype.is_complex and has_values(t)), None) if real is None else real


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
    if not has_values(tensor):
        return ()
    values = local(tensor)
    return (values.dtype, values.numel(), marks(values).tolist()) if values.numel() else (values.dtype,)


def marks(values: Tensor) -> Tensor:
    """Some of the values' bits, and the sum of all, left on their device."""
    values = values.reshape(-1).contiguous()
    # One value counts as contiguous with any stride.
    bits = values.as_strided(values.shape, (1,)).view(torch.uint8)
    if len(bits) % 8 or bits.storage_offset() % 8 or bits.data_ptr() % 8:
        bits = torch.cat([bits, bits.new_zeros(8 - len(bits) % 8)])[: (len(bits) + 7) // 8 * 8]
    words = bits.view(torch.int64)  # the sum of a narrower type would widen all its input first
    return torch.cat([words[:: max(1, len(words) // SAMPLE_SIZE) | 1], words.sum(0, keepdim=True)])


def _may_overlap(tensor: Tensor) -> bool:
    """Whether some elements may share their memory, as those of an expanded tensor or of sliding windows do."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Change a tensor's local values behind autograd's back. `values` are as many, in any shape."""
    if not has_values(tensor):
        return
    with compat.without_subclass_code():
        holder, values = _unwrapped(tensor), local(values)
        with torch.inference_mode(holder.is_inference()):
            target = _stored(holder)
            if target.is_complex():
                values = torch.complex(*values.to(compat.real_type(target.dtype)).reshape(-1, 2).unbind(1))
            if not target.is_contiguous() and _may_overlap(target):
                holder.data = values.to(target, copy=True).reshape(target.shape)
            elif not (target.is_contiguous() and target.data_ptr() == values.data_ptr()):  # else they are there already
                target.copy_(values.reshape(target.shape))
