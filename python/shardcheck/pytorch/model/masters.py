"""Maps the tensors that optimizers update to the model's parameters: themselves, master copies or flat shards."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import compat
from ..adapters.base import Part
from ..record import TensorRecord
from ..tensors import has_values, local, local_or_itself, memory_of, same
from . import matching, naming
from .sources import variable_holding
from .structure import Node, Parameter, Structure

SAME_DIRECTION = 0.9999
CLEARLY_CLOSER = 0.25  # in cosine: a rank's own gradient is only a part of the reduced one
HELPER = "aux_optimizer"  # DeepSpeed's Muon updates the matrices itself, and leaves its other groups to this one

_tracked: list[weakref.ref[Optimizer]] = []


def track(optimizer: Optimizer) -> None:
    if not any(reference() is optimizer for reference in _tracked):
        _tracked.append(weakref.ref(optimizer))


def forget(chosen: Callable[[Optimizer], bool]) -> None:
    _tracked[:] = [reference for reference in _tracked if (found := reference()) is not None and not chosen(found)]


def helper_of(optimizer: Optimizer) -> Optimizer | None:
    return vars(optimizer).get(HELPER)


def is_wrapper(optimizer: Optimizer) -> bool:
    for value in vars(optimizer).values():
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else (value,)
        if any(isinstance(item, Optimizer) and item not in (optimizer, helper_of(optimizer)) for item in items):
            return True
    return False


def optimizers() -> list[Optimizer]:
    """Those that exist now, and do the updates themselves."""
    own = [found for reference in _tracked if (found := reference()) is not None and not is_wrapper(found)]
    helpers = [helper_of(optimizer) for optimizer in own]
    return [optimizer for optimizer in own if optimizer not in helpers]


def asking_for_gradients(modules: Iterable[nn.Module]) -> set[int]:
    weights = (weight for module in modules for weight in compat.own_parameters(module).values())
    return {id(weight) for weight in weights if weight is not None and weight.requires_grad}


def may_hold(optimizer: Optimizer, weights: set[int]) -> bool:
    """Master copies hide whose weights an optimizer has."""
    held = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return bool(weights) and any(id(t) in weights or (not isinstance(t, nn.Parameter) and t.numel() > 1) for t in held)


def may_train(modules: Iterable[nn.Module]) -> bool:
    """Many programs leave a teacher's `requires_grad` on."""
    asking = asking_for_gradients(modules)
    return any(may_hold(optimizer, asking) for optimizer in optimizers())


def any_wrapper() -> bool:
    return any((found := reference()) is not None and is_wrapper(found) for reference in _tracked)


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
        if not (self.parameter.readable and has_values(values)):
            return False
        own = self.parameter.values.reshape(-1)[self.first : self.first + self.count]
        return same(own, self.of(values).to(own.dtype))


def _cosine(a: Tensor, b: Tensor) -> float:
    b = b.to(a)
    return float(torch.nan_to_num(a @ b / (a.norm() * b.norm())))


