"""What observers and interventions share: where the program has got to, and the moments at which it can be changed."""

import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...recorder.record import Fields
from ...recorder.tokens import Sequences
from .. import compat, patches
from ..model.masters import Masters, Run
from ..model.sources import Sources
from ..model.structure import Node, Parameter, Structure
from ..record import TensorRecord

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound="Component")
Edge = tuple[Any, int]  # a node of the graph, or a leaf tensor, and which of its outputs


@dataclass(eq=False)
class Pass:
    """A call of a module from outside any module."""

    id: int  # -1 if it is not recorded
    root: Node
    training: bool
    compute: torch.dtype
    frozen: bool = False  # this step may not train its model, and yet be fed by it
    detailed: bool = False  # its inner modules are recorded
    fresh: bool = False  # it starts from a batch: none of its arguments needs a gradient
    has_activation: bool = False  # some module with parameters has returned
    activation_type: torch.dtype | None = None  # `compute` when the last one did
    reads_tokens: bool = False  # it may be a language model's that only infers
    cache_seen: bool = False  # and the type of its cache is known
    event: Fields = field(default_factory=dict)

    @property
    def in_step(self) -> bool:
        return self.training or self.frozen


@dataclass(eq=False)
class Call:
    """A recorded call of a module."""

    node: Node
    owner: Pass
    number: int
    sequence: int  # autograd's counter when it began
    end: int = 0  # and when it returned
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
    forward: list[FrameType] | None = None  # see `Sources.await_return`


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []

    def innermost(self) -> Frame | None:
        return self.frames[-1] if self.frames else None


stack = _Stack()


@dataclass
class Rewiring:
    """Other arguments for a call, and what to make of its result: None leaves that as it is."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    finish: Callable[[Any], Any]


@dataclass
class Backward:
    roots: list[Any]
    seeds: list[Tensor | None]  # the gradients that it starts from, which an intervention may replace
    losses: list[int] = field(default_factory=list)  # which of the roots are losses
    accumulates: bool = True  # `autograd.grad` only returns its gradients
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed when it returns
    afterwards: list[Callable[[], None]] = field(default_factory=list)  # what has to wait for the device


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
    taken: dict[Parameter, Tensor] = field(default_factory=dict)  # gradients that Muon has read before the step
    sketched_passes: set[int] = field(default_factory=set)  # those that need no further gradient of an activation
    losses: list[Tensor] = field(default_factory=list)
    accumulated: bool = False  # some of those gradients are this step's
    returned_at: int = 0  # the count of passes when `autograd.grad` last gave the program some, with our factor
    features: list[Tensor] = field(default_factory=list)  # that a loss read, and no pass with gradients made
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
    needed: set[Node] = field(default_factory=set)  # modules in which more happened than an output
    inner: list[Node] = field(default_factory=list)  # those that need not be watched: see routine.py
    unwatched: set[int] = field(default_factory=set)  # their modules' identities, if this step does without them


@dataclass
class Progress:
    """Plain data, which the observers fill in."""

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
    overflowed_at: int = 0  # the last step that had to be tried again
    gathers_late: bool = False  # updated weights arrive only during the next forward
    calls: dict[Node, list[Call]] = field(default_factory=dict)  # this step's, for recomputation
    accumulation: Accumulation = field(default_factory=Accumulation)
    routine: Routine = field(default_factory=Routine)


@dataclass(frozen=True)
class Context:
    """The layers below. It holds no observer: one that needs another is given it, so that the order stays plain."""

    record: TensorRecord
    structure: Structure
    masters: Masters
    sources: Sources
    progress: Progress = field(default_factory=Progress)
    interventions: list["Intervention"] = field(default_factory=list)


class Component:
    def __init__(self, context: Context) -> None:
        self.record, self.progress, self.interventions = context.record, context.progress, context.interventions
        self.structure, self.masters, self.adapters = context.structure, context.masters, context.structure.adapters
        self.sources = context.sources


def guarded(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R | None]:
    """Run a method only while the record is open. A failure of ours fails the record, never the program."""

    @functools.wraps(method)
    def run(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        if not self.record.is_open or patches.stands_aside():
            return None
        try:
            with compat.quiet():
                return method(self, *args, **kwargs)
        except Exception as error:
            self.record.fail(error)
            return None

    return run


class Intervention(Component):
    """One kind of change. A plain `record` has none."""

    def opened(self) -> None:
        """The first recorded pass is about to begin."""

    def before_pass(self) -> None:
        """Before its precision is read."""

    def batch(self, current: Pass, data: list[tuple[str, Tensor]], at_entry: bool) -> None:
        """The pass's arguments that no module computed, once they are pinned."""

    def start(self, parameters: list[Parameter]) -> None:
        """These are about to be trained for the first time."""

    def start_late(self, parameters: list[Parameter]) -> None:
        """These, if any, came to light only at an optimizer's step."""

    def rewire(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rewiring | None:
        """A module with children is about to get a floating input. The result is recorded before `finish` sees it."""
        return None

    def wants_outputs(self, current: Pass) -> bool:
        """Whether `output` is also wanted for the calls of this pass that are not recorded."""
        return False

    def output(self, frame: Frame, output: Tensor) -> Tensor | None:
        """A module's first floating output, before it is recorded. Returns a tensor to take its place, or None."""
        return None

    def scores(self, scores: Tensor, sequences: Sequences) -> None:
        """A language model's logits, by line and column, have been recorded."""

    def before_backward(self, backward: Backward) -> None:
        """Before its losses are recorded."""

    def before_early_backward(self, roots: list[Any], undo: contextlib.ExitStack) -> None:
        """A function's forward, such as a tiled loss, is about to give some weights their gradients."""

    def clip_bound(self, bound: float) -> float:
        """The bound that `clip_grad_value_` gets."""
        return bound

    def before_update(self, update: Update) -> None:
        """Before its gradients are recorded."""

    def gradient(self, update: Update, tensor: Tensor, gradient: Tensor, runs: list[Run]) -> None:
        """The gradient of one of the optimizer's tensors has been recorded."""

    def gradients_together(self, update: Update, recorded: dict[Parameter, Tensor]) -> None:
        """In its place, for those that a run with sketches has recorded together."""

    def early_gradient(self, parameter: Parameter, gradient: Tensor) -> None:
        """An update rule is about to read it, before the optimizer's step."""

    def skipped_gradient(self, gradient: Tensor) -> None:
        """The same, at a step before `--from-step`."""

    def before_skipped_update(self, update: Update) -> None:
        """At a step before `--from-step`, and again whenever the optimizer evaluates its closure."""
