"""Finds the model that a module belongs to, and names its parts."""

import contextlib
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ..compat import WRAPPED_NAMES, children, own_parameters
from . import live


def descendants(module: nn.Module) -> list[nn.Module]:
    """`module` first, then each module below it once."""
    found: dict[int, nn.Module] = {}
    waiting = [module]
    while waiting:
        current = waiting.pop()
        if id(current) not in found:
            found[id(current)] = current
            waiting.extend(reversed([child for _, child in children(current)]))
    return list(found.values())


def holds_parameters(module: nn.Module) -> bool:
    return any(own_parameters(part) for part in descendants(module))


def wrapped(module: nn.Module, at_top: bool) -> nn.Module | None:
    """The module that `module` only wraps. Below the top, a child called `module` may be the model's own design."""
    inner = dict(children(module))
    if len(inner) != 1:
        return None
    ((name, child),) = inner.items()
    parallel = any("DataParallel" in kind.__name__ for kind in type(module).__mro__)
    if name in WRAPPED_NAMES or (name == "module" and (parallel or (at_top and not own_parameters(module)))):
        return child
    return None


def class_name(module: nn.Module) -> str:
    """`fully_shard` and parametrizations make a subclass on the fly."""
    kind = type(module)
    for base in kind.__bases__:
        if kind.__name__ in (f"FSDP{base.__name__}", f"DDP{base.__name__}", f"Parametrized{base.__name__}"):
            return base.__name__
    return kind.__name__


def live_models() -> list[list[nn.Module]]:
    """Each module that no other holds, with its descendants; the largest first."""
    modules = live.instances(nn.Module)
    held = {id(child) for module in modules for _, child in children(module)}
    return sorted((descendants(module) for module in modules if id(module) not in held), key=len, reverse=True)


def top_of(module: nn.Module, models: list[list[nn.Module]]) -> nn.Module:
    return next((model[0] for model in models if any(part is module for part in model)), module)


def enclosed(function: FunctionType) -> Iterator[Any]:
    """The values of the variables that a function shares with those around it."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has none yet
            yield cell.cell_contents
