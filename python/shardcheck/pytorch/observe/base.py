"""What observers and interventions are built on, and the moments at which the former let the latter in."""

from dataclasses import dataclass, field

from torch import Tensor

from ..model.masters import Masters, Run
from ..model.structure import Parameter, Structure
from ..record import TensorRecord
from .progress import Backward, Frame, Pass, Progress, Update


@dataclass(frozen=True)
class Context:
    """The layers below. It holds no observer: one that needs another is given it, so that the order stays plain."""

    record: TensorRecord
    structure: Structure
    masters: Masters
    progress: Progress = field(default_factory=Progress)
    interventions: list["Intervention"] = field(default_factory=list)


class Component:
    def __init__(self, context: Context) -> None:
        self.record, self.progress, self.interventions = context.record, context.progress, context.interventions
        self.structure, self.masters, self.adapters = context.structure, context.masters, context.structure.adapters


class Intervention(Component):
    """One kind of change. A plain `record` has none."""

    def opened(self) -> None:
        """The first recorded pass is about to begin."""

    def start(self, parameters: list[Parameter]) -> None:
        """These are about to be trained for the first time."""

    def start_late(self, parameters: list[Parameter]) -> None:
        """These, if any, came to light only at an optimizer's step."""

    def wants_outputs(self, current: Pass) -> bool:
        """Whether `output` is also wanted for the calls of this pass that are not recorded."""
        return False

    def output(self, frame: Frame, output: Tensor) -> Tensor | None:
        """A module's first floating output, before it is recorded. Returns a tensor to take its place, or None."""
        return None

    def before_backward(self, backward: Backward) -> None:
        """Before its losses are recorded."""

    def clip_bound(self, bound: float) -> float:
        """The bound that `clip_grad_value_` gets."""
        return bound

    def before_update(self, update: Update) -> None:
        """Before its gradients are recorded."""

    def gradient(self, update: Update, tensor: Tensor, gradient: Tensor, runs: list[Run]) -> None:
        """The gradient of one of the optimizer's tensors has been recorded."""

    def before_skipped_update(self, update: Update) -> None:
        """At a step before `--from-step`, and again whenever the optimizer evaluates its closure."""
