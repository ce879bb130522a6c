"""torchrun starts a job's ranks again after a failure. Each later start is recorded in a folder `restartN`.

All ranks choose the same N, since they look before they meet, and open their records after.
"""

import glob
import json
import os
from typing import Any

from . import signs

VARIABLE = "SHARDCHECK_RESTART"  # so that a rank's children need not choose


def _files(folder: str, pattern: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(folder), pattern))


def _is_closed(index: str) -> bool:
    with open(index, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - (64 << 10), 0))
        last = file.read().rstrip().rpartition(b"\n")[2]
    try:
        return bool(json.loads(last)["event"] == "close")
    except ValueError:
        return False


def _is_restart(folder: str) -> bool:
    """The count stays 0 on a machine whose own ranks did not fail."""
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        return True
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return may_restart and bool(_files(folder, f"rank{os.environ.get('RANK')}.*jsonl"))


def _folder(plan: dict[str, Any], number: int) -> str:
    return os.path.join(plan["folder"], f"restart{number}") if number else str(plan["folder"])


def _choose(plan: dict[str, Any]) -> int:
    """-1 if the trace is whole already."""
    number, indexes = 0, []
    while _is_restart(plan["folder"]) and (found := _files(_folder(plan, number), "rank[0-9]*.jsonl")):
        number, indexes = number + 1, found
    return -1 if indexes and not plan.get("watch_replicas") and all(map(_is_closed, indexes)) else number


def follow(plan: dict[str, Any]) -> dict[str, Any] | None:
    """The plan for this start of a watched job, or None if nothing is left to record."""
    inherited = os.environ.get(VARIABLE)
    number = int(inherited or _choose(plan))
    if "TORCHELASTIC_RESTART_COUNT" in os.environ:
        os.environ[VARIABLE] = str(number)
    if number <= 0:
        return None if number else plan
    plan = plan | {"folder": _folder(plan, number), "run": f"{plan['run']}.restart{number}"}
    os.environ["SHARDCHECK_PLAN"] = signs.PLAN = signs.path(f"plan-restart{number}.json")
    if not inherited:
        os.makedirs(plan["folder"], exist_ok=True)
        signs.replace_plan(plan)
    return plan
