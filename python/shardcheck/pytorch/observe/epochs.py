"""Follows the program's epochs: their number, their order of samples, and the step at which the first one ends.

An epoch is one iteration of the `DataLoader` that gave the latest batch before a training pass. Running out does not
mark its end, since trainers fetch ahead or stop one call short. Without a loader, a loop variable called `epoch` does.
"""

from __future__ import annotations

import contextlib
import math
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from torch.utils import data

from ...inject import signs, stopping
from .. import compat, patches
from ..compat import Function
from ..record import rank_and_world
from .batches import user_frames
from .context import Component, Context

COUNTER = re.compile(r"(cur_|current_|i_)?(epoch|ep)(_?(i|id|idx|index|no|num|number))?")
RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
ORDER_LENGTH = 32
SAMPLER_NESTING = 4


@dataclass(eq=False)
class _Iteration:
    dataset: int  # its identity
    samples: int | None
    batches: int | None
    shuffles: bool
    taken: int = 0
    order: list[int] = field(default_factory=list)  # the first samples' indices
    ran_out: bool = False

    def follows(self, other: _Iteration) -> bool:
        """As its next epoch. An evaluation may come between the fetch of a batch and its pass, but has run out by then.
        So has an epoch of a single step."""
        if self.ran_out:
            return other.ran_out and (self.dataset, self.batches) == (other.dataset, other.batches)
        return other.ran_out or self.dataset == other.dataset


def _length(thing: Any) -> int | None:
    with contextlib.suppress(Exception):  # it is the program's code, which the program may never call
        return len(thing)
    return None


def _shuffles(sampler: Any, depth: int = SAMPLER_NESTING) -> bool:
    """Whether it, or one that it wraps, says so."""
    held = getattr(sampler, "__dict__", {})
    if isinstance(sampler, RANDOM_SAMPLERS) or held.get("shuffle") is True:
        return True
    return depth > 0 and any(_shuffles(held[name], depth - 1) for name in ("sampler", "batch_sampler") if name in held)


def _counters() -> Iterator[int]:
    for frame in user_frames():
        named = (value for name, value in list(frame.f_locals.items()) if COUNTER.fullmatch(str(name)))
        yield from (value for value in named if type(value) is int)


class Epochs(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._iterations: weakref.WeakKeyDictionary[Any, _Iteration] = weakref.WeakKeyDictionary()
        self._latest: _Iteration | None = None
        self._current: _Iteration | None = None
        self._before: _Iteration | None = None
        self._counter: int | None = None
        self._number, self._began_at = 0, 1  # of the current epoch, and the step in which it began
        self._step = 0  # of the last training pass
        self._taken_at_first = 0
        self._written: Any = None
        self.fetching = False
        if not self.record.plan.watch_replicas:
            patches.connect(next_batch=self._next_batch, next_indices=self._next_indices, rewind=self._rewind)

    def _iteration(self, iterator: Any) -> _Iteration:
        if iterator not in self._iterations:
            dataset, sampler = compat.source_of_batches(iterator)
            may_ask = self.record.plan.steer or self.record.plan.from_step < 0  # a sampler's `len` may shuffle
            sized = may_ask and not isinstance(dataset, data.IterableDataset)
            sizes = (_length(dataset), _length(sampler)) if sized else (None, None)
            self._iterations[iterator] = _Iteration(id(dataset), *sizes, _shuffles(sampler))
        return self._iterations[iterator]

    def _next_batch(self, original: Function, iterator: Any) -> Any:
        if self.record.is_over:
            return original(iterator)
        iteration, self.fetching = self._iteration(iterator), True
        try:
            batch = original(iterator)
        except StopIteration:
            iteration.ran_out = True
            raise
        finally:
            self.fetching = False
        self._latest, iteration.taken = iteration, compat.batches_given(iterator)
        iteration.ran_out = iteration.taken == iteration.batches
        return batch

    def _next_indices(self, original: Function, iterator: Any) -> Any:
        indices = original(iterator)
        if not self.record.is_over and len(order := self._iteration(iterator).order) < ORDER_LENGTH:
            listed = indices[:ORDER_LENGTH] if type(indices) in (list, tuple) else [indices]
            order += [int(index) for index in listed if isinstance(index, Integral)]
        return indices

    def _rewind(self, original: Function, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        self._iterations.pop(iterator, None)
        return original(iterator, *args, **kwargs)

    def before_pass(self, step: int) -> None:
        """For a training pass. `step` is the program's own."""
        latest, current, new_step = self._latest, self._current, step > self._step
        if latest is not None and latest is not current:
            if current is None:
                self._current, self._number, self._taken_at_first = latest, 1, latest.taken
            elif latest.follows(current):
                self._before, self._current = current, latest
                self._next_epoch(step, new_step)
        elif latest is None and new_step and (counter := next(_counters(), None)) is not None:
            if self._counter is not None and counter != self._counter:
                self._next_epoch(step, new_step)
            self._counter, self._number = counter, max(self._number, 1)
        self._step = step

    def _next_epoch(self, step: int, new_step: bool) -> None:
        if step > 1:  # else the program only tried a batch out
            self._number, self._began_at = self._number + 1, step + (not new_step)

    def write(self) -> None:
        current, before = self._current, self._before if self._number > 1 else None
        state = self.record.step, self._number, current and (len(current.order), current.ran_out)
        if self._number and state != self._written:
            self._written = state
            fields: dict[str, Any] = {"number": self._number}
            if current is not None:
                fields |= {"samples": current.samples, "shuffles": current.shuffles or None}
                fields |= {"ran_out": current.ran_out or None}
                fields |= {"order": current.order, "before": before.order} if before else {}
            self.record.event("epoch", fields)

    def _last_step(self, lead: int) -> int | None:
        """That of the first epoch, or a forecast of it from the batches that each step has taken."""
        current, step = self._current, self._step
        if self._number > 1:
            return self._began_at - 1
        if current is None or current.batches is None:
            return None
        if step == 1:
            return 1 if current.batches <= lead else None
        taken = current.taken - self._taken_at_first
        forecast = math.ceil(current.batches * (step - 1) / taken) if taken else None
        return step + lead - 1 if forecast and current.ran_out else forecast

    def first_step_near_end(self, whole: bool) -> int | None:
        """For `--from-step epoch-end`: the step to record first, once that is near. Ranks that load nothing learn it
        from the others. `whole`: nothing of this step has run yet."""
        lead = (self.record.plan.steps + 1) // 2
        last, step = self._last_step(lead), self._step
        if last is not None and last - lead <= step:
            signs.leave("epoch", str(max(last + 1 - lead, min(step, last) if self._number == 1 else 1, 1)))
        told = signs.read("epoch")
        if not told:
            if step > 1 and not self._number and rank_and_world()[0] == 0:
                self._give_up("no-epochs")
            return None
        if int(told) < step or (int(told) == step and not whole and self.record.plan.steer):
            self._give_up("epoch-missed")
        return int(told)

    def _give_up(self, sign: str) -> None:
        signs.leave(sign)
        self.record.abandon()
        if self.record.plan.stop:
            stopping.stop()
