"""A launch with no capture, which shows whether a failure was ours. It only counts the steps, to stop after them."""

import math
import threading
from collections import Counter
from typing import Any

from . import stopping


def stop_in_time(plan: dict[str, Any]) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps: Counter[tuple[int, ...]] = Counter()
    # A record ends with the forward after its last step. Only the capture could tell where an epoch ends.
    wanted = max(plan["from_step"], 1) + plan["steps"] if plan["from_step"] >= 0 else math.inf

    def on_step(optimizer: Any, *_: object) -> None:
        # One step may be several calls: of wrappers, or group by group.
        key = id(optimizer), *(id(tensor) for group in optimizer.param_groups for tensor in group["params"][:1])
        steps[key] += 1
        if steps[key] >= wanted:
            stopping.stop()

    register_optimizer_step_post_hook(on_step)
    timer = threading.Timer(plan["uncaptured"], stopping.stop)
    timer.daemon = True
    timer.start()
