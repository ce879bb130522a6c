"""The record's calls that take NumPy's arrays, for front ends whose programs have it."""

from typing import Any

from . import binding
from .record import Fields, Record, encode

# In the order of binding.DTYPES.
NAMES = ("float64", "float32", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")


def is_array(value: Any) -> bool:
    return hasattr(value, "ctypes") and value.dtype.name in NAMES and value.ndim <= binding.MAX_AXES


def _describe(array: Any) -> bytes:
    return binding.describe(array.ctypes.data, NAMES.index(array.dtype.name), array.shape)


class ArrayRecord(Record):
    gives_way = True

    def array(self, phase: str, fields: Fields, array: Any) -> None:
        values = array if array.flags.c_contiguous else array.copy()
        self.call("tensor", encode({"phase": phase, **fields}), _describe(values))

    def nudged(self, array: Any, compute: str) -> Any:
        values = array.copy()
        self.call("nudge", _describe(values), binding.DTYPES.index(compute))
        return values
