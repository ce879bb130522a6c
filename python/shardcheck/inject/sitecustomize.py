"""Python runs this at start-up, since shardcheck puts it first on a recorded program's PYTHONPATH."""

import os
import sys


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own module of this name, and leave it under the name."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    ours = os.path.dirname(os.path.abspath(__file__))
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != ours])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    from shardcheck import inject

    inject.start()
    _run_hidden_sitecustomize()
