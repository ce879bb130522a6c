"""One rank's record, from its first pass to its closing mark."""

from __future__ import annotations

import contextlib
import os
import traceback
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ..inject import peers
from ..recorder import exits
from ..recorder.plan import Plan
from . import adapters, state
from .model.masters import Masters
from .model.structure import Node, Structure
from .observe import unrecorded, weights
from .observe.backward import Backwards
from .observe.batches import Batches
from .observe.by_hand import HandUpdates
from .observe.randomness import Randomness
from .observe.sketching import Routine
from .writer import Recorder, RecorderError

if TYPE_CHECKING:
    from .observe.calls import Call


@dataclass(eq=False)
class Pass:
    id: int  # -1 if it is not recorded
    root: Node
    training: bool
    compute: torch.dtype
    detailed: bool  # its inner modules are recorded
    nudges: bool  # a twin's pass that starts from a batch
    event: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.to_nudge = self.nudges


def rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def report_failure(plan: Plan, rank: int, error: BaseException) -> None:
    """Write `rankN.failed`, unless the recorder has."""
    if isinstance(error, RecorderError):
        message, hint = str(error), error.hint
    else:
        traceback.print_exception(error)
        message = f"the capture failed with {type(error).__name__}: {error}"
        hint = "this is a fault in shardcheck; please report it, with the traceback in the program's output"
    with contextlib.suppress(OSError), open(f"{plan.folder}/rank{rank}.failed", "x", encoding="utf-8") as file:
        file.write(f"{' '.join(message.split())}\n{hint}\n")


def open_session() -> Session | None:
    """The session, opened at the first pass: launchers and data workers import PyTorch too, but run no model."""
    if state.session is None and not state.finished and state.plan is not None and not unrecorded.skips_pass():
        rank, world = rank_and_world()
        try:
            state.session = Session(state.plan, rank, world)
        except Exception as error:
            state.finished = True
            report_failure(state.plan, rank, error)
    return state.session


class Session:
    def __init__(self, plan: Plan, rank: int, world: int) -> None:
        self.plan, self.rank, self.world = plan, rank, world
        peers.claim(rank)
        self.recorder = Recorder(plan.path, rank, world)
        self.adapters = adapters.detect()
        self.structure = Structure(self)
        self.masters = Masters(self)
        self.batches = Batches(self)
        self.backwards = Backwards(self)
        self.by_hand = HandUpdates(self)
        self.randomness = Randomness(self)
        self.routine = Routine()
        self.step = 1
        self.stepped = False  # an optimizer has run, so the next pass or backward ends the step
        self.trained = False  # a training pass has run
        self.gathers_late = False  # updated weights arrive only during the next forward
        self.compute = torch.float64  # the coarsest type of any training pass
        self.latest: Pass | None = None
        self.pass_count = self.call_count = 0
        self.rounds = 0  # calls of the first module since the last backward
        self.calls: dict[Node, list[Call]] = {}  # this step's, for recomputation
        self._said: set[str] = set()
        unrecorded.report(self)
        exits.install()

    @property
    def closing(self) -> bool:
        """The steps are over, and only the last weights are still to be read."""
        return self.step > self.plan.steps

    def pinned(self, what: str, identifier: int = 0) -> Any:
        return self.recorder.pinned(what, identifier) if self.plan.pins else None

    def note(self, text: str) -> None:
        self._say("note", {"text": text})

    def unsure(self, text: str, stir: bool = False) -> None:
        self._say("unsure", {"text": text, "stir": stir or None})

    def _say(self, event: str, fields: dict[str, Any]) -> None:
        if fields["text"] not in self._said:
            self._said.add(fields["text"])
            self.recorder.event(event, fields)

    def end_step_if_over(self) -> None:
        if not self.stepped and not self.by_hand.updated():
            return
        self.recorder.end_step()
        self.routine.begun = self.recorder.sketches()
        self.step += 1
        self.stepped = False
        self.calls.clear()
        self.backwards.forget()

    def finish(self, at_exit: bool = False) -> None:
        """Read the weights that no forward has, and close."""
        self.end_step_if_over()
        if at_exit and self.gathers_late:
            self.note("the last update was not seen: the program ended before the forward that gathers its weights")
        elif self.step > 1:
            weights.read(self, self.structure.parameters)
        self.recorder.close()
        self._leave()

    def discard(self) -> None:
        """Remove this record, as if no pass had run."""
        state.session = None
        self.recorder.free()
        for name in ("jsonl", "step1.safetensors"):
            with contextlib.suppress(FileNotFoundError):
                os.remove(f"{self.plan.folder}/rank{self.rank}.{name}")

    def fail(self, error: BaseException) -> None:
        report_failure(self.plan, self.rank, error)
        self._leave()

    def _leave(self) -> None:
        state.session, state.finished = None, True
        exits.record_over(self)
