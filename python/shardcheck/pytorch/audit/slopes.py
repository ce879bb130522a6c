"""The slope of the loss along a few directions in the weights, by finite differences over replayed passes.

The loss is never computed again. Wherever a tensor leaves a pass, backward shows the gradient that comes back, and the
loss changes by the sum of those gradients times the tensors' changes. Each such product is a *term*. So a pipeline
stage needs no other, and an auxiliary loss counts however it is collected.

A function with a backward of its own, such as a straight-through estimator, may be meant to give another gradient. Its
outputs and inputs are terms too, so that the judge can take out what it adds.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...recorder.record import Fields
from .. import compat
from ..model.structure import Parameter, Structure
from ..observe.context import Backward
from ..tensors import has_values, overwrite, same, sample
from .record import AuditRecord, total, wide
from .replay import Replay
from .scalars import BUCKETS
from .tracker import Site, Tracker, own_function

STEP, NARROW_STEP = 0.002, 0.08  # of a weight's typical value
SMALLEST_VECTOR, ZERO_MATRIX = 0.1, 0.1  # typical values for weights that start near zero
MOST_KEPT = 1 << 28  # values of gradients, for the functions' terms
FEWEST_PARTS = 4  # whose differences show a scalar's rounding
# For each multiple of the step: its weight in the slope, and in the third and fourth differences, which show its error.
STENCIL = {1.0: (-1 / 6, 1 / 2, 1 / 4), -1.0: (1 / 6, -1 / 2, 1 / 4), 0.5: (4 / 3, -1, -1), -0.5: (-4 / 3, 1, -1)}


@dataclass(eq=False)
class Term:
    replay: Replay
    site: Site
    gradient: Tensor
    function: str | None = None
    passes_on: bool = False  # that function's backward only hands on, scales or masks its gradient
    slopes: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)


def _passes_on(sent: Tensor, received: list[Tensor]) -> bool:
    if sent.numel() == 1:  # an injected loss
        return True
    for given in (given for given in received if given.numel() == sent.numel()):
        ratios = sample(sent) / sample(given)
        ratios = ratios[ratios.isfinite() & (ratios != 0)]
        if not len(ratios) or torch.allclose(ratios, ratios[0], rtol=0.02, atol=0):
            return True
    return False


class Directions:
    """Each moves some of the weights at random. A weight's start seeds its values, so copies move alike."""

    def __init__(self, record: AuditRecord, parameters: list[Parameter], narrow: bool) -> None:
        self._starts, self._step = record.starts, NARROW_STEP if narrow else STEP
        sharing = Counter(
            p.values.data_ptr() for p in parameters if p.values.numel()
        )  # such weights cannot be moved one at a time
        parameters = [p for p in parameters if sharing[p.values.data_ptr()] == 1 or not p.values.numel()]
        ordered = sorted(parameters, key=lambda p: (self._is_matrix(p), p.id))
        self.count = record.plan.audit
        self.of = {p: index * self.count // len(ordered) for index, p in enumerate(ordered)}

    @staticmethod
    def _is_matrix(parameter: Parameter) -> bool:
        return len(parameter.part.fields.get("whole", parameter.values.shape)) > 1

    def size(self, parameter: Parameter) -> float:
        start = self._starts[parameter.id]
        typical = start["norm"] / math.sqrt(max(start["count"], 1))
        return float(
            self._step * ((typical or ZERO_MATRIX) if self._is_matrix(parameter) else max(typical, SMALLEST_VECTOR))
        )

    def step(self, parameter: Parameter) -> Tensor:
        values = parameter.values
        generator = torch.Generator(values.device).manual_seed(int(self._starts[parameter.id]["hash"], 16))
        drawn = torch.randn(values.shape, generator=generator, device=values.device, dtype=torch.float32)
        return drawn.mul_(self.size(parameter))


class Slopes:
    def __init__(self, record: AuditRecord, structure: Structure) -> None:
        self.record, self.structure = record, structure
        self.replays: list[Replay] = []
        self.recomputations = 0
        self.trained: set[int] = set()  # the weights that the passes' graphs reach
        self.forget()

    def forget(self) -> None:
        """The gradients so far were dropped."""
        self.terms: dict[Any, Term] = {}
        self.direct: dict[Parameter, Tensor] = {}  # of the weights that the program uses outside its passes
        self.doubts: set[str] = set()
        self.missed: str | None = None  # why the terms are not all there
        self._kept = 0
        self._callers: dict[Replay, str] = {}  # of the first backward through each pass
        self._straight: list[tuple[Term, Term]] = []  # the output and the input of a function that passes on

    def _owner(self, node: Any) -> Replay | None:
        return next((replay for replay in self.replays if replay.holds(node)), None)

    def watch(self, backward: Backward, caller: str) -> None:
        waiting: list[Any] = []
        seen = set()
        for root, seed in zip(backward.roots, backward.seeds, strict=False):
            if isinstance(root, Tensor) and root.grad_fn is not None:
                self._leaves(None, root.grad_fn, root.output_nr, torch.ones_like(root) if seed is None else seed)
                waiting.append(root.grad_fn)
            else:
                self.missed = "backward starts from an edge of the graph"
        while waiting:
            node = waiting.pop()
            if node is None or node in seen or hasattr(node, "variable"):
                continue
            seen.add(node)
            owner, edges = self._owner(node), node.next_functions
            waiting += [earlier for earlier, _ in edges]
            if owner and self._callers.setdefault(owner, caller) != caller:
                self.doubts.add("losses")
            self.trained |= {id(earlier.variable) for earlier, _ in edges if owner and hasattr(earlier, "variable")}
            if owner is None or any(
                earlier is not None and self._owner(earlier) not in (owner, None) for earlier, _ in edges
            ):
                backward.undo.callback(node.register_hook(functools.partial(self._sent, owner, edges)).remove)
            if owner and (kind := own_function(node)):
                self._watch_function(backward, owner, node, kind.__name__)

    def _sent(self, owner: Replay | None, edges: Any, sent: Any, _received: Any) -> None:
        with compat.quiet():
            for (earlier, number), gradient in zip(edges, sent, strict=False):
                if earlier is not None and gradient is not None:
                    self._leaves(owner, earlier, number, gradient)

    def _leaves(self, reader: Replay | None, node: Any, number: int, gradient: Tensor) -> None:
        if hasattr(node, "variable"):
            parameter = self.structure.parameter(node.variable)
            if reader is None and parameter and has_values(gradient):
                self.direct[parameter] = self.direct.get(parameter, 0) + wide(gradient)
            elif reader is None and isinstance(node.variable, nn.Parameter):
                self.missed = "a gathered weight is used outside its module"
        elif (owner := self._owner(node)) not in (None, reader):
            site = owner.tracker.sites.get((node, number))
            if site is None or not has_values(gradient):
                self.missed = f"the loss reads a tensor of the model ({node.name()}) that cannot be found again"
            elif (owner, site) in self.terms:
                self.terms[owner, site].gradient += wide(gradient)
            else:
                self.terms[owner, site] = Term(owner, site, wide(gradient).clone())

    def _watch_function(self, backward: Backward, owner: Replay, node: Any, name: str) -> None:
        before: list[int] = []

        def begin(_received: Any) -> None:
            before[:] = compat.count_collectives(), self.recomputations

        def end(sent: Any, received: Any) -> None:
            if "Checkpoint" in name or self.recomputations != before[1]:
                self.doubts.add("recomputed")
            elif compat.count_collectives() == before[0]:  # what communicates must be exact
                with compat.quiet():
                    self._add_function(owner, node, name, sent, received)

        if compat.sequence_number(node) not in owner.tracker.communicating:
            backward.undo.callback(node.register_prehook(begin).remove)
            backward.undo.callback(node.register_hook(end).remove)

    def _add_function(self, owner: Replay, node: Any, name: str, sent: Any, received: Any) -> None:
        sites = owner.tracker.sites
        found = [
            (sites.get((node, number)), 1, g)
            for number, g in enumerate(received)
            if g is not None and (node, number) in sites
        ]
        for (earlier, number), gradient in zip(node.next_functions, sent, strict=False):
            weight = getattr(earlier, "variable", None)
            if hasattr(weight, "main_grad"):  # it may have added the weight's gradient itself
                if not compat.function_class(node).__module__.startswith("megatron."):  # whose products are exact
                    self.doubts.add("function")
                return
            if gradient is not None and isinstance(weight, nn.Parameter):
                found.append((("weight", id(weight)), -1, gradient))
            elif gradient is not None and earlier is not None and owner.holds(earlier):
                found.append((sites.get((earlier, number)), -1, gradient))
        self._kept += sum(gradient.numel() for _, _, gradient in found)
        if self._kept > MOST_KEPT or not all(site and has_values(gradient) for site, _, gradient in found):
            self.doubts.add("function")
            return
        given = [wide(gradient) for _, sign, gradient in found if sign > 0]
        passes_on = all(_passes_on(wide(gradient), given) for _, sign, gradient in found if sign < 0)
        terms = [Term(owner, site or (), wide(gradient) * sign, name, passes_on) for site, sign, gradient in found]
        self.terms |= {term: term for term in terms}
        if passes_on and len(given) == 1 and len(terms) == 2 and terms[0].gradient.numel() == terms[1].gradient.numel():
            self._straight.append((terms[0], terms[1]))

    def labels(self) -> list[Tensor]:
        """Of a loss that is written by hand: in the first pass, the logits that it would raise, or -1."""
        first = (term.gradient for term in self.terms.values() if term.replay is self.replays[0] and not term.function)
        least = (gradient.min(-1) for gradient in first if gradient.dim() > 1 and gradient.numel())
        return [places.masked_fill(values >= 0, -1) for values, places in least]

    def tracker(self, replay: Replay) -> Tracker:
        return Tracker({term.site for term in self.terms.values() if term.replay is replay}, replay.cuts)

    def straighten(self, bases: dict[Replay, Tracker]) -> None:
        """A quantiser's steps would drown the slope, so the replays get the straight line that its backward assumes."""
        for given, taken in self._straight:
            base = bases[given.replay].values
            x, y = base.get(taken.site), base.get(given.site)
            if x is not None and y is not None and not same(x.reshape(-1), y.reshape(-1)):
                ratio = (-taken.gradient.reshape(-1) / given.gradient.reshape(-1)).nan_to_num_(0, 0, 0)
                given.replay.cuts.lines[given.site] = taken.site, x.reshape(-1), y.reshape(-1), ratio
                self.doubts.add("function")

    def measure(
        self, directions: Directions, bases: dict[Replay, Tracker], weights_changed: Callable[[], None]
    ) -> None:
        """Every rank makes the same number of replays, since a forward may communicate."""
        for term in self.terms.values():
            base = bases[term.replay].values.get(term.site)
            if base is None or base.numel() != term.gradient.numel():
                self.missed = self.missed or "a replayed pass computes other tensors than the first"
        for direction in range(directions.count):
            moved = {p: (p.values.clone(), directions.step(p)) for p, at in directions.of.items() if at == direction}
            sums: dict[Term, list[Any]] = {}
            try:
                for multiple, weights in STENCIL.items():
                    for parameter, (own, step) in moved.items():
                        overwrite(parameter.values, own + multiple * step)
                    weights_changed()
                    for replay in self.replays:
                        again = replay.again(functools.partial(self.tracker, replay))
                        with compat.without_function_modes():
                            self._add(sums, replay, bases[replay], again, weights)
            finally:
                for parameter, (own, _) in moved.items():
                    overwrite(parameter.values, own)
                weights_changed()
            for term, (slope, third, fourth) in sums.items():
                rounding = torch.finfo((base := bases[term.replay].values[term.site]).dtype).eps
                floor = (wide(base).reshape(-1) * term.gradient.reshape(-1)).nan_to_num_(0, 0, 0).norm() * rounding
                if bases[term.replay].finer[term.site] is not None and third.count_nonzero() >= FEWEST_PARTS:
                    floor = 0  # otherwise it counts even where nothing moved: a faint weight's change may round away
                errors = (third.norm(), total(third), fourth.norm(), floor)
                term.slopes.append(float(total(slope)))
                term.errors.append(math.hypot(*map(float, errors)))

    def _add(self, sums: Any, replay: Replay, first: Tracker, again: Tracker, weights: tuple[float, ...]) -> None:
        for term in (term for term in self.terms.values() if term.replay is replay and not self.missed):
            base, now = wide(first.values[term.site]).reshape(-1), again.values.get(term.site)
            if now is None or now.numel() != len(base):
                if term.function is None:
                    self.missed = "the shapes in a pass follow its weights"
                now = torch.full_like(base, math.nan)
            gradient, now = term.gradient.reshape(-1), wide(now).reshape(-1)
            change = torch.where((now == base) | (gradient == 0), 0, (now - base) * gradient)
            if (before := first.finer[term.site]) is not None:
                after = again.finer.get(term.site)
                coarse = nn.functional.pad(change.to(before), (0, BUCKETS - 1))
                change = coarse if after is None else (after - before) * (float(gradient) / BUCKETS)
            sums[term] = [
                part + weight * change for part, weight in zip(sums.get(term, (0, 0, 0)), weights, strict=True)
            ]

    def write(self, directions: Directions) -> None:
        for term in self.terms.values() if not self.missed else ():
            fields: Fields = {"function": term.function, "passes_on": term.passes_on or None}
            self.record.event("term", fields | {"slopes": term.slopes, "errors": term.errors})
        for parameter, gradient in self.direct.items():
            if parameter in directions.of and gradient.shape == parameter.values.shape:
                slopes = [0.0] * directions.count
                slopes[directions.of[parameter]] = float(total(gradient * directions.step(parameter)))
                self.record.event("term", {"slopes": slopes, "direct": True})
            elif parameter in directions.of:
                self.missed = "a sharded weight is used outside its module"
