"""Finds the modules and NumPy generators that exist. Searching all of Python's objects takes a tenth of a second."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

_shared: list[list[Any]] | None = None  # holds the last search, while it cannot go out of date


def _search() -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    kinds = (nn.Module, numpy.Generator, numpy.RandomState) if numpy else (nn.Module,)
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]


def instances(*kinds: type) -> list[Any]:
    shared = [] if _shared is None else _shared
    if not shared:
        shared.append(_search())
    found = shared[0]
    return [thing for thing in found if issubclass(type(thing), kinds)]


@contextlib.contextmanager
def one_search() -> Iterator[None]:
    """For a stretch in which none of the program's own code runs."""
    global _shared
    _shared = []
    try:
        yield
    finally:
        _shared = None
