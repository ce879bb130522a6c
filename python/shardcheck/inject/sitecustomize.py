"""Python runs this at start-up, since shardcheck puts a copy first on a recorded program's PYTHONPATH.

The file `launch` beside that copy says where everything else is (src/launch/environment.c), so a rank needs no
other variable.
"""

import os
import sys

SITE = os.path.dirname(os.path.abspath(__file__))


def _join_launch() -> None:
    with open(os.path.join(SITE, "launch"), "rb") as file:
        runtime, library, plan, kind = map(os.fsdecode, file.read().split(b"\0")[:4])
    if os.path.exists(plan):
        os.environ.update(SHARDCHECK_PLAN=plan, SHARDCHECK_LIBRARY=library, SHARDCHECK_SITE=SITE)
        sys.path.insert(0, runtime)
        from shardcheck import inject

        inject.start(steered=kind == "steered")
    elif kind == "steered":
        os.write(2, b"shardcheck: this program belongs to a steered launch that is over, so it is stopped\n")
        os._exit(1)


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own module of this name, and leave it under the name."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    others = [entry for entry in sys.path if "/.shardcheck/sites/" not in entry]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    try:
        _join_launch()
    finally:
        _run_hidden_sitecustomize()
