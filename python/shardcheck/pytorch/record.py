"""The record's calls that take PyTorch's tensors. Those are copied to main memory, or stay on their GPU."""

import contextlib
import ctypes
import functools
import glob
import os
import sys
from array import array
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..inject import signs
from ..recorder import binding
from ..recorder.record import Fields, Record, encode
from . import compat, placements
from .tensors import has_values, local, local_or_itself, overwrite

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
LABELS = dict(zip(_FLOATS + _INTEGERS, binding.DTYPES, strict=True))
LARGEST_PINNED = 256 << 20  # bytes
CODES = {dtype: code for code, dtype in enumerate(LABELS)}


def rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _needs_gpu_or_port() -> bool:
    return torch.cuda.is_initialized() or "MASTER_PORT" in os.environ or (dist.is_available() and dist.is_initialized())


def _describe(values: Tensor) -> bytes:
    sizes = values.shape if values.dim() <= binding.MAX_AXES else values.flatten(binding.MAX_AXES - 1).shape
    return binding.describe(values.data_ptr(), CODES[values.dtype], sizes)


class Host:
    """A tensor's local values, contiguous and in main memory, as an `sc_tensor *`. Copied only if need be."""

    def __init__(self, tensor: Tensor, private: bool = False, pinned: bool = False) -> None:
        """A GPU fills `pinned` memory several times faster than fresh pages, but PyTorch never gives it back."""
        if not has_values(tensor):  # reading freed memory would end the process
            raise ValueError("a tensor has no values to read")
        values = local(tensor)
        dtype = values.dtype
        if dtype not in CODES:
            dtype = torch.float32 if values.is_floating_point() else torch.int64
        if pinned and values.is_cuda and values.numel() * dtype.itemsize <= LARGEST_PINNED:
            values = torch.empty(values.shape, dtype=dtype, device="cpu", pin_memory=True).copy_(values)
        elif private or dtype != values.dtype or not (values.is_cpu and values.is_contiguous()):
            values = values.to("cpu", dtype, copy=private, memory_format=torch.contiguous_format).contiguous()
        self.values = values
        self._as_parameter_ = _describe(self.values)


@functools.cache
def find_nvrtc() -> bytes | None:
    """The copy that came with PyTorch, which the system's loader may not know of."""
    major = (torch.version.cuda or "").partition(".")[0]
    folders = [os.path.join(os.path.dirname(torch.__file__), "lib")]
    folders += [os.path.join(glob.escape(path), "nvidia", "*", "lib") for path in sys.path]
    found = (path for folder in folders for path in glob.glob(os.path.join(folder, f"libnvrtc.so.{major}*")))
    return next(map(os.fsencode, found), None)


@functools.cache
def _nvrtc_address() -> int:
    return ctypes.cast(ctypes.c_char_p(find_nvrtc()), ctypes.c_void_p).value or 0  # the cache keeps those bytes alive


def _location(device: int, *strides: int) -> bytes:
    return binding.LOCATION.pack(device, compat.cuda_stream(device), _nvrtc_address(), *strides)


def _strides(values: Tensor, width: int) -> tuple[int, ...] | None:
    """Of the tensor as rows of its last axis, if those are evenly spaced."""
    try:
        return values.data.view(-1, width).stride()
    except RuntimeError:
        return None