class Masters:
    def __init__(self, record: TensorRecord, structure: Structure) -> None:
        self.record, self.adapters, self.structure = record, structure.adapters, structure
        self.mapped: dict[int, tuple[Tensor, list[Run]]] = {}  # the tensors that are no parameters themselves
        self._guesses: list[tuple[Tensor, Run]] = []  # matched by their order alone, as several parameters start alike
        self._gradients: dict[Parameter, Tensor] = {}  # of the parameters that start like those
        self.free: list[Parameter] = []  # updated by an optimizer, and found in no model

    def runs(self, tensor: Tensor) -> list[Run]:
        if id(tensor) in self.mapped:
            return self.mapped[id(tensor)][1]
        parameter = self.structure.parameter(tensor)
        return [Run(parameter, 0, 0, local_or_itself(parameter.part.read()).numel())] if parameter else []

    def hold_gradients(self) -> bool:
        """Whether gradients that left the model's parameters may have moved here."""
        if any(adapter.moves_gradients for adapter in self.adapters):
            return True
        return any(t.grad is not None and has_values(t.grad) and bool(t.grad.any()) for t, _ in self.mapped.values())

    def adopt(self) -> list[Parameter]:
        """Declare and map the optimizers' tensors that are new. Returns the parameters that are not started yet."""
        if unknown := self._unknown():
            self.structure.declare(self._nodes(), only=set(unknown))
        if unknown := unknown and self._unknown():
            self._search_models(unknown)
        if unknown := unknown and self._unknown():
            self._map(unknown)
        for tensor in (unknown and self._unknown()).values():
            self.free.append(self.structure.declare_tensor(self._name(tensor), Part(tensor)))
        groups = () if all(parameter.started for parameter in self.structure.parameters) else self._groups()
        found = [run.parameter for group in groups for tensor in group for run in self.runs(tensor)]
        return [parameter for parameter in found if not parameter.started]

    def _name(self, tensor: Tensor) -> str:
        """For a tensor that no model holds: its variable, or else its place in its optimizer."""
        places = (
            f"{type(optimizer).__name__}.param_groups.{number}.params.{at}"
            for optimizer in optimizers()
            for number, group in enumerate(optimizer.param_groups)
            for at, other in enumerate(group["params"])
            if other is tensor
        )
        return variable_holding(tensor) or next(places, f"master_weights.{len(self.free)}")

    def _groups(self) -> list[list[Tensor]]:
        groups = [group["params"] for optimizer in optimizers() for group in optimizer.param_groups]
        # A framework may give its optimizer these only for the moment of the step.
        return [*groups, [master for adapter in self.adapters for master, _ in adapter.masters()]]

    def _views(self) -> dict[int, Tensor]:
        return {id(master): view for adapter in self.adapters for master, view in adapter.masters()}

    def _unknown(self) -> dict[int, Tensor]:
        tensors = (tensor for group in self._groups() for tensor in group if id(tensor) not in self.mapped)
        return {id(tensor): tensor for tensor in tensors if not self.structure.parameter(tensor) and has_values(tensor)}

    def _nodes(self) -> list[Node]:
        return [node for top in self.structure.tops for node in top.tree()]

    def _search_models(self, unknown: dict[int, Tensor]) -> None:
        """Name the models that hold these tensors, or what they are copies of, but have not been called yet."""
        views = self._views()
        memories = {memory_of(views.get(key, tensor)) for key, tensor in unknown.items()}
        models = naming.live_models()
        for model in models:
            held = (part for module in model for part in self.structure.parts(module).values())
            if any(id(p.tensor) in unknown or (has_values(p.read()) and memory_of(p.read()) in memories) for p in held):
                self.structure.adopt(model[0], models)
        self.structure.declare(self._nodes(), only=set(unknown))

    def _map(self, unknown: dict[int, Tensor]) -> None:
        stepped = {id(tensor) for group in self._groups() for tensor in group}
        candidates: dict[int, Part] = {
            id(part.tensor): part
            for node in self._nodes()
            for part in self.structure.parts(node.module).values()
            if part.tensor.requires_grad and id(part.tensor) not in stepped and has_values(part.read())
        }
        views = self._views()
        spans: dict[int, list[matching.Span]] = {}
        for key, tensor in unknown.items():
            if (found := matching.by_memory(views.get(key, tensor), candidates.values())) or key in views:
                spans[key] = found
        left = [[t for t in group if id(t) in unknown and id(t) not in spans] for group in self._groups()]
        spans |= matching.by_value(left, list(candidates.values()), self.record.rank, self.record.world)
        self.structure.declare(self._nodes(), only={id(span.parameter) for found in spans.values() for span in found})
        for key, found in spans.items():
            runs = []
            for span in found:
                if parameter := self.structure.parameter(span.parameter):
                    copied = memory_of(unknown[key]) != memory_of(parameter.values)
                    runs.append(Run(parameter, span.first, span.offset, span.count, copied))
                    if span.guessed:
                        self._guesses.append((unknown[key], runs[-1]))
            self.mapped[key] = unknown[key], runs

    def keep_gradients(self) -> None:
        """After a backward of the first step: the program may drop them before its optimizer runs."""
        if self.record.step == 1 and self._guesses:
            alike = [run.parameter.fingerprint for _, run in self._guesses]
            for parameter in self.structure.parameters:
                if parameter.fingerprint in alike and parameter.part.tensor.grad is not None:
                    self._gradients[parameter] = parameter.part.tensor.grad

    def settle_by_gradients(self) -> None:
        """At the first step: a copy's gradient points the way that its own parameter's does."""
        for tensor, run in self._guesses if self._gradients else ():
            if tensor.grad is None or run.parameter not in self._gradients:
                continue
            given = run.of(local(tensor.grad)).double()
            cosines = {
                parameter: _cosine(given, local(gradient).reshape(-1)[run.first : run.first + run.count])
                for parameter, gradient in self._gradients.items()
                if parameter.fingerprint == run.parameter.fingerprint
            }
            best = max(cosines, key=cosines.__getitem__)
            if cosines[best] > SAME_DIRECTION > cosines[run.parameter]:
                run.parameter = best
            elif cosines[best] > cosines[run.parameter] + CLEARLY_CLOSER:
                self.record.doubt("lookalikes", [run.parameter.id, best.id])

    def check_update(self, parameter: Parameter) -> None:
        """After the first update: a parameter has the values of the copy that really stands for it."""
        self._gradients.clear()
        if not all(run.agrees(local(tensor)) for tensor, run in self._guesses if run.parameter is parameter):
            self.record.doubt("lookalikes", [parameter.id])
