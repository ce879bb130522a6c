"""`check`, `audit`, `compare` and `logs` as functions. Each gives a Verdict, or raises Error in place of exit 2."""

from __future__ import annotations

import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p, pointer, sizeof
from typing import Literal

from . import library
from .arrays import Pair, aligned
from .library import Error, Path, encoded
from .verdict import Finding, Verdict, take

__all__ = ["Error", "Finding", "Pair", "Verdict", "aligned", "assert_same_job", "audit", "check", "compare", "logs"]

Command = str | Sequence[Path]


def _shell_line(command: Command | Path) -> bytes:
    if isinstance(command, (str, os.PathLike)):
        return encoded(command)
    return encoded(shlex.join([os.fspath(word) for word in command]))


def _launch(function: str, interrupt: c_int, *arguments: object) -> Verdict:
    handle = c_void_p()
    with ThreadPoolExecutor(1) as worker:
        try:  # on another thread, since Python handles Ctrl-C only between C calls
            worker.submit(library.call, function, *arguments, byref(handle)).result()
        finally:
            interrupt.value = signal.SIGINT
    return take(handle)


def check(
    ref: Command | Path,
    test: Command,
    *,
    steps: int | None = None,
    from_step: int | Literal["epoch-end"] | None = None,
    seams: int | None = None,
    output: Path | None = None,
    twins: int = 1,
    timeout: float | None = None,
    thorough: bool = True,
    pin: bool = True,
    bypass: bool = True,
    trace: str = "auto",
    resolution: float | None = None,
    in_fp32: bool = False,
    map: Path | None = None,
    stored_twins: Sequence[Path] = (),
    allow_write: Sequence[Path] = (),
    guard: bool = True,
    progress: Callable[[str], object] | None = None,
) -> Verdict:
    """Run two commands, each a shell line or a list of words. `ref` may be the folder of a stored reference.

    With no `output`, the traces go to a temporary folder and are removed. The commands change no file
    outside the folders in `allow_write`, unless `guard` is false.
    """
    if isinstance(from_step, str) and from_step != "epoch-end":
        raise Error(f"`from_step` cannot be {from_step!r}", "give a step's number, or 'epoch-end'")
    interrupt = c_int(0)
    with tempfile.TemporaryDirectory(prefix="shardcheck-") as temporary:
        options = library.CheckOptions(
            size=sizeof(library.CheckOptions),
            output=encoded(temporary if output is None else output),
            steps=library.ENOUGH_STEPS if steps is None else steps,
            from_step=library.EPOCH_END if from_step == "epoch-end" else from_step or 0,
            seams=-1 if seams is None else seams,
            no_bypass=not bypass,
            twins=twins,
            thorough=thorough,
            pin=pin,
            timeout=timeout or 0,
            stored_twins=library.paths(stored_twins),
            stored_twin_count=len(stored_twins),
            progress=library.sink(progress),
            interrupt=pointer(interrupt),
            trace=encoded(trace),
            resolution=resolution or 0,
            allow_write=library.paths(allow_write),
            allow_write_count=len(allow_write),
            no_guard=not guard,
            in_fp32=in_fp32,
            map=None if map is None else encoded(map),
        )
        return _launch("sc_check", interrupt, _shell_line(ref), _shell_line(test), byref(options))


def audit(
    command: Command,
    *,
    output: Path | None = None,
    directions: int | None = None,
    own_types: bool = False,
    timeout: float | None = None,
    allow_write: Sequence[Path] = (),
    guard: bool = True,
    progress: Callable[[str], object] | None = None,
) -> Verdict:
    """Test one command against itself, with no reference. Its output goes to stderr; the rest is as in `check`."""
    interrupt = c_int(0)
    with tempfile.TemporaryDirectory(prefix="shardcheck-") as temporary:
        options = library.AuditOptions(
            size=sizeof(library.AuditOptions),
            output=encoded(temporary if output is None else output),
            directions=directions or 0,
            own_types=own_types,
            timeout=timeout or 0,
            progress=library.sink(progress),
            interrupt=pointer(interrupt),
            allow_write=library.paths(allow_write),
            allow_write_count=len(allow_write),
            no_guard=not guard,
        )
        return _launch("sc_audit", interrupt, _shell_line(command), byref(options))


def compare(ref: Path, test: Path, *, twins: Sequence[Path] = (), map: Path | None = None) -> Verdict:
    """Judge two traces, or two checkpoints. Unless SHARDCHECK_PYTHON names another, this Python reads pickled ones."""
    handle = c_void_p()
    given = library.paths(twins), c_size_t(len(twins)), None if map is None else encoded(map)
    named = "SHARDCHECK_PYTHON" in os.environ
    os.environ.setdefault("SHARDCHECK_PYTHON", sys.executable)
    try:
        library.call("sc_compare_mapped", encoded(ref), encoded(test), *given, byref(handle))
    finally:
        if not named:
            os.environ.pop("SHARDCHECK_PYTHON", None)
    return take(handle)


def logs(
    ref: Path,
    test: Path | None = None,
    *,
    precision: str | None = None,
    loss_key: str | None = None,
    step_key: str | None = None,
    test_loss_key: str | None = None,
    test_step_key: str | None = None,
    baselines: Sequence[Path] = (),
) -> Verdict:
    """Judge two training logs, or the runs that one file holds side by side.

    `baselines` are logs of runs that are known to be healthy.
    """
    texts = (text and encoded(text) for text in (precision, loss_key, step_key, test_loss_key, test_step_key))
    options = library.LogOptions(sizeof(library.LogOptions), *texts, library.paths(baselines), len(baselines))
    handle = c_void_p()
    library.call("sc_compare_logs", encoded(ref), encoded(ref if test is None else test), byref(options), byref(handle))
    return take(handle)


def assert_same_job(verdict: Verdict, *, allow_setup: bool = False) -> None:
    """Raise AssertionError with the report, unless the verdict is `rounding`.

    With `allow_setup`, a set-up difference passes too, if only rounding was left after alignment.
    """
    __tracebackhide__ = True
    if not (verdict or (allow_setup and verdict.verdict == "setup" and verdict.after_alignment)):
        raise AssertionError(verdict.report().rstrip())
