"""The settings of modules and optimizers that take part in the mathematics."""

import math
import re
from typing import Any

from torch import Tensor, nn

from .. import compat

# Real numbers in torch.nn's own classes, which people also write as integers.
REAL_NUMBERS = re.compile(r"p|eps|momentum|negative_slope|alpha|beta|threshold|(min|max)_val|dropout|lambd|max_norm")
# Whole numbers and switches of torch.nn's own classes that no layout changes.
SHAPE_FREE = ("num_heads", "norm_first")
CHOICE_NAMES = re.compile(r"approximate|nonlinearity|padding_mode|(.*_)?act(ivation)?(_fn|_function|_name|_type)?")
CHOICES = re.compile(
    r"none|tanh|sigmoid|zeros|reflect|replicate|circular|swish|mish|(\w+_)?(re|ge|si|e|se|swig|geg|reg)lu\d?(_\w+)?"
)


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
        # With its shape in the key, a shard of a buffer is compared with nothing.
        if type(buffer) is Tensor and buffer.is_floating_point() and not buffer.is_meta and "running_" not in name:
            size = float(buffer.detach().cpu().double().nan_to_num(0, 0, 0).abs().sum())
            found[f"buffer {name}{list(buffer.shape)}"] = size
    return found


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
