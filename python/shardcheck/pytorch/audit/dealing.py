"""Deals rows again. Step 3 leaves the weights as they are, and step 4 begins with a batch made of its rows.

That batch has rows from several micro-batches, most of them in another place. Each is followed to the model's last
output, and to the gradient that comes back there. What was not dealt with its row, or was drawn anew, shows as a
row that changed in its own place too, so it is never taken for a fault.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import compat, patches
from ..compat import Function
from ..model.structure import Node
from ..observe.context import Backward, Context, Frame, Intervention, Pass, Update, guarded
from ..observe.randomness import DROPOUTS
from ..tensors import has_values, local, memory_of, same
from . import updates
from .record import AuditRecord, caller, describe, gap, key, sums, wide

SOURCE_STEP, DEALT_STEP = 3, 4
HELD = 2.0**24  # times slower. Some optimizers divide by their rate
MOST_ROWS, MOST_SOURCES = 8, 4
KEPT_FEATURES = 128


@dataclass(eq=False)
class Part:
    """A micro-batch. Its tensors and calls are filed under their name, and which of that name they are."""

    root: Node
    caller: str
    rows: int = 0
    data: dict[Any, Tensor] = field(default_factory=dict)
    outputs: dict[Any, Tensor] = field(default_factory=dict)  # a sample of each call's first rows
    counts: Counter[Any] = field(default_factory=Counter)
    hook: RemovableHandle | None = None  # on the last output so far
    gradient: dict[str, Any] = field(default_factory=dict)  # what came back there

    def next(self, name: Any) -> tuple[Any, int]:
        self.counts[name] += 1
        return name, self.counts[name]

    def by_row(self, values: Tensor) -> Tensor | None:
        """Labels and logits may have been flattened."""
        fits = self.rows and values.numel() and values.dim() and len(values) % self.rows == 0
        return values.reshape(self.rows, -1) if fits else None


def _places(rows: int, sources: int) -> list[tuple[int, int]]:
    """The source and the row for each of the first places. The first row stays, as a control."""
    count = min(rows, MOST_ROWS)
    if sources == 1:  # the rest keep their own, since the clip is tested on two different gradients
        return [(0, 0), *((0, place + 1) for place in range(1, (count + 1) // 2))]
    return [(place % sources, place and place % (count - 1) + 1) for place in range(count)]


class Dealing(Intervention):
    record: AuditRecord

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sources: list[Part] = []
        self._places: list[tuple[Part, int]] = []  # in the dealt part
        self._part: Part | None = None
        self._dealt: Part | None = None
        self._entering: list[tuple[str, Tensor]] = []
        self._backwards = 0
        self.record.on_batch = self._on_batch
        patches.connect(dropout=functools.partial(self._dropout, patches.handler("dropout")))

    def _dropout(self, observed: Function, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        """A mask stays in its place when a row moves."""
        if not self.record.is_open or self.record.step + self.record.stepped < SOURCE_STEP:
            return observed(name, original, *args, **kwargs)
        args, kwargs = patches.with_argument(args, kwargs, *DROPOUTS[name][0][:2], 0.0)
        result = original(*args, **kwargs)
        return result.clone() if args and result is args[0] else result  # the program may write to it

    def before_update(self, update: Update) -> None:
        if self.record.step == SOURCE_STEP:  # on every rank, whether it has rows or not
            updates.slow_down(update, HELD)

    def before_backward(self, backward: Backward) -> None:
        self._part, self._backwards = None, self._backwards + 1

    def _on_batch(self, phase: str, slot: str, tensor: Tensor) -> None:
        if phase == "input":
            self._entering.append((slot, tensor))
        elif self._part:
            self._take(self._part, slot, tensor)

    def batch(self, current: Pass, data: list[tuple[str, Tensor]], at_entry: bool) -> None:
        entering, self._entering = self._entering, []
        if self.record.step < SOURCE_STEP or not current.training:
            return
        if self._part is None or self._part.root is current.root:
            self._part = Part(current.root, caller(), len(entering[0][1]) if entering else 0)
            if self.record.step == SOURCE_STEP:
                self._sources[MOST_SOURCES - 1 :] = [self._part]  # the last is often a case of its own
            elif self._dealt or not self._choose(self._part, data):
                self._part = None
            elif not current.fresh:  # an earlier stage has dealt its input, perhaps in another way
                self.record.event("dealt", {"stayed": True})
        held = (one for p in self.structure.parameters for one in (p.part.read(), self.structure.gradient(p)))
        weights = {memory_of(one) for one in held if one is not None and has_values(one)} if self._part else set()
        for slot, tensor in entering:
            if self._part and memory_of(tensor) not in weights:  # a variable may hold those by chance
                self._take(self._part, slot, tensor)

    def _choose(self, part: Part, arguments: list[tuple[str, Tensor]]) -> bool:
        """Takes the sources that were called in the same way. An argument has rows, or is the same in all."""

        def fits(source: Part) -> bool:
            pairs = [(source.data.get((slot, 1)), tensor) for slot, tensor in arguments]
            return (source.root, source.caller) == (part.root, part.caller) and all(
                kept is not None and kept.shape == own.shape and (len(own) % max(part.rows, 1) == 0 or same(kept, own))
                for kept, own in pairs
            )

        self._dealt, sources = part, [source for source in self._sources if source.gradient and fits(source)]
        part.rows = part.rows or (sources[0].rows if sources else 0)
        if not sources or part.rows < (2 if len(sources) > 1 else 3):
            reason = "a micro-batch has too few of them" if sources else "the batches differ in shape, or have no rows"
            self.record.event("dealt", {"missed": reason})
            return False
        sources[max(1, part.rows - 2) : -1] = []  # the first gives two rows, where there is room
        self._places = [(sources[source], row) for source, row in _places(part.rows, len(sources))]
        return True

    def _take(self, part: Part, slot: str, tensor: Tensor) -> None:
        name = part.next(slot)
        if type(tensor) is not Tensor or tensor.is_sparse or tensor.is_complex():
            return
        if part is not self._dealt:
            part.data[name] = local(tensor).clone()
            return
        kept = [source.data.get(name) for source, _ in self._places]
        rows = part.by_row(local(tensor).clone(memory_format=torch.contiguous_format))
        if rows is None or any(one is None or one.shape != tensor.shape for one in kept):
            return
        if all(same(one, tensor) for one in kept):  # it may be no data at all, such as a mask
            self.record.event("dealt", {"stayed": bool((rows != rows[0]).any()) or None})
            return
        for place, (source, row) in enumerate(self._places):
            rows[place] = source.data[name].reshape(part.rows, -1)[row]
        tensor.data = rows.view(tensor.shape)  # its own memory may be a file's
        self.record.event("dealt", {"slot": key(name)})

    def output(self, frame: Frame, output: Tensor) -> None:
        part = self._part
        if part is None or frame.again or frame.node is None or not output.requires_grad or not output.dim():
            return
        with compat.without_function_modes():
            part.rows = part.rows or len(local(output))
            if (rows := part.by_row(local(output))) is None:
                return
            call, step = part.next(frame.node), max(1, rows.shape[1] // KEPT_FEATURES) | 1
            part.outputs[call] = wide(rows[:MOST_ROWS, ::step]).nan_to_num(0, 0, 0)
            if part is self._dealt:
                self._compare(call, part.outputs[call])
        if part.hook:
            part.hook.remove()
        part.hook = output.register_hook(functools.partial(self._arrived, part, call))

    def _compare(self, call: Any, now: Tensor) -> None:
        """Only rows of the first source: a model may carry something from one micro-batch to the next."""
        first = self._places[0][0]
        moves = [(place, row) for place, (source, row) in enumerate(self._places) if source is first and place != row]
        if moves and (then := first.outputs.get(call)) is not None and then.shape == now.shape:
            moved, own, left = (
                torch.stack(rows) for rows in zip(*((now[p], then[r], then[p]) for p, r in moves), strict=True)
            )
            gaps = {"kept": gap(now[0], then[0]), "moved": gap(moved, own), "changed": gap(moved, left)}
            gaps["typical"] = (moved - own).abs().median() / own.abs().mean().clamp(min=1e-30)
            self.record.measured("dealt_call", gaps | describe(call[0], call[0].module))

    @guarded
    def _arrived(self, part: Part, call: Any, gradient: Tensor | None) -> None:
        if gradient is None or not has_values(gradient) or (rows := part.by_row(local(gradient))) is None:
            return
        part.gradient = {"call": call, "backward": self._backwards, "labels": rows.count_nonzero()}
        part.gradient["sums"] = [sums(row) for row in rows[:MOST_ROWS]]
        for place, (source, row) in enumerate(self._places if part is self._dealt else ()):
            then = source.gradient
            if then["call"] == call:
                fields = {"backward": then["backward"], "labels": then["labels"], "before": then["sums"][row]}
                self.record.measured("dealt_row", fields | {"sums": part.gradient["sums"][place]})
