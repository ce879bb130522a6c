"""A watched job is the real one. If a handler of ours raises, the call that it wraps must still be made, once."""

import functools
import threading
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

on_fault: Callable[[Exception], None] | None = None  # set while a job is only watched


class _Outcome:
    """Of the wrapped call."""

    returned = False
    result: Any = None
    error: Exception | None = None


class Shielded:
    def __init__(self, original: Function) -> None:
        self._original = original
        self._thread = threading.local()

        @functools.wraps(original)
        def noted(*args: Any, **kwargs: Any) -> Any:
            outcome = getattr(self._thread, "outcome", None) or _Outcome()
            try:
                outcome.result = original(*args, **kwargs)
            except Exception as error:
                outcome.error = error
                raise
            outcome.returned = True
            return outcome.result

        self._noted = noted

    def call(self, handler: Function, given: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, outcome = getattr(self._thread, "outcome", None), _Outcome()
        self._thread.outcome = outcome
        try:
            return handler(*given, self._noted, *args, **kwargs)
        except Exception as error:
            if outcome.error is not None or on_fault is None:  # the program's own
                raise
            on_fault(error)
        finally:
            self._thread.outcome, outcome.error = outer, None  # a traceback would keep the pass's tensors alive
        return outcome.result if outcome.returned else self._original(*args, **kwargs)
