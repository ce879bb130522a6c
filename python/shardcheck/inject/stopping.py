"""Ends a steered program so that nothing takes it for one that has finished its training."""

import contextlib
import os
import signal
import sys
import time
from typing import Any, NoReturn

from . import signs

POLL_SECONDS = 0.01
PATIENCE_SECONDS = 10
STATUS = 128 + signal.SIGTERM

_exit_now = os._exit


def _starters() -> list[int]:
    """The processes above this one that belong to the launch, such as a shell on another machine."""
    site, found, process = os.fsencode(os.environ.get("SHARDCHECK_SITE", "")), [], os.getppid()
    with contextlib.suppress(OSError):
        while site:
            with open(f"/proc/{process}/environ", "rb") as environment, open(f"/proc/{process}/stat", "rb") as status:
                if site not in environment.read():
                    break
                found.append(process)
                process = int(status.read().rpartition(b")")[2].split()[1])
    return found


def stop() -> NoReturn:
    """The launcher sees the sign, and kills the whole command. A rank beyond its reach then does so itself."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, RuntimeError, AttributeError):
            stream.flush()
    signs.leave("stopped")
    deadline = time.monotonic() + PATIENCE_SECONDS
    while signs.launcher_waits() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    children: list[Any] = getattr(sys.modules.get("multiprocessing"), "active_children", list)()
    for process in [*reversed(_starters()), *(child.pid for child in children)]:
        with contextlib.suppress(OSError):
            os.kill(process, signal.SIGKILL)
    _exit_now(STATUS)
