"""The sketch kernels through ctypes, and the same sketch written in PyTorch."""

import ctypes
from ctypes import byref, c_bool, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import numpy as np
import torch

from python.shardcheck.pytorch.record import find_nvrtc

BUCKETS, GROUP, WORD = 1024, 8, 0xFFFFFFFF
CODES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
LIBRARY = ctypes.CDLL(str(next((Path(__file__).resolve().parents[3] / "build").glob("libshardcheck.[sd]*"))))
GPU_RESULT = np.dtype([("buckets", "f8", BUCKETS), ("digests", "u8", 4)])


class Patch(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("numbers", c_int64 * 7))


def patch_of(matrix, at=0, at_strides=None):
    """Element (i, j) of `matrix` has the place `at + i * at_strides[0] + j * at_strides[1]`."""
    at_strides = at_strides or (matrix.shape[1], 1)
    return Patch(matrix.data_ptr(), (c_int64 * 7)(*matrix.shape, *matrix.stride(), at, *at_strides))


def on_cpu(matrix, at=0, at_strides=None):
    out = np.zeros(BUCKETS + 1)
    LIBRARY.sc_sketch_add(c_void_p(out.ctypes.data), byref(patch_of(matrix, at, at_strides)), CODES[matrix.dtype])
    return out[:BUCKETS], int(out.view("u8")[-1])


class Gpu:
    waits = False  # for `launch`

    def __init__(self, tuning=None, nvrtc=None):
        self.handle, self.error = c_void_p(), ctypes.create_string_buffer(8192)
        tuning = tuning and (c_int * 4)(*tuning)
        self.check(LIBRARY.sc_cuda_open(0, nvrtc or find_nvrtc(), tuning, byref(self.handle), self.error))
        LIBRARY.sc_cuda_prepare(self.handle, CODES[torch.bfloat16])

    def check(self, status):
        if status:
            raise RuntimeError(self.error.raw[24:].strip(b"\0").split(b"\0")[0].decode())

    def queue(self, function, patch, dtype, *arguments):
        stream = c_void_p(torch.cuda.current_stream().cuda_stream if torch.cuda.is_available() else 0)
        self.check(function(self.handle, stream, byref(patch), CODES[dtype], *arguments, self.error))
        if not self.waits:
            self.launch()

    def launch(self):
        self.check(LIBRARY.sc_cuda_launch(self.handle, self.error))

    def sketch(self, matrix, at=0, at_strides=None, add=False, slot=0):
        patch = patch_of(matrix, at, at_strides)
        self.queue(LIBRARY.sc_cuda_sketch_patch, patch, matrix.dtype, c_size_t(slot * GPU_RESULT.itemsize), c_bool(add))

    def fill(self, matrix, seed, at=0, at_strides=None, corner=(0, 0)):
        patch = patch_of(matrix, at, at_strides)
        self.queue(LIBRARY.sc_cuda_fill, patch, matrix.dtype, c_uint32(seed), c_float(1), (c_int64 * 2)(*corner))

    def nudge(self, row, unit):
        self.queue(LIBRARY.sc_cuda_nudge, patch_of(row), row.dtype, c_uint32(7), c_float(unit))

    def collect(self, slot=0):
        size, address = (slot + 1) * GPU_RESULT.itemsize, c_void_p()
        self.check(LIBRARY.sc_cuda_collect(self.handle, c_size_t(size), byref(address), self.error))
        out = np.frombuffer(ctypes.string_at(address, size), GPU_RESULT)
        return out["buckets"][slot], int(out["digests"][slot].sum())


def scramble(x):
    x = x * 0x9E3779B1 & WORD
    x = (x ^ x >> 15) * 0x85EBCA6B & WORD
    return (x ^ x >> 13) * 0xC2B2AE35 & WORD


def pattern(seed, places):
    x = scramble(places & WORD ^ seed)
    return (8 + (x >> 28 & 7)) * torch.where(x >> 31 == 1, -0.0625, 0.0625)


def stand_in(seed, places, end, width):
    inside = (places < end) & ((places & WORD) % width * 2 < width)
    return torch.where(inside, 2 * pattern(0, places), pattern(seed, places) / 2)


def terms(values, places):
    """Each value with its sign, and its term of the digest."""
    key, index, values = scramble(places // GROUP + 1 & WORD) | 1, places % GROUP, values.float()
    # Flips the bit itself: a compiler may turn a negated zero into a plain one.
    bits = values.view(torch.int32) ^ (key >> 15 + index % 2 * 16 - index // 2 & 1).int() << 31
    return bits.view(torch.float32), (bits.long() & WORD) * key * (1 + index * 0x3C6EF372FE94F82A)


def band_start(band):
    return (band * 0x9E3779B1 & WORD) >> 27 << 5


def in_pytorch(values, places):
    signed, digest = terms(values.flatten(), places.flatten())
    buckets = (places + band_start(places // BUCKETS)).flatten() % BUCKETS
    sums = torch.zeros(BUCKETS, dtype=torch.float64, device=values.device).index_add_(0, buckets, signed.double())
    return sums.cpu().numpy(), int(digest.sum()) % 2**64


def whole_bands_in_pytorch(values, band):
    """The fastest form that we found, a gather and a sum with no atomics. `band` is a column of all bands' numbers."""
    places = band * BUCKETS + (torch.arange(BUCKETS, device=values.device) - band_start(band)) % BUCKETS
    signed, digest = terms(values.view(-1)[places], places)
    return signed.sum(0), digest.sum()
