"""The C library, as include/shardcheck.h declares it."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int, c_int64, c_long, c_size_t, c_void_p
from typing import Any

Path = str | os.PathLike[str]


class Error(Exception):
    """There is no verdict: a wrong call, unreadable input, or a command that failed."""

    def __init__(self, message: str, hint: str = "", file: str = "", excerpt: str = "") -> None:
        super().__init__(message, hint, file, excerpt)
        self.message, self.hint, self.file, self.excerpt = message, hint, file, excerpt

    def __str__(self) -> str:
        parts = (self.message, self.file and f"  --> {self.file}", self.excerpt, self.hint and f"help: {self.hint}")
        text = "\n".join(filter(None, parts))
        return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)


class Failure(ctypes.Structure):
    _fields_ = (
        ("status", c_int),
        ("line", c_long),
        ("column", c_long),
        ("file", c_char * 1024),
        ("message", c_char * 1024),
        ("hint", c_char * 1024),
        ("excerpt", c_char * 4096),
    )

    def error(self) -> Error:
        texts = (self.message, self.hint, self.file, self.excerpt)
        message, hint, file, excerpt = (text.decode(errors="replace") for text in texts)
        return Error(message, hint, f"{file}:{self.line}" if self.line else file, excerpt)


_Write = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)


class Sink(ctypes.Structure):
    _fields_ = (("write", _Write), ("context", c_void_p))


ENOUGH_STEPS = EPOCH_END = -(1 << 31)


class CheckOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("output", c_char_p),
        ("steps", c_int64),
        ("twins", c_int64),
        ("thorough", c_bool),
        ("pin", c_bool),
        ("timeout", c_double),
        ("stored_twins", POINTER(c_char_p)),
        ("stored_twin_count", c_size_t),
        ("progress", Sink),
        ("interrupt", POINTER(c_int)),
        ("trace", c_char_p),
        ("from_step", c_int64),
        ("resolution", c_double),
        ("no_bypass", c_bool),
        ("allow_write", POINTER(c_char_p)),
        ("allow_write_count", c_size_t),
        ("no_guard", c_bool),
        ("in_fp32", c_bool),
        ("seams", c_int64),
        ("map", c_char_p),
    )


class AuditOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("output", c_char_p),
        ("directions", c_int64),
        ("own_types", c_bool),
        ("timeout", c_double),
        ("progress", Sink),
        ("interrupt", POINTER(c_int)),
        ("allow_write", POINTER(c_char_p)),
        ("allow_write_count", c_size_t),
        ("no_guard", c_bool),
    )


class LogOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, c_char_p) for name in ("precision", "loss_key", "step_key", "test_loss_key", "test_step_key")),
        ("baselines", POINTER(c_char_p)),
        ("baseline_count", c_size_t),
    )


def sink(receive: Callable[[str], object] | None) -> Sink:
    if receive is None:
        return Sink()
    return Sink(_Write(lambda _, text, size: receive(ctypes.string_at(text, size).decode(errors="replace"))))


def encoded(text: Path) -> bytes:
    data = os.fsencode(text)
    if b"\0" in data:
        raise ValueError(f"{text!r} holds a null byte")
    return data


def paths(items: Sequence[Path]) -> ctypes.Array[c_char_p]:
    if isinstance(items, (str, os.PathLike)):
        raise TypeError(f"expected a list of paths, not {items!r}")
    return (c_char_p * len(items))(*map(encoded, items))


@functools.cache
def load() -> ctypes.CDLL:
    """From SHARDCHECK_LIBRARY, the installed package, or the checkout's build folder."""
    name = "libshardcheck.dylib" if sys.platform == "darwin" else "libshardcheck.so"
    package = os.path.dirname(os.path.abspath(__file__))
    places = (os.path.join(package, name), os.path.join(package, "..", "..", "build", name))
    path = os.environ.get("SHARDCHECK_LIBRARY") or next(filter(os.path.exists, places), None)
    if not path:
        raise Error(f"cannot find {name}", "install the package with pip, or name the library in SHARDCHECK_LIBRARY")
    return ctypes.CDLL(path)


def call(function: str, *arguments: Any) -> None:
    """Call a function whose last parameter is the error. Integers wider than `int` must come as ctypes values."""
    failure = Failure()
    if getattr(load(), function)(*arguments, ctypes.byref(failure)):
        raise failure.error()
