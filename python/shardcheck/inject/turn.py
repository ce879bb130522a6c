"""A launch that was started ahead (src/launch/ahead.h) imports its libraries, and then waits for its turn.

It waits after the last import at the top of its script. Where that cannot be told, it waits before it makes a
weight, meets other ranks or is recorded. Where cores are few, it is also held before its imports.
"""

import builtins
import dis
import functools
import os
import sys
import time
from types import FrameType, ModuleType
from typing import Any

from . import garbage, signs
from .imports import after_import

POLL_SECONDS = 0.01
BETWEEN_IMPORTS = 60  # instructions: a few lines, such as those that set variables or `sys.path`


def _must_wait() -> bool:
    return os.path.exists(signs.path("wait"))


def _sleep_while(sign: str) -> None:
    while os.path.exists(signs.path(sign)):
        time.sleep(POLL_SECONDS)


def wait() -> None:
    _sleep_while("wait")


def begin() -> None:
    """The start-up is over: a record is about to open."""
    wait()
    garbage.resume()


def _is_script(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>"


def _import_follows(frame: FrameType) -> bool:
    later = (one.opname for one in dis.get_instructions(frame.f_code) if one.offset > frame.f_lasti)
    work = [name for name in later if name not in ("IMPORT_FROM", "STORE_NAME")]
    return "IMPORT_NAME" in work[:BETWEEN_IMPORTS]


def _starts_ranks_on_free_ports(frame: FrameType) -> bool:
    """Then it goes on, and the ranks wait."""
    is_torchrun = frame.f_code.co_filename.endswith(("/torchrun", "/torch/distributed/run.py"))
    return is_torchrun and "--standalone" in sys.argv


def _wait_after_imports() -> None:
    original = builtins.__import__

    def watched(*args: Any, **kwargs: Any) -> ModuleType:
        if builtins.__import__ is not watched:
            return original(*args, **kwargs)
        builtins.__import__ = original  # the libraries themselves never meet us
        try:
            return original(*args, **kwargs)
        finally:
            frame = sys._getframe().f_back  # none where the interpreter itself imports, as for `-m`
            if frame and _is_script(frame) and not _import_follows(frame):
                if not _starts_ranks_on_free_ports(frame):
                    wait()
            elif builtins.__import__ is original and _must_wait():
                builtins.__import__ = watched

    builtins.__import__ = watched


def _wait_in_torch(torch: ModuleType) -> None:
    def before_weight(*_: object) -> None:
        wait()

    if _must_wait():
        torch.nn.modules.module.register_module_parameter_registration_hook(before_weight)
    if _must_wait() and torch.distributed.is_available():
        meet = torch.distributed.init_process_group

        @functools.wraps(meet)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            wait()
            return meet(*args, **kwargs)

        torch.distributed.init_process_group = init_process_group


def install() -> None:
    _sleep_while("hold")
    if _must_wait():
        _wait_after_imports()
        after_import("torch", _wait_in_torch)
