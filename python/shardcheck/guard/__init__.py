"""Keeps a steered run from changing the user's files, and from reporting to experiment trackers.

A steered run trains nothing, so whatever it saves is false. Its writes go to a scratch folder that the launcher
removes, and its reads follow them there.
"""

from collections.abc import Sequence

from . import calls, libraries, trackers
from .overlay import Overlay
from .passage import Passage


def install(scratch: str, ours: Sequence[str]) -> None:
    """`ours` are folders that shardcheck itself writes to."""
    overlay = Overlay(scratch, Passage(scratch, ours))
    calls.redirect(overlay)
    libraries.redirect(overlay)
    trackers.silence(scratch)
