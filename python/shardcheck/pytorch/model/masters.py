"""Maps the tensors that optimizers update to the model's parameters: themselves, master copies or flat shards."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from ..adapters.base import Part
from ..tensors import has_values, local, memory_of, overwrite, same
from . import matching, naming
from .lookalikes import Lookalikes
from .structure import Node, Parameter, plain_part

if TYPE_CHECKING:
    from ..session import Session

_tracked: list[weakref.ref[Optimizer]] = []


def track(optimizer: Optimizer) -> None:
    if not any(reference() is optimizer for reference in _tracked):
        _tracked.append(weakref.ref(optimizer))


def is_wrapper(optimizer: Optimizer) -> bool:
    for value in vars(optimizer).values():
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else (value,)
        if any(isinstance(item, Optimizer) and item is not optimizer for item in items):
            return True
    return False


@dataclass
class Run:
    """`count` elements of a parameter from `first` on, which lie at `offset` in an optimizer's tensor."""

    parameter: Parameter
    first: int
    offset: int
    count: int
    copied: bool = False  # it has memory of its own

    def of(self, values: Tensor) -> Tensor:
        return values.reshape(-1)[self.offset : self.offset + self.count]

    def agrees(self, values: Tensor) -> bool:
        """Whether the parameter holds these values of the optimizer's tensor, rounded to its type."""
        own = self.parameter.values.reshape(-1)[self.first : self.first + self.count]
        return same(own, self.of(values).to(own.dtype))


class Masters:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._mapped: dict[int, tuple[Tensor, list[Run]]] = {}
        self._free: list[Parameter] = []
        self.lookalikes = Lookalikes(session)

    def optimizers(self) -> list[Optimizer]:
        return [found for reference in _tracked if (found := reference()) is not None and not is_wrapper(found)]

    def _groups(self) -> list[list[Tensor]]:
        groups = [group["params"] for optimizer in self.optimizers() for group in optimizer.param_groups]
        # A framework may give its optimizer these only for the moment of the step.
        return [*groups, [master for adapter in self.session.adapters for master, _ in adapter.masters()]]

    def runs(self, tensor: Tensor) -> list[Run]:
        if id(tensor) in self._mapped:
            return self._mapped[id(tensor)][1]
        parameter = self.session.structure.parameter(tensor)
        if parameter in self._free and tensor.grad is not None and parameter not in self.session.backwards.norms:
            self.session.unsure("the optimizer updates a tensor that could not be traced to the model's parameters")
        return [Run(parameter, 0, 0, parameter.values.numel())] if parameter else []

    def hold_gradients(self) -> bool:
        """Whether gradients that left the model's parameters may have moved here."""
        if any(adapter.moves_gradients for adapter in self.session.adapters):
            return True
        return any(t.grad is not None and has_values(t.grad) and bool(t.grad.any()) for t, _ in self._mapped.values())

    def adopt(self, late: bool = False) -> list[Parameter]:
        """Declare and map the optimizers' tensors that are new. Returns the parameters that are not started yet."""
        structure = self.session.structure
        if unknown := self._unknown():
            structure.declare(self._nodes(), only=set(unknown))
        if unknown := self._unknown():
            self._search_models(set(unknown))
        if self._unknown():
            self._map()
        for tensor in self._unknown().values():
            self._free.append(structure.declare_tensor(f"parameter#{len(self._free) + 1}", plain_part(tensor)))
        found = [run.parameter for group in self._groups() for tensor in group for run in self._known_runs(tensor)]
        waiting = [parameter for parameter in found if not parameter.started]
        if late and waiting and self.session.plan.steer:
            self.session.recorder.place()
        return waiting

    def _known_runs(self, tensor: Tensor) -> list[Run]:
        if id(tensor) in self._mapped:
            return self._mapped[id(tensor)][1]
        parameter = self.session.structure.parameter(tensor)
        return [Run(parameter, 0, 0, 0)] if parameter else []

    def _unknown(self) -> dict[int, Tensor]:
        return {
            id(tensor): tensor
            for group in self._groups()
            for tensor in group
            if id(tensor) not in self._mapped and not self.session.structure.parameter(tensor) and has_values(tensor)
        }

    def _nodes(self) -> list[Node]:
        return [node for top in self.session.structure.tops for node in top.tree()]

    def _search_models(self, wanted: set[int]) -> None:
        """Name the models that hold these tensors, or what they are copies of, but have not been called yet."""
        structure = self.session.structure
        views = {id(master): view for adapter in self.session.adapters for master, view in adapter.masters()}
        memories = {memory_of(views.get(key, tensor)) for key, tensor in self._unknown().items()}
        models = naming.live_models()
        for model in models:
            held = (part for module in model for part in structure.parts(module).values())
            if any(id(p.tensor) in wanted or (has_values(p.read()) and memory_of(p.read()) in memories) for p in held):
                structure.adopt(model[0], models)
        structure.declare(self._nodes(), only=wanted)

    def _map(self) -> None:
        structure = self.session.structure
        stepped = {id(tensor) for group in self._groups() for tensor in group}
        candidates: dict[int, Part] = {
            id(part.tensor): part
            for node in self._nodes()
            for part in structure.parts(node.module).values()
            if part.tensor.requires_grad and id(part.tensor) not in stepped and has_values(part.read())
        }
        unknown = self._unknown()
        views = {id(master): view for adapter in self.session.adapters for master, view in adapter.masters()}
        spans: dict[int, list[matching.Span]] = {}
        for key, tensor in unknown.items():
            if (found := matching.by_memory(views.get(key, tensor), candidates.values())) or key in views:
                spans[key] = found
        left = [[t for t in group if id(t) in unknown and id(t) not in spans] for group in self._groups()]
        spans |= matching.by_value(left, list(candidates.values()), self.session.rank, self.session.world)
        structure.declare(self._nodes(), only={id(span.parameter) for found in spans.values() for span in found})
        for key, found in spans.items():
            runs = []
            for span in found:
                if parameter := structure.parameter(span.parameter):
                    copied = memory_of(unknown[key]) != memory_of(parameter.values)
                    runs.append(Run(parameter, span.first, span.offset, span.count, copied))
                    if span.guessed:
                        self.lookalikes.guesses.append((unknown[key], runs[-1]))
            self._mapped[key] = unknown[key], runs

    def start(self) -> None:
        """Give the copies the starting values that their parameters got."""
        if self.session.step > 1:
            return
        for tensor, runs in self._mapped.values():
            waiting = [run for run in runs if run.copied and run.parameter.stirred]
            if not waiting or not has_values(tensor):
                continue
            values = local(tensor).contiguous()
            for run in waiting:
                if not run.agrees(values):
                    self.session.recorder.start(run.parameter.id, run.first, run.of(values))
            overwrite(tensor, values)
