"""Describes a tensor on a GPU to the C library, which then reads or fills it where it lies."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
import struct
import sys

import torch
from torch import Tensor


@functools.cache
def find_nvrtc() -> bytes | None:
    """The copy that came with PyTorch, which the system's loader may not know of."""
    major = (torch.version.cuda or "").partition(".")[0]
    folders = [os.path.join(os.path.dirname(torch.__file__), "lib")]
    folders += [os.path.join(glob.escape(path), "nvidia", "*", "lib") for path in sys.path]
    found = (path for folder in folders for path in glob.glob(os.path.join(folder, f"libnvrtc.so.{major}*")))
    return next(map(os.fsencode, found), None)


# An `sc_location`: device, stream, NVRTC's path, and the strides of the tensor as rows of its last axis.
_LOCATION_LAYOUT = struct.Struct("iPPqq")


@functools.cache
def _nvrtc_address() -> int:
    return ctypes.cast(ctypes.c_char_p(find_nvrtc()), ctypes.c_void_p).value or 0  # the cache keeps those bytes alive


def locate(values: Tensor) -> bytes | None:
    """None for a tensor that is on no NVIDIA GPU, or whose rows are not evenly spaced."""
    if not values.is_cuda or torch.version.hip or values.numel() == 0:
        return None
    width = values.shape[-1] if values.dim() else 1
    try:
        strides = (width, 1) if values.is_contiguous() else values.data.view(-1, width).stride()
    except RuntimeError:
        return None
    index = values.get_device()
    return _LOCATION_LAYOUT.pack(index, torch._C._cuda_getCurrentRawStream(index), _nvrtc_address(), *strides)
