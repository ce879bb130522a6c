"""What this process is recording, and the guard around all code that records."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import torch

from .tensors import quiet

if TYPE_CHECKING:
    from ..recorder.plan import Plan
    from .session import Session

P = ParamSpec("P")
R = TypeVar("R")

plan: Plan | None = None
session: Session | None = None  # from the first pass until the record is closed
finished = False  # this process will record nothing more
compiled = 0  # how many compiled functions are running


def _never() -> bool:
    return False


is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", _never)


def active() -> Session | None:
    """The session, unless the caller is compiled code, which must stay as it is."""
    return None if is_compiling() or compiled else session


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def guarded(work: Callable[Concatenate[Session, P], R]) -> Callable[P, R | None]:
    """Run `work` on the session, if there is one. A failure of ours fails the record, never the program."""

    @functools.wraps(work)
    def run(*args: Any, **kwargs: Any) -> R | None:
        current = session
        if current is None:
            return None
        try:
            with quiet():
                return work(current, *args, **kwargs)
        except Exception as error:
            current.fail(error)
            return None

    return run
