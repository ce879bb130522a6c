"""Closes the record when the program ends, and ends the program when every rank's record is closed."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn

from ..inject import peers, signs
from ..pytorch import state
from ..pytorch.patches import Function, wrap
from ..pytorch.writer import RecorderError

if TYPE_CHECKING:
    from ..pytorch.session import Session

POLL_SECONDS = 0.01
PATIENCE_SECONDS = 10  # for the other ranks, when this one fails after closing

_exit_now = os._exit
_status: Any = 0  # the last one given to sys.exit
_exiting = False
_over: Session | None = None  # closed or failed, and due to stop


@functools.cache
def install() -> None:
    # Forked ranks leave through os._exit, and run no atexit handler.
    wrap(os, "_exit", _on_os_exit)
    wrap(sys, "exit", _on_sys_exit)
    wrap(multiprocessing.process.BaseProcess, "start", _on_process_start)
    atexit.register(_at_exit)
    os.register_at_fork(after_in_child=_forget)


def _on_process_start(original: Function, process: Any) -> Any:
    """A launcher may try its model out before it starts the ranks."""
    session = state.session
    starts_ranks = getattr(getattr(process, "_target", None), "__module__", "") == "torch.multiprocessing.spawn"
    if session is not None and starts_ranks and session.world == 1 and session.step == 1 and not session.stepped:
        session.discard()
    return original(process)


def _forget() -> None:
    """A forked child, such as a data worker, must leave its parent's record alone."""
    global _over
    state.session, state.finished, _over = None, state.finished or state.session is not None, None


def program_goes_on() -> None:
    """A pass has begun, so any earlier SystemExit was caught."""
    global _status
    _status = 0


def _on_sys_exit(original: Function, status: Any = None) -> Any:
    global _status
    if threading.current_thread() is threading.main_thread():
        _status = status
    return original(status)


def _on_os_exit(original: Function, status: int) -> Any:
    _end(f"exited with status {status}" if status else None)
    return original(status)


def _at_exit() -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    status = error.code if isinstance(error, SystemExit) else _status
    if error is not None and not isinstance(error, SystemExit):
        _end(f"raised {type(error).__name__}: {error}")
    else:
        _end(f"exited with status {status}" if status else None)


def _end(failure: str | None) -> None:
    global _exiting
    _exiting = True
    if state.session is None:
        # Ranks that have stopped break the collectives of those that have not noticed yet.
        if failure and _over is not None and _wait(_over, PATIENCE_SECONDS):
            _stop()
    elif failure:
        state.session.fail(RecorderError(f"the program {failure}", "fix the program, and record it again"))
    else:
        _finish()


@state.guarded
def _finish(session: Session) -> None:
    session.finish(at_exit=True)


def record_over(session: Session) -> None:
    """This rank must keep running until all are done: in a pipeline, the others need its next forward."""
    global _over
    if not session.plan.stop or _exiting:
        return
    _over = session
    if session.world == 1:
        _stop()
    threading.Thread(target=_stop_when_all_closed, args=(session,), daemon=True).start()


def _all_closed(session: Session) -> bool:
    return peers.all_closed(session.world) or session.recorder.all_closed()


def _wait(session: Session, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not _all_closed(session):
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _stop_when_all_closed(session: Session) -> None:
    _wait(session, float("inf"))
    time.sleep(3 * POLL_SECONDS)  # so that the others notice before a connection breaks
    _stop()


def hold() -> None:
    """Called at each pass after the record is closed: there is no need to compute more once all ranks are done."""
    if _over is not None and _all_closed(_over):
        _stop_when_all_closed(_over)


def _stop() -> NoReturn:
    signs.leave("stopped")
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, RuntimeError, AttributeError):
            stream.flush()
    for child in multiprocessing.active_children():  # data workers would hold the output open
        child.kill()
    _exit_now(0)
