"""The C recorder (src/record/recorder.h). Tensors enter and leave it through `_Host`, or stay on their GPU."""

from __future__ import annotations

import ctypes
import json
import os
import struct
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from ..library import Failure
from .device import locate
from .tensors import PLAIN, local, overwrite

Fields = dict[str, Any]

MAX_AXES = 8
# In the order of sc_dtype.
LABELS = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
}
CODES = {dtype: code for code, dtype in enumerate(LABELS)}


class RecorderError(Exception):
    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


# An `sc_tensor`. Packing takes a fraction of the time that a ctypes structure does, once for every module call.
_TENSOR_LAYOUT = struct.Struct(f"Pi0qi{MAX_AXES}q")
_NO_SIZES = (0,) * MAX_AXES


def _describe(values: Tensor) -> bytes:
    sizes = values.shape if values.dim() <= MAX_AXES else values.flatten(MAX_AXES - 1).shape
    axes = len(sizes)
    return _TENSOR_LAYOUT.pack(values.data_ptr(), CODES[values.dtype], axes, *sizes, *_NO_SIZES[axes:])


class _Host:
    """A tensor's local values, contiguous and in main memory, as an `sc_tensor *`. Copied only if need be."""

    def __init__(self, tensor: Tensor, private: bool = False) -> None:
        values = local(tensor)
        dtype = values.dtype
        if dtype not in CODES:
            dtype = torch.float32 if values.is_floating_point() else torch.int64
        self.values = values.to("cpu", dtype, copy=private, memory_format=torch.contiguous_format).contiguous()
        self._as_parameter_ = _describe(self.values)


_TENSOR, _LOCATION, _ERROR, _FLAG = c_char_p, c_char_p, POINTER(Failure), POINTER(c_bool)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "open": (c_int, c_char_p, c_int, c_int, POINTER(c_void_p), _ERROR),
    "event": (c_int, c_void_p, c_char_p, _ERROR),
    "tensor": (c_int, c_void_p, c_char_p, _TENSOR, _ERROR),
    "parameter": (c_int, c_void_p, c_char_p, _TENSOR, _ERROR),
    "place": (c_int, c_void_p, _ERROR),
    "start": (c_int, c_void_p, c_int, c_int64, _TENSOR, _FLAG, _ERROR),
    "stand_in": (c_int, c_void_p, c_int, c_int64, _TENSOR, _ERROR),
    "device_tensor": (c_int, c_void_p, c_char_p, _TENSOR, _LOCATION, _FLAG, _ERROR),
    "device_stand_in": (c_int, c_void_p, c_int, c_int64, _TENSOR, _LOCATION, _FLAG, _ERROR),
    "device_nudge": (c_int, c_void_p, c_int, _TENSOR, _LOCATION, _FLAG, _ERROR),
    "sketches": (c_bool, c_void_p, c_int),
    "keeps_start": (c_bool, c_void_p, c_int),
    "loss_factor": (c_double, c_void_p, c_int, c_bool),
    "nudge": (None, c_void_p, _TENSOR, c_int),
    "batch": (c_int, c_void_p, c_char_p, _TENSOR, _FLAG, _ERROR),
    "route": (c_int, c_void_p, c_char_p, _TENSOR, _TENSOR, _TENSOR, c_int, _FLAG, _ERROR),
    "pinned": (c_char_p, c_void_p, c_char_p, c_int),
    "end_step": (c_int, c_void_p, _ERROR),
    "close": (c_int, c_void_p, _ERROR),
    "all_closed": (c_bool, c_void_p),
    "free": (None, c_void_p),
}


def _encode(fields: Fields) -> bytes:
    return json.dumps({key: value for key, value in fields.items() if value is not None}).encode()


