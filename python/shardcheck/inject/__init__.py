"""What every Python process of a recorded command does at start-up."""

import json
import mmap
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import garbage, restarts, signs, stopping, turn
from .imports import after_import

_started = False
_mark: mmap.mmap  # by which src/launch/strays.c knows a process that has our code


def _attempt(what: str, work: Callable[[], None], steered: bool) -> None:
    """A steered program must not train with no guard and no record. A watched one is the user's job, and goes on."""
    try:
        work()
    except Exception as error:
        import traceback

        traceback.print_exc()
        message = " ".join(f"{what} did not start: {type(error).__name__}: {error}".split())
        signs.leave(
            "failed", f"{message}\nit needs Python 3.10 and PyTorch 2.2 or later, on this machine's kind of system\n"
        )
        if steered:
            sys.stderr.flush()
            os._exit(1)


def _mark_first_step() -> None:
    """What a reference writes from here on is training's result. This may come before its record opens."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    stepped = False

    def on_step(*_: object) -> None:
        nonlocal stepped
        if not stepped:
            signs.begin()
        stepped = True

    register_optimizer_step_pre_hook(on_step)


def _start_capture(plan: dict[str, Any]) -> None:
    signs.leave("torch")
    if not plan["stop"]:
        if (followed := restarts.follow(plan)) is None:
            return
        plan = followed
    if os.path.exists(signs.path("peers")):
        from .peers import agree_on_run

        agree_on_run(plan)
    if plan["scratch"]:
        _mark_first_step()
    if plan.get("uncaptured"):
        from .uncaptured import stop_in_time

        stop_in_time(plan)
        return
    from shardcheck import capture

    capture.install()


def _start_onnx(runtime: ModuleType) -> None:
    from shardcheck import onnx

    onnx.install(runtime)


def _start(steered: bool) -> None:
    global _mark
    if os.path.exists(signs.path("stopped")):  # a later command of a script that the launcher cannot reach
        stopping.stop()
    signs.leave("python")
    with open(signs.PLAN, encoding="utf-8") as file:
        plan = json.load(file)
    if steered:
        with open(os.path.join(os.environ["SHARDCHECK_SITE"], "launch"), "rb") as launch:
            _mark = mmap.mmap(launch.fileno(), 0, access=mmap.ACCESS_COPY)
    if steered and plan["from_step"] in (0, 1) and not plan.get("uncaptured"):  # its first pass opens a record
        garbage.put_off()
    if plan["scratch"]:
        from shardcheck import guard

        guard.install()

    def on_torch(_: ModuleType) -> None:
        _attempt("the capture code", lambda: _start_capture(plan), steered)

    after_import("torch", on_torch)
    turn.install()
    after_import("onnxruntime", lambda runtime: _attempt("the capture code", lambda: _start_onnx(runtime), steered))


def start(steered: bool) -> None:
    global _started
    if not _started:
        _started = True
        _attempt("the injected code", lambda: _start(steered), steered)
