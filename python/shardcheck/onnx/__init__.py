"""Records an unchanged program that runs ONNX Runtime. docs/onnx.md says what of it.

The record goes into a folder of its own, and src/launch/engines.c decides whether it counts.
"""

import atexit
import functools
import json
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from ..inject import signs
from ..recorder.arrays import ArrayRecord
from ..recorder.plan import Plan
from ..recorder.record import Record
from .sessions import Arrays, Model, Sessions

Function = Callable[..., Any]


def _own_plan() -> Plan:
    with open(signs.PLAN, encoding="utf-8") as file:
        written = json.load(file) | {"folder": signs.path("onnx")}
    os.makedirs(written["folder"], exist_ok=True)
    path = signs.path(f"onnx-plan-{os.getpid()}")
    with open(path, "w", encoding="utf-8") as file:
        json.dump(written, file)
    return Plan.read(path)


def _values(value: Any) -> Any:
    return value.numpy() if hasattr(value, "is_tensor") and value.is_tensor() else value


class Capture:
    def __init__(self, runtime: ModuleType) -> None:
        self._runtime = runtime
        self._sessions: Sessions | None = None
        self._sources: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._models: WeakKeyDictionary[Any, Model] = WeakKeyDictionary()
        self._bound: WeakKeyDictionary[Any, tuple[Arrays, dict[str, None]]] = WeakKeyDictionary()
        self._lock, self._inside, self._process = threading.RLock(), False, os.getpid()
        session, binding = runtime.InferenceSession, runtime.IOBinding
        self._after(session, "__init__", self._made)
        for name in ("run", "run_with_ort_values"):
            self._after(session, name, self._ran)
        self._after(session, "run_with_iobinding", self._ran_bound)
        self._after(session, "run_async", lambda *_, **__: self._skip("it calls `run_async`"))
        for name in ("bind_cpu_input", "bind_ortvalue_input", "bind_input", "bind_output", "bind_ortvalue_output"):
            self._after(binding, name, functools.partial(self._bind, name))

    def _after(self, owner: type, name: str, handler: Function) -> None:
        """The handler gets the result, and the arguments in their order. Its failure never reaches the program."""
        if (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with self._lock:
                over = self._sessions and not self._sessions.record.is_open
                if self._inside or over or os.getpid() != self._process or Record.has_trained:
                    return result
                self._inside = True
                try:
                    names = original.__code__.co_varnames[len(args) :]
                    handler(result, *args, *(kwargs[name] for name in names if name in kwargs))
                except Exception as error:
                    if self._sessions:
                        self._sessions.record.fail(error)
                finally:
                    self._inside = False
            return result

        setattr(owner, name, wrapper)

    def _open(self) -> Sessions:
        if self._sessions is None:
            record = ArrayRecord(_own_plan())
            self._sessions = Sessions(self._runtime, record)
            record.open(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
            atexit.register(self._close, record)
        return self._sessions

    def _close(self, record: Record) -> None:
        if record.is_open and os.getpid() == self._process:
            if Record.latest is record:
                signs.leave("onnx-last")
            try:
                record.close()
            except Exception as error:
                record.fail(error)

    def _made(self, _: None, session: Any, source: Any, *__: Any) -> None:
        self._sources[session] = source if isinstance(source, bytes) else os.path.abspath(source)

    def _skip(self, why: str) -> None:
        self._open().record.event("engine", {"opaque": True, "unrecorded": why})

    def _ran(self, results: Any, session: Any, names: Any, feeds: Arrays, *_: Any) -> None:
        sessions = self._open()
        if session not in self._models:
            self._models[session] = sessions.meet(session, self._sources.pop(session, b""))
        names = names or [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, map(_values, results), strict=True))
        sessions.ran(session, self._models[session], {name: _values(value) for name, value in feeds.items()}, outputs)

    def _bind(self, method: str, _: None, binding: Any, name: str, value: Any = None, *__: Any) -> None:
        inputs, outputs = self._bound.setdefault(binding, ({}, {}))
        if method.endswith("output"):
            outputs[name] = None
        else:
            inputs[name] = None if method == "bind_input" else value

    def _ran_bound(self, _: None, session: Any, binding: Any, *__: Any) -> None:
        inputs, outputs = self._bound.get(binding, ({}, {}))
        results = binding.get_outputs()
        if any(value is None for value in inputs.values()) or len(results) != len(outputs):
            self._skip("it binds an input by its address")
        else:
            self._ran(results, session, list(outputs), inputs)


def install(runtime: ModuleType) -> None:
    plan = Plan.read(signs.PLAN)
    if plan.from_step <= 1 and not plan.watch_replicas:
        Capture(runtime)
