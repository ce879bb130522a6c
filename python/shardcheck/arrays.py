"""Aligned tensors as NumPy arrays. NumPy is needed only once one is read."""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Iterator, Mapping
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import TYPE_CHECKING, Literal, NamedTuple

from . import library
from .library import Path, encoded

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Phase = Literal["init", "forward", "backward", "grad", "update"]


class Pair(NamedTuple):
    ref: NDArray[np.float64]
    test: NDArray[np.float64]  # NaN where no rank holds the element


class _Aligned(Mapping[str, Pair]):
    def __init__(self, handle: c_void_p) -> None:
        self._handle, self._lock = handle, threading.Lock()
        weakref.finalize(self, library.load().sc_aligned_free, handle)
        listing = library.load().sc_aligned_listing
        listing.restype = c_char_p
        self._items: dict[str, tuple[int, list[int]]] = {}
        for number, item in enumerate(json.loads(listing(handle))):
            name = item["name"] if item["name"] not in self._items else f"{item['name']}#{number}"
            self._items[name] = (number, item["shape"])

    def __getitem__(self, name: str) -> Pair:
        import numpy as np

        number, shape = self._items[name]
        pair = Pair(np.empty(shape), np.empty(shape))
        with self._lock:
            library.call("sc_aligned_read", self._handle, c_size_t(number), *(c_void_p(a.ctypes.data) for a in pair))
        return pair

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


def aligned(ref: Path, test: Path, phase: Phase = "grad", step: int = 1) -> Mapping[str, Pair]:
    """Two traces' tensors by the reference's names, with the test's shards joined. Each is read when asked for."""
    handle = c_void_p()
    library.call("sc_aligned_open", encoded(ref), encoded(test), encoded(phase), step, byref(handle))
    return _Aligned(handle)
