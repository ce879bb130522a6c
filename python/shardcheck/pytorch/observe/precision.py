"""Works out the type that a pass computes in."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import compat
from ..adapters.base import Adapter
from ..model import naming
from ..model.structure import Node
from ..tensors import local_or_itself

FINE_TO_COARSE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
FP8 = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e4m3fnuz: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e5m2fnuz: "e5m2",
}
# Words in the name of a setting or of its choice, from the coarsest scales to the finest.
SCALES = {"tensorwise": "tensor", "axiswise": "row", "rowwise": "row", "blockwise": "block", "block_size": "block"}
SETTINGS_DEPTH = 3

_fp8_by_model: WeakKeyDictionary[Node, dict[str, str]] = WeakKeyDictionary()


def coarser(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return max(a, b, key=FINE_TO_COARSE.index) if b in FINE_TO_COARSE else a


def in_use(compute: torch.dtype, seen: torch.dtype, device: str) -> torch.dtype:
    """The coarsest of the two types and that of autocast, which leaves fp64 alone."""
    compute = coarser(compute, seen)
    if compute in (FINE_TO_COARSE[0], FINE_TO_COARSE[-1]):
        return compute
    return coarser(compute, compat.autocast_type(device) or compute)


class Survey(NamedTuple):
    """Of a model. Going through all its modules takes too long to be done at every pass of a run with sketches."""

    types: set[torch.dtype]
    device: str | None
    convolves: bool

    @classmethod
    def of(cls, root: Node) -> "Survey":
        weights = [local_or_itself(parameter.part.read()) for parameter in root.all_parameters()]
        convolves = any(isinstance(node.module, (compat.CONVOLUTION, nn.RNNBase)) for node in root.tree())
        return cls({weight.dtype for weight in weights}, weights[0].device.type if weights else None, convolves)


def at_start(adapters: list[Adapter], root: Node, survey: Survey, inputs: list[Tensor]) -> tuple[torch.dtype, str]:
    device = survey.device or (inputs[0].device.type if inputs else "cpu")
    seen = survey.types or {tensor.dtype for tensor in inputs}
    types = list(seen.intersection(FINE_TO_COARSE)) or [torch.get_default_dtype()]
    types += [dtype for adapter in adapters if (dtype := adapter.compute_type())]
    types += _decorated_types(vars(root.module).get("forward")) if root.module is not None else ()
    return in_use(FINE_TO_COARSE[0], functools.reduce(coarser, types), device), device


def uses_tf32(device: str, survey: Survey) -> bool:
    return device == "cuda" and (compat.tf32_products() or (survey.convolves and compat.tf32_convolutions()))


def coarsest_fp8(types: Iterable[Any]) -> str | None:
    return max((FP8[dtype] for dtype in types if dtype in FP8), default=None)


def fp8_in(root: Node) -> dict[str, str]:
    """The fields of a pass that say how its products round. Their operands come and go inside one operation, but the
    module that holds the matrix has the type in its settings, as torchao's does, or in the matrix itself."""
    if root not in _fp8_by_model:
        types: list[Any] = []
        words: set[str] = set()
        for node in root.tree():
            matrices = [parameter.values.dtype for parameter in node.parameters.values() if parameter.values.dim() > 1]
            settings = (
                list(_settings(vars(node.module), SETTINGS_DEPTH)) if matrices and node.module is not None else []
            )
            own = matrices + [value for _, value in settings if isinstance(value, torch.dtype)]
            if coarsest_fp8(own):
                types += own
                words |= {value.name.lower() if isinstance(value, enum.Enum) else name for name, value in settings}
        scales = [label for word, label in SCALES.items() if word in words]
        fields = {"fp8": coarsest_fp8(types), "scales": scales[-1] if scales else None}
        _fp8_by_model[root] = {name: value for name, value in fields.items() if value}
    return _fp8_by_model[root]


def _settings(attributes: dict[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in attributes.items():
        if depth and dataclasses.is_dataclass(type(value)):
            yield from _settings(getattr(value, "__dict__", {}), depth - 1)
        elif value is not None:
            yield name, value


def _decorated_types(forward: Any) -> Iterator[torch.dtype]:
    """Accelerate replaces a model's `forward` with one under autocast, which compiled code would hide."""
    while forward is not None:
        if inspect.isfunction(forward):
            for value in naming.enclosed(forward):
                if compat.is_enabled_autocast(value):
                    yield value.fast_dtype
        forward = getattr(forward, "__wrapped__", None)
