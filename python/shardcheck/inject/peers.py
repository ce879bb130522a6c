"""One run id for ranks that different `shardcheck record` processes started, as on several nodes."""

import json
import os
from typing import Any

from . import signs


def _adopt(plan: dict[str, Any], run: str) -> None:
    draft = signs.path(f"plan-{os.urandom(8).hex()}.tmp")
    with open(draft, "w", encoding="utf-8") as file:
        json.dump(plan | {"run": run}, file)
    os.replace(draft, signs.PLAN)


def agree_on_run(plan: dict[str, Any]) -> None:
    """When the ranks meet, all take the id of the first to come. This is no collective: nobody waits."""
    import torch.distributed as dist

    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    set_default_group = c10d._update_default_pg

    def on_default_group(group: Any) -> None:
        set_default_group(group)
        if group is None:
            return
        signs.leave(f"rank{group.rank()}")
        if os.path.exists(os.path.join(plan["folder"], f"rank{group.rank()}.jsonl")) or group.size() == 1:
            return  # a record that is open keeps its id
        try:
            run = c10d._get_default_store().compare_set("shardcheck/run", "", plan["run"]).decode()
        except (RuntimeError, KeyError):  # MPI has no store; the scheduler's id or SHARDCHECK_RUN remains
            return
        if run and run != plan["run"]:
            _adopt(plan, run)

    c10d._update_default_pg = on_default_group
