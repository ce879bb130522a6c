"""The C functions of src/record/recorder.h and src/trace/replica_log.h, and the structures that they take."""

import ctypes
import os
import struct
from collections.abc import Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any

from ..library import Failure
from .plan import Plan

MAX_AXES = 8
DTYPES = ("fp64", "fp32", "bf16", "fp16", "i64", "i32", "i16", "i8", "u8", "bool")  # in the order of sc_dtype

# Packing takes a fraction of the time that a ctypes structure does, once for every module call.
_TENSOR_LAYOUT = struct.Struct(f"Pi0qi{MAX_AXES}q")
_NO_SIZES = (0,) * MAX_AXES
# An `sc_location`: device, stream, NVRTC's path, and the strides of the tensor as rows of its last axis.
LOCATION = struct.Struct("iPPqq")

# Each function's result, and its parameters after the handle.
Signatures = dict[str, tuple[Any, ...]]
_TENSOR, _LOCATION, _ERROR, _FLAG = c_char_p, c_char_p, POINTER(Failure), POINTER(c_bool)
RECORDER: Signatures = {
    "event": (c_int, c_char_p, _ERROR),
    "tensor": (c_int, c_char_p, _TENSOR, _ERROR),
    "parameter": (c_int, c_char_p, _TENSOR, _ERROR),
    "place": (c_int, c_bool, _ERROR),
    "start": (c_int, c_int, c_int64, _TENSOR, _FLAG, _ERROR),
    "pin": (c_int, c_int, c_int64, _TENSOR, _FLAG, _ERROR),
    "stand_in": (c_int, c_int, c_int64, _TENSOR, _ERROR),
    "device_tensor": (c_int, c_char_p, _TENSOR, _LOCATION, _FLAG, _ERROR),
    "device_stand_in": (c_int, c_int, c_int64, _TENSOR, _LOCATION, _FLAG, _ERROR),
    "device_nudge": (c_int, c_int, _TENSOR, _LOCATION, _FLAG, _ERROR),
    "together": (c_int, c_char_p, c_int, c_char_p, c_char_p, c_char_p, _LOCATION, c_char_p, _ERROR),
    "device_prepare": (c_int, c_int, _LOCATION, _ERROR),
    "device_send": (c_int, _ERROR),
    "sketches": (c_bool, c_int),
    "bypasses": (c_bool, c_int),
    "batch_width": (c_int64,),
    "follows_format_3": (c_bool,),
    "follows_frozen": (c_bool,),
    "joins": (c_bool,),
    "last_step": (c_int,),
    "keeps_start": (c_bool, c_int),
    "loss_factor": (c_double, c_int, c_bool),
    "nudge": (None, _TENSOR, c_int),
    "batch": (c_int, c_char_p, _TENSOR, _FLAG, _ERROR),
    "route": (c_int, c_char_p, _TENSOR, _TENSOR, _TENSOR, c_int, _FLAG, _ERROR),
    "draw": (c_int, c_char_p, _TENSOR, _TENSOR, _FLAG, _ERROR),
    "follow": (c_int, _TENSOR, _FLAG, _ERROR),
    "pinned": (c_char_p, c_char_p, c_int),
    "end_step": (c_int, _ERROR),
    "close": (c_int, _ERROR),
    "all_closed": (c_bool,),
    "free": (None,),
}
REPLICA_LOG: Signatures = {
    "due": (c_bool, c_int64),
    "weight": (c_int, c_char_p, c_int, _TENSOR, _ERROR),
    "end_reading": (c_int, c_int64, _ERROR),
}


def describe(address: int, dtype: int, sizes: Sequence[int]) -> bytes:
    """An `sc_tensor`, for contiguous values with at most MAX_AXES axes."""
    return _TENSOR_LAYOUT.pack(address, dtype, len(sizes), *sizes, *_NO_SIZES[len(sizes) :])


class Handle:
    """An open object of the C library, such as an `sc_recorder`."""

    def __init__(self, kind: str, signatures: Signatures, plan: Plan, rank: int, world: int) -> None:
        # PyDLL keeps the interpreter's lock, which orders the calls from autograd's threads.
        library = ctypes.PyDLL(os.environ["SHARDCHECK_LIBRARY"])
        self._pointer, self._error = c_void_p(), Failure()
        self._functions = {}
        for name, (result, *parameters) in signatures.items():
            function = library[f"{kind}_{name}"]
            function.restype, function.argtypes = result, [c_void_p, *parameters]
            self._functions[name] = function, _ERROR in parameters
        if library[f"{kind}_open"](os.fsencode(plan.path), rank, world, byref(self._pointer), byref(self._error)):
            raise self._error.error()

    def call(self, name: str, *arguments: Any) -> Any:
        function, can_fail = self._functions[name]
        if not can_fail:
            return function(self._pointer, *arguments)
        if function(self._pointer, *arguments, byref(self._error)):
            raise self._error.error()
        return None
