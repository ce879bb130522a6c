"""Is a parallel training run the same job as its reference run? If not, where and why?

Every recorded process imports this package, so the API is loaded only when it is first used.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from .api import assert_same_job, audit, check, compare, logs
    from .arrays import Pair, aligned
    from .library import Error
    from .verdict import Finding, Verdict

__all__ = [
    "Error",
    "Finding",
    "Pair",
    "Verdict",
    "aligned",
    "assert_same_job",
    "audit",
    "check",
    "compare",
    "logs",
    "tap",
]

_Tensor = TypeVar("_Tensor")


def tap(name: str, tensor: _Tensor) -> _Tensor:
    """Record a tensor that no module returns, and its gradient. Outside a recorded run this only returns it."""
    if "SHARDCHECK_PLAN" in os.environ:
        from . import capture

        capture.tap(name, tensor)  # type: ignore[arg-type]
    return tensor


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'shardcheck' has no attribute {name!r}")
        from . import api

        return getattr(api, name)