class TensorRecord(Record):
    def open(self, rank: int, world: int) -> None:
        super().open(rank, world)
        self._may_be_light = self.plan.stop and not _needs_gpu_or_port()

    def close(self) -> None:
        if self._may_be_light and not _needs_gpu_or_port():  # then a test may train beside this program's twin
            signs.leave("light")
        super().close()

    def describe_device(self) -> dict[str, str]:
        found: dict[str, Any] = {
            "CPU kernels": torch.backends.cpu.get_cpu_capability(),
            "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        }
        with contextlib.suppress(RuntimeError):  # it refuses once the newer switches were used
            found["fp32 matmul precision"] = torch.get_float32_matmul_precision()
        if torch.cuda.is_initialized():  # asking would initialise it
            with contextlib.suppress(RuntimeError):
                found |= {"GPU": torch.cuda.get_device_name(), "CUDA": torch.version.cuda or torch.version.hip}
                found["cuDNN"] = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
        return super().describe_device() | {name: str(value) for name, value in found.items()}

    def tensor(self, phase: str, fields: Fields, tensor: Tensor) -> None:
        self.encoded_tensor(encode({"phase": phase, **fields}), tensor)

    def encoded_tensor(self, text: bytes, tensor: Tensor) -> None:
        if not self._on_device("device_tensor", (text,), tensor, may_copy=True):
            self.call("tensor", text, Host(tensor, pinned=self.plan.steer))

    def together(
        self, what: str, parameters: list[int], addresses: list[int], norms: list[float] | None, device: torch.device
    ) -> bytes:
        """One call for a tensor of each of these parameters. Returns a flag for each: whether that was enough."""
        done, location = ctypes.create_string_buffer(len(parameters)), None
        if device.type == "cuda":
            location = _location(device.index, 0, 0)
        lists = array("i", parameters).tobytes(), array("Q", addresses).tobytes(), norms and array("d", norms).tobytes()
        if not (location and torch.version.hip):
            self.call("together", what.encode(), len(parameters), *lists, location, done)
        return done.raw

    def summand(self, phase: str, fields: Fields, tensor: Tensor) -> None:
        """For a tensor of which this rank may hold only one term, or no values at all."""
        if has_values(tensor):
            values, ranks = placements.summand(tensor)
            self.tensor(phase, fields | {"partial": ranks}, values)

    def parameter(self, fields: Fields, value: Tensor) -> None:
        if value.is_cuda and value.dtype in CODES and not torch.version.hip:
            self.call("device_prepare", CODES[value.dtype], _location(value.get_device(), 0, 0))
        self.call("parameter", encode(fields), Host(value, pinned=self.plan.steer))

    def batch(self, phase: str, fields: Fields, batch: Tensor) -> None:
        """Record batch data, which a pinned rerun replaces in place."""
        if self.plan.pins and type(batch) is Tensor and batch.dim() == 2:
            width = self.call("batch_width")
            if width not in (0, batch.shape[1]):
                batch.data = batch.new_zeros(len(batch), width)
        self._update(batch, Host(batch, private=True), "batch", encode({"phase": phase, **fields}))

    def route(
        self, fields: Fields, scores: Tensor, features: Tensor, choices: Tensor, compute: torch.dtype
    ) -> Tensor | None:
        """Record a top-k choice. Returns the choices to use instead, if any."""
        host, changed = Host(choices, private=True), ctypes.c_bool()
        rows = Host(local(scores).float()), Host(local(features).float())
        self.call("route", encode(fields), *rows, host, CODES[compute], changed)
        return host.values.to(choices.device) if changed else None

    def draw(self, fields: Fields, samples: Tensor, drawn: Tensor) -> Tensor | None:
        """Record random values. Returns those to use instead, if any."""
        host, changed = Host(drawn, private=True), ctypes.c_bool()
        self.call("draw", encode({"phase": "draw", **fields}), Host(samples), host, changed)
        return host.values.to(drawn.device) if changed else None

    def start(self, parameter: int, first: int, values: Tensor, stir: bool) -> bool:
        """Pin and stir `values` in place; True if they changed."""
        name = "start" if stir else "pin"
        return not self.call("keeps_start", parameter) and self._update(values, Host(values), name, parameter, first)

    def stand_in(self, parameter: int, first: int, gradient: Tensor) -> None:
        if not self._on_device("device_stand_in", (parameter, first), gradient, may_copy=False):
            host = Host(gradient)
            self.call("stand_in", parameter, first, host)
            overwrite(gradient, host.values)

    def nudged(self, activation: Tensor, compute: torch.dtype) -> Tensor:
        if self.sketches() and local(activation).is_cuda:
            moved = local(activation).clone(memory_format=torch.contiguous_format)
            if self._on_device("device_nudge", (CODES[compute],), moved, may_copy=False):
                return moved
        host = Host(activation, private=True)
        self.call("nudge", host, CODES[compute])
        return host.values

    def _update(self, tensor: Tensor, host: Host, name: str, *arguments: Any) -> bool:
        """Make a call that may change the values in `host`, and pass them on to `tensor` if it has."""
        changed = ctypes.c_bool()
        self.call(name, *arguments, host, changed)
        if changed:
            overwrite(tensor, host.values)
        return changed.value

    def _on_device(self, name: str, arguments: tuple[Any, ...], tensor: Tensor, may_copy: bool) -> bool:
        """Make a call that works on the tensor where it lies, if it can."""
        if not self.sketches() or torch.version.hip or not (values := local_or_itself(tensor)).is_cuda:
            return False
        shape, code = values.shape, CODES.get(values.dtype)
        if code is None or len(shape) > binding.MAX_AXES or 0 in shape:
            return False
        width = shape[-1] if shape else 1
        strides = (width, 1) if values.is_contiguous() else _strides(values, width)
        if strides is None:
            return may_copy and self._on_device(name, arguments, local(values).contiguous(), may_copy=False)
        location, done = _location(values.get_device(), *strides), ctypes.c_bool()
        self.call(name, *arguments, binding.describe(values.data_ptr(), code, shape), location, ctypes.byref(done))
        return done.value
