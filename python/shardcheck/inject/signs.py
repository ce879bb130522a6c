"""Small files beside the plan that tell the launcher how far the program got; src/launch/outcome.c reads them."""

import contextlib
import json
import os
import time

PLAN = os.environ.get("SHARDCHECK_PLAN", "")


def path(name: str) -> str:
    return os.path.join(os.path.dirname(PLAN), name)


def leave(name: str, text: str = "") -> None:
    """The first process to leave a sign sets its text and time."""
    with contextlib.suppress(OSError), open(path(name), "x", encoding="utf-8", errors="replace") as sign:
        sign.write(text)


def read(name: str) -> str:
    with contextlib.suppress(OSError), open(path(name), encoding="utf-8") as sign:
        return sign.read()
    return ""


def begin() -> None:
    """This sign's time parts the files written before training from those after, and file times move in ticks."""
    if os.path.exists(path("began")):
        return
    probe = path(f"tick-{os.getpid()}")
    with contextlib.suppress(OSError), open(probe, "wb"):
        written, deadline = os.stat(probe).st_ctime_ns, time.monotonic() + 2
        while os.stat(probe).st_ctime_ns == written and time.monotonic() < deadline:
            time.sleep(0.001)
            os.utime(probe)
    leave("began")


def add(name: str, line: str) -> None:
    """To a sign that is a list."""
    with contextlib.suppress(OSError), open(path(name), "a", encoding="utf-8", errors="replace") as sign:
        sign.write(f"{line}\n")


def replace_plan(plan: object) -> None:
    draft = path(f"plan-{os.urandom(8).hex()}.tmp")
    with open(draft, "w", encoding="utf-8") as file:
        json.dump(plan, file)
    os.replace(draft, PLAN)


def launcher_waits() -> bool:
    return os.path.exists(path("launched")) and not os.path.exists(path("ended"))
