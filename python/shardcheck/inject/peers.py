"""Ranks that different `shardcheck record` processes started, as on several nodes, may share no folder.

They settle their run's id, and when to stop, through PyTorch's key-value store. That is no collective: nobody waits.
"""

import contextlib
import os
import time
from typing import Any

from . import restarts, signs

ASK_EVERY_SECONDS = 0.5

_store: Any = None
_asked_at: float | None = None
_all_closed = False


def claim(rank: int) -> None:
    """Tell the launcher that a record opens, and a `record` process that this rank is one that it answers for."""
    signs.begin()
    if os.path.exists(signs.path("peers")):
        signs.leave(f"rank{rank}")


def all_closed(world: int) -> bool:
    """Whether every rank has called this, which each does once its record is closed."""
    global _asked_at, _all_closed
    if (
        _store is not None
        and not _all_closed
        and (_asked_at is None or time.monotonic() > _asked_at + ASK_EVERY_SECONDS)
    ):
        first, _asked_at = _asked_at is None, time.monotonic()
        try:
            _all_closed = _store.add("shardcheck/closed", int(first)) >= world
        except RuntimeError:  # the rank that held the store has stopped
            _all_closed = True
    return _all_closed


def agree_on_run(plan: dict[str, Any]) -> None:
    """When the ranks meet, all take the id of the first to come."""
    import torch.distributed as dist

    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    set_default_group = c10d._update_default_pg

    def on_default_group(group: Any) -> None:
        global _store
        set_default_group(group)
        if group is None:
            return
        if os.path.exists(os.path.join(plan["folder"], f"rank{group.rank()}.jsonl")) or group.size() == 1:
            return  # a record that is open keeps its id
        try:
            _store = c10d._get_default_store()
            run = _store.compare_set(f"shardcheck/run{os.environ.get(restarts.VARIABLE, 0)}", "", plan["run"]).decode()
        except (RuntimeError, KeyError):  # MPI has no store; the scheduler's id or SHARDCHECK_RUN remains
            _store = None
            return
        if run and run != plan["run"]:
            with contextlib.suppress(OSError):  # a full disk spoils the trace, and must not end the job
                signs.replace_plan(plan | {"run": run})

    c10d._update_default_pg = on_default_group  # type: ignore[assignment]
