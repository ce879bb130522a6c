"""Where the program has got to: plain data that the observers fill in, and that interventions read."""

import contextlib
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...recorder.record import Fields
from ..model.structure import Node, Parameter

Edge = tuple[Any, int]  # a node of the graph, or a leaf tensor, and which of its outputs


@dataclass(eq=False)
class Pass:
    """A call of a module from outside any module."""

    id: int  # -1 if it is not recorded
    root: Node
    training: bool
    compute: torch.dtype
    detailed: bool = False  # its inner modules are recorded
    fresh: bool = False  # it starts from a batch: none of its arguments needs a gradient
    event: Fields = field(default_factory=dict)


@dataclass(eq=False)
class Call:
    """A recorded call of a module."""

    node: Node
    owner: Pass
    number: int
    sequence: int  # autograd's counter when it began
    input_sample: Tensor | None = None
    output_sample: Tensor | None = None
    recomputed: bool = False

    def fields(self, role: str) -> Fields:
        return {"pass": self.owner.id, "module": self.node.id, "call": self.number, "role": role}


@dataclass(eq=False)
class Frame:
    """A call in progress. It has no `call` if it is a wrapper's, or is not recorded."""

    node: Node | None
    owner: Pass | None
    call: Call | None = None
    again: bool = False  # it recomputes `call` during backward
    begins_pass: bool = False
    input: Tensor | None = None
    edge: Edge | None = None
    child_input: Tensor | None = None  # that of the child called last
    sequence: int = 0


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []

    def innermost(self) -> Frame | None:
        return self.frames[-1] if self.frames else None


stack = _Stack()


@dataclass
class Backward:
    roots: list[Any]
    seeds: list[Tensor | None]  # the gradients that it starts from, which an intervention may replace
    losses: list[int] = field(default_factory=list)  # which of the roots are losses
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed when it returns


@dataclass
class Update:
    """The innermost real `step` of an optimizer."""

    optimizer: Optimizer
    begun: bool = False  # its closure, if it has one, has run
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed when it returns

    def overflowed(self) -> bool:
        found_inf = getattr(self.optimizer, "found_inf", None)  # a fused step under a GradScaler skips by itself
        return found_inf is not None and bool(found_inf.any())


@dataclass
class Accumulation:
    """What the backward passes have done since the gradients were last used or dropped."""

    norms: dict[Parameter, Tensor] = field(default_factory=dict)  # of the gradients that the last one left
    sketched_passes: set[int] = field(default_factory=set)  # those that need no further gradient of an activation
    has_loss: bool = False
    before_optimizer: bool = False  # one ran before any optimizer existed
    scaler_stepped: bool = False


@dataclass
class Routine:
    """What the first step needed. Later steps of a sketched run do only that, or the host falls behind its GPU."""

    begun: bool = False
    draws: bool = False  # some module drew random numbers; if none did, a later draw is put down to the whole pass
    recomputes: bool = False
    first_in_backward: set[int] = field(default_factory=set)  # the modules whose output's gradient was recorded
    lasting: set[Parameter] = field(default_factory=set)  # weights that can wait until backward has been queued


@dataclass
class Progress:
    latest: Pass | None = None
    backward: Backward | None = None  # while it runs
    update: Update | None = None  # while it runs
    pass_count: int = 0
    passes_before_backward: int = 0  # the count at the last one
    rounds: int = 0  # calls of the first module since then
    expects_batch: bool = True  # no pass has run since then
    trained: bool = False  # a training pass has run
    compute: torch.dtype = torch.float64  # the coarsest type of any training pass
    loss_scale: float | None = None  # the program's own, at the last backward
    loss_factor: float = 1.0  # ours
    gathers_late: bool = False  # updated weights arrive only during the next forward
    calls: dict[Node, list[Call]] = field(default_factory=dict)  # this step's, for recomputation
    accumulation: Accumulation = field(default_factory=Accumulation)
    routine: Routine = field(default_factory=Routine)
