"""The settings of modules and optimizers that take part in the mathematics."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import compat
from ..tensors import has_values, local, sample
from .summaries import PRIME, scattered_weights

# Real numbers in torch.nn's own classes, which people also write as integers.
REAL_NUMBERS = re.compile(r"p|eps|momentum|negative_slope|alpha|beta|threshold|(min|max)_val|dropout|lambd|max_norm")
# Whole numbers and switches of torch.nn's own classes that no layout changes.
SHAPE_FREE = ("num_heads", "norm_first")
CHOICE_NAMES = re.compile(r"approximate|nonlinearity|padding_mode|(.*_)?act(ivation)?(_fn|_function|_name|_type)?")
CHOICES = re.compile(
    r"none|tanh|sigmoid|zeros|reflect|replicate|circular|swish|mish|(\w+_)?(re|ge|si|e|se|swig|geg|reg)lu\d?(_\w+)?"
)
NAMED_BITS = re.compile(r"([1-8])bit|fp(8)", re.IGNORECASE)
STATISTICS = re.compile(r"running_|num_batches_tracked")  # buffers that training does not read
PATTERN_SUMS, PATTERN_VALUES = 8, 1 << 20


def _is_choice(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(CHOICE_NAMES.fullmatch(name) and CHOICES.fullmatch(value))


def of_module(module: nn.Module) -> dict[str, Any]:
    builtin = type(module).__module__.startswith("torch.nn.")
    found: dict[str, Any] = {}
    for name, value in vars(module).items():
        if name.startswith("_"):
            continue
        if isinstance(value, float) or (builtin and type(value) is int and REAL_NUMBERS.fullmatch(name)):
            if math.isfinite(value):
                found[name] = float(value)
        elif _is_choice(name, value) or (builtin and name in SHAPE_FREE and isinstance(value, int)):
            found[name] = value
    for name, buffer in compat.own_buffers(module).items():
        if type(buffer) is Tensor and has_values(buffer) and not STATISTICS.search(name):
            # With its shape in the key, a shard of a buffer is compared with nothing.
            found |= _of_buffer(f"buffer {name}{list(buffer.shape)}", local(buffer))
    return found


def _of_buffer(key: str, buffer: Tensor) -> dict[str, Any]:
    """Sums with scattered weights, which change with the values' signs and order. Integers must agree exactly."""
    values = sample(buffer, PATTERN_VALUES).cpu()
    weights = scattered_weights(len(values))
    if not buffer.is_floating_point():
        return {key: str(int((values.long() * weights).sum()))}
    terms = values.double().nan_to_num(0, 0, 0) * weights / PRIME
    pattern = [float(terms[first::PATTERN_SUMS].sum()) for first in range(PATTERN_SUMS)]
    return {key: float(buffer.cpu().double().nan_to_num(0, 0, 0).abs().sum()), f"{key} pattern": pattern}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, (tuple, list)):
        items = [_plain(item) for item in value]
        return items if items and all(isinstance(item, (int, float)) for item in items) else None
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if isinstance(value, int) else None


# Bookkeeping of schedulers and frameworks, which no update reads.
BOOKKEEPING = re.compile(
    r"params|step|initial_lr|(max|min|base)_(lr|momentum)|swa_lr|\w+_mult|is_\w+|default_config|_.*"
)


def of_group(group: dict[str, Any]) -> dict[str, Any]:
    found = {name: _plain(value) for name, value in group.items() if not BOOKKEEPING.fullmatch(str(name))}
    return {name: value for name, value in found.items() if value is not None}


def is_blockwise(optimizer: Optimizer) -> bool:
    """Megatron-LM's Muon can be told to work on each shard by itself. Older releases call that `mode`."""
    return any(type(mode) is str and mode == "blockwise" for mode in map(vars(optimizer).get, ("tp_mode", "mode")))


def _stored(value: Any) -> Iterator[Tensor]:
    """The plain tensors behind a state, which may be a DTensor of a quantised subclass."""
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _stored(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value


def state_bits(optimizer: Optimizer, group: dict[str, Any]) -> int | None:
    """The bits for each value of the group's coarsest state, if that is stored in bytes."""
    named = NAMED_BITS.search(type(optimizer).__name__)
    found = [int(named[1] or named[2])] if named else []
    for weight in group["params"]:
        for value in optimizer.state.get(weight, {}).values():
            for stored in (value,) if type(value) is Tensor else _stored(value):
                if stored.element_size() == 1 and stored.dtype != torch.bool:
                    count = next(_stored(weight)).numel()
                    found += [bits for bits in (8, 4) if count > 1 and stored.numel() * 8 // count == bits]
    return min(found, default=None)
