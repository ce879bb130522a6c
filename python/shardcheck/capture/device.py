"""Describes a tensor on a GPU to the C library, which then reads or fills it where it lies."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
import sys
from ctypes import c_char_p, c_int, c_int64, c_void_p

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


class Location(ctypes.Structure):
    """An `sc_location`: the tensor is rows of its last axis."""

    _fields_ = (
        ("device", c_int),
        ("stream", c_void_p),
        ("nvrtc", c_char_p),
        ("row_stride", c_int64),
        ("column_stride", c_int64),
    )


def locate(values: Tensor) -> Location | None:
    """None for a tensor that is on no NVIDIA GPU, or whose rows are not evenly spaced."""
    if not values.is_cuda or torch.version.hip or values.numel() == 0:
        return None
    width = values.shape[-1] if values.dim() else 1
    try:
        strides = (width, 1) if values.is_contiguous() else values.view(-1, width).stride()
    except RuntimeError:
        return None
    index = values.device.index
    return Location(index, torch._C._cuda_getCurrentRawStream(index), find_nvrtc(), *strides)
