"""Where in the program a call is made. Each line goes into the record once, without its text."""

import dis
import functools
import glob
import inspect
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...recorder.record import Fields, Record
from .. import compat, patches
from ..compat import Function
from ..tensors import walk

MOST_OWN_FRAMES = 6
_PLUMBING = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<")
_HERE = os.path.join(os.getcwd(), "")
_FORWARDERS = (
    "__call__",
    "wrapper",
    "wrapped_fn",
    "inner",
)  # in a library these only hand a call on, as Accelerate does


class File(NamedTuple):
    name: str
    library: bool  # installed, and so not the user's to edit


Line = tuple[CodeType, int]

_made: dict[int, tuple[weakref.ref[nn.Module], list[Line]]] = {}


@functools.cache
def _holds_packages(folder: str) -> bool:
    return folder.endswith("-packages") or bool(glob.glob(os.path.join(glob.escape(folder), "*.dist-info")))


@functools.cache
def _file(path: str) -> File | None:
    """None for PyTorch, Python itself and shardcheck."""
    if path.startswith(_PLUMBING):
        return None
    path = os.path.normpath(os.path.join(_HERE, path))
    for folder in sorted(filter(None, map(str, sys.path[1:])), key=len, reverse=True):
        if path.startswith(folder + os.sep) and folder + os.sep != _HERE and _holds_packages(folder):
            return File(path.removeprefix(folder + os.sep), True)
    return None if path.startswith(sysconfig.get_path("stdlib") + os.sep) else File(path.removeprefix(_HERE), False)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            return
        frame = frame.f_back


def callers(boundary: CodeType | None = None) -> list[Line]:
    """Innermost first: a library's line if it made the call, then the user's own, as far as a call of `boundary`."""
    found: list[Line] = []
    own, outside = 0, False
    for frame in _frames():
        code = frame.f_code
        outside |= code is boundary and bool(found)
        if own == MOST_OWN_FRAMES or (own and outside):
            break
        file = _file(code.co_filename)
        if file and not (
            file.library and (found or code.co_name in _FORWARDERS or file.name.startswith("accelerate/"))
        ):
            found.append((code, frame.f_lineno))
            own += not file.library
    return found


def variable_holding(tensor: torch.Tensor) -> str | None:
    """The user's own name for it: the variable that was set first, from the outermost function on."""
    frames = [frame for frame in _frames() if (file := _file(frame.f_code.co_filename)) and not file.library]
    for scope in (scope for frame in reversed(frames) for scope in (frame.f_globals, frame.f_locals)):
        for name, value in list(scope.items()):
            held = vars(value) if name == "self" and hasattr(value, "__dict__") else value
            if path := next((path for path, other in walk(held, name, depth=2) if other is tensor), None):
                return path
    return None


def _register_parameter(original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    key = id(module)
    if key not in _made:
        _made[key] = weakref.ref(module, lambda _, made=_made: made.pop(key, None)), callers()[:2]  # type: ignore[misc]
    return original(module, *args, **kwargs)


def forward_code(module: nn.Module) -> CodeType | None:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


@functools.cache
def _has_several_returns(code: CodeType) -> bool:
    return sum(instruction.opname.startswith("RETURN") for instruction in dis.get_instructions(code)) > 1


class Sources:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.wanted = not record.plan.twin  # no finding points at a twin
        self._ids: dict[Line, int] = {}
        self._told_packages = False
        self._folder = os.path.realpath(record.plan.folder)
        if self.wanted:
            patches.connect(register_parameter=_register_parameter)

    def call(self, what: str, fields: Fields | None = None, boundary: CodeType | None = None) -> None:
        """Record that the program is calling this now."""
        if not self.wanted or self.record.closing:
            return
        fields = {"what": what, "stack": self._identify(callers(boundary)), **(fields or {})}
        if what == "backward" and not self._told_packages:
            self._told_packages = True
            names = (str(frame.f_globals.get("__name__")) for frame in _frames() if _file(frame.f_code.co_filename))
            fields["packages"] = list(dict.fromkeys(".".join(name.split(".")[:2]) for name in names))
        self.record.event("call", fields)

    def of_module(self, module: nn.Module) -> Fields:
        """Where the module got its first parameter, and the last line of its `forward`."""
        code = forward_code(module)
        ends = [(code, max(line or 0 for *_, line in code.co_lines()))] if code and _file(code.co_filename) else []
        made = _made[id(module)][1] if id(module) in _made else []
        return {"made": self._identify(made) or None, "body": self._identify(ends) or None}

    def await_return(self, module: nn.Module) -> list[FrameType]:
        """A list that gets the frame of a `forward` with several ways out. A finished frame still knows its line."""
        code, frames = forward_code(module), list[FrameType]()

        def catch(frame: FrameType, *_: Any) -> None:
            if frame.f_code is code:
                sys.setprofile(None)
                frames.append(frame)

        plain = "forward" not in vars(module) and not patches.has_compiled and not compat.runs_compiled(module)
        if code and plain and _has_several_returns(code) and _file(code.co_filename) and not sys.getprofile():
            sys.setprofile(catch)
        return frames

    def returned(self, module: int, frames: list[FrameType]) -> None:
        if getattr(sys.getprofile(), "__module__", None) == __name__:  # a hook has answered in its place
            sys.setprofile(None)
        if frames:
            self.record.event(
                "returned", {"module": module, "body": self._identify([(frames[0].f_code, frames.pop().f_lineno)])}
            )

    def _identify(self, lines: list[Line]) -> list[int]:
        for code, number in lines:
            if (code, number) not in self._ids and (file := _file(code.co_filename)):
                identifier = self._ids[code, number] = len(self._ids)
                path = os.path.realpath(os.path.join(_HERE, code.co_filename))
                fields = {"id": identifier, "file": file.name, "line": number, "library": file.library or None}
                fields |= {"function": code.co_name, "begins": code.co_firstlineno}
                self.record.event("line", fields | {"path": os.path.relpath(path, self._folder)})
        return [self._ids[line] for line in lines]
