"""What every Python process of a recorded command does at start-up."""

import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import signs
from .imports import after_import

_started = False


def _or_exit(what: str, work: Callable[[], None]) -> None:
    """Python would only print an error in `sitecustomize`, and then train with no guard and no record."""
    try:
        work()
    except Exception as error:
        import traceback

        traceback.print_exc()
        message = " ".join(f"{what} did not start: {type(error).__name__}: {error}".split())
        signs.leave(
            "failed", f"{message}\nit needs Python 3.10 and PyTorch 2.2 or later, on this machine's kind of system\n"
        )
        sys.stderr.flush()
        os._exit(1)


def _mark_first_step() -> None:
    """What a reference writes from here on is training's result, which the next launch must not find."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    stepped = False

    def on_step(*_: object) -> None:
        nonlocal stepped
        if not stepped:
            signs.leave("stepped")
        stepped = True

    register_optimizer_step_pre_hook(on_step)


def _start_capture(plan: dict[str, Any]) -> None:
    signs.leave("torch")
    if os.path.exists(signs.path("peers")):
        from .peers import agree_on_run

        agree_on_run(plan)
    if plan["scratch"]:
        _mark_first_step()
    from shardcheck import capture

    capture.install()


def _start() -> None:
    if os.path.exists(signs.path("stopped")):  # as in `python train.py && python evaluate.py`
        os.write(2, b"shardcheck: the steps are recorded, so this later Python program is skipped\n")
        os._exit(0)
    signs.leave("python")
    with open(signs.PLAN, encoding="utf-8") as file:
        plan = json.load(file)
    if plan["scratch"]:
        from shardcheck import guard

        guard.install(plan["scratch"], ours=[plan["folder"], os.path.dirname(signs.PLAN)])

    def on_torch(_: ModuleType) -> None:
        _or_exit("the capture code", lambda: _start_capture(plan))

    after_import("torch", on_torch)


def start() -> None:
    global _started
    if os.path.exists(signs.PLAN) and not _started:  # a process that outlives its launch has no plan left
        _started = True
        _or_exit("the injected code", _start)
