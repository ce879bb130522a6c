"""The part of the guard that lives in a steered program; src/launch/guard holds the rest.

A steered run trains nothing, so whatever it saves or reports is false. In the launcher's private view the kernel
keeps its files apart. Anywhere else they are redirected here, to a scratch folder that all ranks share.
"""

import os
import sys
from types import TracebackType

from ..inject import signs
from . import trackers, uploads
from .rules import Rules

# Pairs of variables: how many ranks the job has, and how many of them this machine's launcher started.
RANK_COUNTS = (
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("WORLD_SIZE", "LOCAL_SIZE"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALNRANKS"),
)


def _spans_machines() -> bool:
    counts = [(os.environ.get(everywhere), os.environ.get(here)) for everywhere, here in RANK_COUNTS]
    return any(everywhere and here and everywhere != here for everywhere, here in counts)


def _note_exceptions() -> None:
    """So that the launcher can tell whether the guard was the cause, even where it keeps no log."""
    report = sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        signs.add("raised", f"{kind.__name__}: {error}")
        report(kind, error, traceback)

    sys.excepthook = on_exception


def install() -> None:
    rules = Rules()
    in_view = os.path.exists(signs.path("view/inside"))
    if in_view and not _spans_machines():
        from . import renames

        renames.install()
    else:
        from . import redirection

        redirection.install(rules, in_view)
    trackers.silence(rules.scratch)
    uploads.hold(rules.scratch)
    _note_exceptions()