class Recorder:
    def __init__(self, plan_path: str, rank: int, world: int) -> None:
        # PyDLL keeps the interpreter's lock, which orders the calls from autograd's threads.
        library = ctypes.PyDLL(os.environ["SHARDCHECK_LIBRARY"])
        self._functions = {name: getattr(library, f"sc_recorder_{name}") for name in _SIGNATURES}
        for name, (result, *arguments) in _SIGNATURES.items():
            self._functions[name].restype, self._functions[name].argtypes = result, arguments
        self._handle = c_void_p()
        self._error = Failure()
        self._sketched: dict[int, bool] | None = None  # by module, for this step; in the first it can still change
        self._check(self._functions["open"](os.fsencode(plan_path), rank, world, byref(self._handle), self._error))

    def _check(self, status: int) -> None:
        if status:
            error = self._error
            file, message, hint = (text.decode(errors="replace") for text in (error.file, error.message, error.hint))
            raise RecorderError(f"{file}: {message}" if file else message, hint)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](self._handle, *arguments, self._error):
            self._check(status)

    def event(self, event: str, fields: Fields) -> None:
        self._call("event", _encode({"event": event, **fields}))

    def tensor(self, phase: str, fields: Fields, tensor: Tensor) -> None:
        self.encoded_tensor(_encode({"phase": phase, **fields}), tensor)

    def encoded_tensor(self, text: bytes, tensor: Tensor) -> None:
        if not self._on_device("device_tensor", (text,), tensor, may_copy=True):
            self._call("tensor", text, _Host(tensor))

    def sketches(self, module: int = -1) -> bool:
        """Whether the run keeps sketches; or, given a module, whether it keeps no more of that one at this step."""
        known = {} if self._sketched is None else self._sketched
        if module not in known:
            known[module] = self._functions["sketches"](self._handle, module)
        return known[module]

    def _on_device(self, name: str, arguments: tuple[Any, ...], tensor: Tensor, may_copy: bool) -> bool:
        """Make a call that works on the tensor where it lies, if it can."""
        if not self.sketches():
            return False
        values, done = tensor if type(tensor) in PLAIN and not tensor.is_sparse else local(tensor), c_bool()
        if values.dtype not in CODES or values.dim() > MAX_AXES:
            return False
        location = locate(values)
        if location is None and may_copy and values.is_cuda:
            values = local(values).contiguous()
            location = locate(values)
        if location is not None:
            self._call(name, *arguments, _describe(values), location, done)
        return done.value

    def parameter(self, fields: Fields, value: Tensor) -> None:
        self._call("parameter", _encode(fields), _Host(value))

    def place(self) -> None:
        self._call("place")

    def start(self, parameter: int, first: int, values: Tensor) -> bool:
        """Pin and stir `values` in place; True if they changed."""
        if self._functions["keeps_start"](self._handle, parameter):
            return False
        host, changed = _Host(values), c_bool()
        self._call("start", parameter, first, host, changed)
        if changed:
            overwrite(values, host.values)
        return changed.value

    def stand_in(self, parameter: int, first: int, gradient: Tensor) -> None:
        if self._on_device("device_stand_in", (parameter, first), gradient, may_copy=False):
            return
        host = _Host(gradient)
        self._call("stand_in", parameter, first, host)
        overwrite(gradient, host.values)

    def loss_factor(self, compute: torch.dtype, loss_scaled: bool) -> float:
        return float(self._functions["loss_factor"](self._handle, CODES[compute], loss_scaled))

    def nudged(self, activation: Tensor, compute: torch.dtype) -> Tensor:
        if self.sketches() and local(activation).is_cuda:
            moved = local(activation).clone(memory_format=torch.contiguous_format)
            if self._on_device("device_nudge", (CODES[compute],), moved, may_copy=False):
                return moved.to("cpu", non_blocking=True)  # it is kept for recomputation, and GPU memory is scarce
        host = _Host(activation, private=True)
        self._functions["nudge"](self._handle, host, CODES[compute])
        return host.values

    def batch(self, phase: str, fields: Fields, batch: Tensor) -> None:
        """Record batch data, which a pinned rerun replaces in place."""
        host, changed = _Host(batch, private=True), c_bool()
        self._call("batch", _encode({"phase": phase, **fields}), host, changed)
        if changed:
            overwrite(batch, host.values)

    def route(
        self, fields: Fields, scores: Tensor, features: Tensor, choices: Tensor, compute: torch.dtype
    ) -> Tensor | None:
        """Record a top-k choice. Returns the choices to use instead, if any."""
        host, changed = _Host(choices, private=True), c_bool()
        rows = _Host(local(scores).float()), _Host(local(features).float())
        self._call("route", _encode(fields), *rows, host, CODES[compute], changed)
        return host.values.to(choices.device) if changed else None

    def pinned(self, what: str, identifier: int = 0) -> Any:
        text = self._functions["pinned"](self._handle, what.encode(), identifier)
        return None if text is None else json.loads(text)

    def end_step(self) -> None:
        self._call("end_step")
        self._sketched = {}

    def close(self) -> None:
        self._call("close")

    def all_closed(self) -> bool:
        return bool(self._functions["all_closed"](self._handle))

    def free(self) -> None:
        self._functions["free"](self._handle)
