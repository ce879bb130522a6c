"""One rank's record, from its first pass to its closing mark. A front end adds the calls that take its tensors."""

import contextlib
import ctypes
import json
import os
import traceback
from collections.abc import Callable, Container
from typing import Any, ClassVar

from ..inject import signs, turn
from ..library import Error
from . import environment
from .binding import DTYPES, RECORDER, Handle, describe
from .plan import Plan

Fields = dict[str, Any]  # of a line, as in docs/traces.md; those that are None are left out
FOLLOWED_LEAD = 1000.0  # outlasts a temperature or a penalty, and fits fp16


def encode(fields: Fields) -> bytes:
    return json.dumps({key: value for key, value in fields.items() if value is not None}).encode()


def report_failure(plan: Plan, rank: int, error: BaseException) -> None:
    """Write `rankN.failed`, unless the C recorder has."""
    if isinstance(error, Error):
        message, hint = f"{error.file}: {error.message}" if error.file else error.message, error.hint
    else:
        traceback.print_exception(error)
        message = f"the capture failed with {type(error).__name__}: {error}"
        hint = "this is a fault in shardcheck; please report it, with the traceback in the program's output"
    with contextlib.suppress(OSError), open(f"{plan.folder}/rank{rank}.failed", "x", encoding="utf-8") as file:
        file.write(f"{' '.join(message.split())}\n{hint}\n")


class Record:
    # A process may run two frameworks, each with a record.
    latest: ClassVar["Record | None"] = None  # that of the last pass
    has_trained: ClassVar[bool] = False
    gives_way = False  # to a later pass of the other

    def __init__(self, plan: Plan) -> None:
        self.plan, self.rank, self.world = plan, 0, 1
        self.is_open = False
        self.is_over = False  # this process will record nothing more
        self.joins = False  # the program may resume, in a further segment
        self.when_over: Callable[[], None] = lambda: None
        self.step, self._last_step = 1, plan.steps
        self.stepped = False  # an optimizer has run, so the next pass or backward ends the step
        self._said: set[str] = set()
        self._sketched: dict[int, bool] = {}  # by module, for this step

    def open(self, rank: int, world: int) -> None:
        turn.begin()
        if self.plan.stop and rank == 0:
            signs.leave("opened")
        self.rank, self.world = rank, world
        self.call = Handle("sc_recorder", RECORDER, self.plan, rank, world).call
        self.is_open, self.joins, self._last_step = True, self.call("joins"), self.plan.steps
        if rank == 0:
            around = {"packages": environment.packages(), "variables": environment.variables()}
            self.event("environment", around | {"device": self.describe_device()})

    def describe_device(self) -> dict[str, str]:
        return environment.machine()

    @property
    def closing(self) -> bool:
        """The steps are over, and only the last weights are still to be read."""
        return self.step > self._last_step

    def event(self, event: str, fields: Fields) -> None:
        self.call("event", encode({"event": event, **fields}))
        if event == "pass":
            earlier, Record.latest = Record.latest, self
            if earlier and earlier.is_open and earlier.gives_way and not self.gives_way:
                self.event("engine", {"unrecorded": "it runs an ONNX Runtime session, and then a PyTorch model"})

    def note(self, text: str) -> None:
        self._say_once("note", text, {"text": text})

    def stayed_narrow(self, kernel: str) -> None:
        self._say_once("note", kernel, {"text": kernel, "narrow": True})

    def unreadable(self, weight: str) -> None:
        self._say_once("unreadable", f"weight {weight}", {"name": weight})

    def doubt(
        self, cause: str, parameters: list[int] | None = None, name: str | None = None, stir: bool = False
    ) -> None:
        """State a fact that may excuse a failure, when it first holds. src/trace/doubts.c says which failures."""
        self._say_once("unsure", cause, {"cause": cause, "parameters": parameters, "name": name, "stir": stir or None})

    def _say_once(self, event: str, key: str, fields: Fields) -> None:
        if self.is_open and key not in self._said:
            self._said.add(key)
            self.event(event, fields)

    def sketches(self, module: int = -1) -> bool:
        """Whether the run keeps sketches; or, given a module, whether it keeps no more of that one at this step."""
        if self.step == 1 or module not in self._sketched:  # in the first step it can still change
            self._sketched[module] = self.call("sketches", module)
        return self._sketched[module]

    def bypasses(self, module: int) -> bool:
        return self.is_open and self.step > self.plan.steps and bool(self.call("bypasses", module))

    def follows_format_3(self) -> bool:
        """False against a reference of format 1 or 2, which took losses in parts and frozen models otherwise."""
        return bool(self.call("follows_format_3"))

    def pinned(self, what: str, identifier: int = 0, among: Container[str] | None = None) -> Fields:
        """The reference's settings that a pinned rerun must use, or just those with a name `among` these."""
        text = self.call("pinned", what.encode(), identifier) if self.plan.pins else None
        return {name: value for name, value in json.loads(text or "{}").items() if among is None or name in among}

    def follow(self, scores: Any, ends: list[tuple[int, list[int]]]) -> None:
        """Raise the logit of the reference's next token so far that any sampler takes it. `scores` is an array or a
        tensor, by line and column; `ends` are those of `Sequences`."""
        for line, (padding, ids) in enumerate(ends):
            row = scores[line, -1 - padding if padding < scores.shape[1] else -1]
            asked, known = (ctypes.c_int64 * (len(ids) + 1))(*ids, int(row.argmax())), ctypes.c_bool()
            self.call("follow", describe(ctypes.addressof(asked), DTYPES.index("i64"), [len(asked)]), known)
            if known and asked[-1] < len(row):
                row[asked[-1]] = float(row.max()) + FOLLOWED_LEAD
        self.note("the runs were made to generate the same tokens, so their samplers were not compared")

    def end_step(self) -> None:
        Record.has_trained = True
        self.call("end_step")
        self.step, self._last_step = self.step + 1, self.call("last_step")
        self.stepped = False
        self._sketched.clear()

    def close(self) -> None:
        self.call("close")
        self._end()

    def fail(self, error: BaseException) -> None:
        report_failure(self.plan, self.rank, error)
        self._end()

    def _end(self) -> None:
        self.abandon()
        self.when_over()

    def abandon(self) -> None:
        """Write nothing more."""
        self.is_open, self.is_over = False, True

    def discard(self) -> None:
        """Remove this record, as if no pass had run."""
        self.abandon()
        self.call("free")
        for name in ("jsonl", *(f"step{step + 1}.safetensors" for step in range(self.step))):
            with contextlib.suppress(FileNotFoundError):
                os.remove(f"{self.plan.folder}/rank{self.rank}.{name}")
