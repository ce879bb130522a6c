"""Closes the record when the program ends, and ends the program when every rank's record is closed."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ..inject import peers, stopping
from ..library import Error
from .record import Record

Function = Callable[..., Any]

POLL_SECONDS = 0.01
PATIENCE_SECONDS = 10  # for the other ranks, when this one ends after closing

_status: Any = 0  # the last one given to sys.exit
_exiting = False
_record: Record | None = None
_finish: Callable[[], None]
_start_again: Callable[[], None]
_over: Record | None = None  # closed or failed, and due to stop


def watch(record: Record, finish: Callable[[], None], start_again: Callable[[], None]) -> None:
    """For a record that has just been opened. The front end makes the three `on_` functions wrap their targets."""
    global _record, _finish, _start_again
    if _record is None:
        atexit.register(_at_exit)
        os.register_at_fork(after_in_child=_forget)
    _record, _finish, _start_again = record, finish, start_again
    record.when_over = lambda: _record_over(record)


def on_process_start(original: Function, process: Any) -> Any:
    """A launcher may try its model out before it starts the ranks."""
    starts_ranks = getattr(getattr(process, "_target", None), "__module__", "") == "torch.multiprocessing.spawn"
    if starts_ranks and _record and _record.is_open and _record.world == _record.step == 1 and not _record.stepped:
        start_again()
    return original(process)


def start_again() -> None:
    """What has been recorded was no part of the job."""
    if _record is not None:
        _record.discard()
        _start_again()


def _forget() -> None:
    """A forked child, such as a data worker, must leave its parent's record alone."""
    global _over
    _over = None
    if _record is not None:
        _record.abandon()


def program_goes_on() -> None:
    """A pass has begun, so any earlier SystemExit was caught."""
    global _status
    _status = 0


def on_sys_exit(original: Function, status: Any = None) -> Any:
    global _status
    if threading.current_thread() is threading.main_thread():
        _status = status
    return original(status)


def on_os_exit(original: Function, status: int) -> Any:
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
    over = _over
    if _record is not None and _record.is_open:
        if failure and not (_record.plan.seams and (_record.stepped or _record.step > 1)):  # a crash may be staged
            _record.fail(Error(f"the program {failure}", "fix the program, and record it again"))
            return
        _finish()
        # A script may run a model that it does not train, and then the real job, so only a training ends it.
        over = _record if _record.plan.stop and _record.step > 1 else None
        if _record.joins and (_record.plan.seams or _record.step <= _record.plan.steps):
            return  # the command's next process may resume
    # A failure waits too: ranks that have stopped break the collectives of those that have not noticed yet.
    if over is not None and _wait(over, PATIENCE_SECONDS):
        stopping.stop()


def _record_over(record: Record) -> None:
    """This rank must keep running until all are done: in a pipeline, the others need its next forward."""
    global _over
    if not record.plan.stop or _exiting or (record.plan.seams and record.plan.is_test and record.closing):
        return
    _over = record
    if record.world == 1:
        stopping.stop()
    threading.Thread(target=_stop_when_all_closed, args=(record,), daemon=True).start()


def _all_closed(record: Record) -> bool:
    return peers.all_closed(record.world) or record.call("all_closed")


def _wait(record: Record, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not _all_closed(record):
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _stop_when_all_closed(record: Record) -> None:
    _wait(record, float("inf"))
    time.sleep(3 * POLL_SECONDS)  # so that the others notice before a connection breaks
    stopping.stop()


def hold() -> None:
    """Called at each pass after the record is closed: there is no need to compute more once all ranks are done."""
    if _over is not None and _all_closed(_over):
        _stop_when_all_closed(_over)
