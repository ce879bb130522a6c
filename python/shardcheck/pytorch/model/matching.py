"""Finds which parts of which parameters an optimizer's tensor stands for, with no help from its framework."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..adapters.base import Part
from ..tensors import local, memory_of

ANCHOR = 8  # values that identify a place
ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
MAX_PADDING = 1024  # zeros between the parameters of a flat buffer


@dataclass
class Span:
    """`count` elements of a part from `first` on, which lie at `offset` in a tensor that an optimizer updates."""

    parameter: Tensor  # a `Part.tensor`
    first: int
    offset: int
    count: int
    guessed: bool = False  # other places hold the same values


def by_memory(tensor: Tensor, candidates: Iterable[Part]) -> list[Span]:
    """For a view of a parameter, or of a buffer that parameters are views of."""
    view = local(tensor)
    spans = []
    for part in candidates:
        values = local(part.read())
        if memory_of(values) != memory_of(view) or values.dtype != view.dtype:
            continue
        begin = max(view.storage_offset(), values.storage_offset())
        end = min(view.storage_offset() + view.numel(), values.storage_offset() + values.numel())
        if begin < end and view.is_contiguous() and values.is_contiguous():
            first, offset = begin - values.storage_offset(), begin - view.storage_offset()
            spans.append(Span(part.tensor, int(first), int(offset), int(end - begin)))
    return spans


class _Candidate:
    def __init__(self, part: Part) -> None:
        self.tensor = part.tensor
        self.axes = part.read().dim()
        self.values = local(part.read()).reshape(-1)
        self.size = len(self.values)
        self.constant = bool((self.values == self.values[0]).all())
        self.head = tuple(self.values[:ANCHOR].tolist())
        self.taken = False

    def equals(self, first: int, copy: Tensor) -> bool:
        own = self.values[first : first + len(copy)]
        if len(own) != len(copy):
            return False
        return all(torch.equal(own[:n], copy[:n].to(own)) for n in (ANCHOR, len(own)))

    def find(self, copy: Tensor) -> int | None:
        """Where `copy` begins, if it begins inside this parameter."""
        head = copy[:ANCHOR].to(self.values)
        places = (self.values == head[0]).nonzero().flatten()
        for shift in range(1, len(head)):
            after = (places + shift).clamp(max=self.size - 1)
            places = places[(self.values[after] == head[shift]) | (places + shift >= self.size)]
        return next((p for p in places[:ANCHOR].tolist() if self.equals(p, copy[: self.size - p])), None)


Layout = list[tuple[_Candidate, int, int, int]]  # each with first, offset and count


def _holds(layout: Layout, copy: Tensor) -> bool:
    """Whether the layout's values are the copy's, and the rest of the copy is padding."""
    covered = sum(count for *_, count in layout)
    if not covered or not all(one.equals(first, copy[at : at + count]) for one, first, at, count in layout):
        return False
    used = sum(int(copy[at : at + count].count_nonzero()) for _, _, at, count in layout)
    return used == int(copy.count_nonzero()) and len(copy) - covered <= MAX_PADDING * len(layout)


def _window(order: list[_Candidate], begin: int, length: int, align: int) -> Layout:
    """A slice of the parameters laid end to end."""
    layout, at = [], 0
    for one in order:
        low, high = max(at, begin), min(at + one.size, begin + length)
        if low < high:
            layout.append((one, low - at, low - begin, high - low))
        at += -(-one.size // align) * align
    return layout


def _chunks(order: list[_Candidate], index: int, count: int) -> Layout:
    """One chunk of each parameter, laid end to end."""
    layout, at = [], 0
    for one in order:
        size = -(-one.size // count)
        if (held := min(size, one.size - index * size)) > 0:
            layout.append((one, index * size, at, held))
        at += size
    return layout


def _shares(rank: int, world: int) -> list[tuple[int, int]]:
    """Which share of how many this rank may hold, the likeliest first. Replicas are usually the outer axis."""
    counts = [count for count in range(world, 0, -1) if world % count == 0]
    return list(dict.fromkeys((index, n) for n in counts for index in (rank // (world // n), rank % n)))


class _Matcher:
    def __init__(self, candidates: list[Part], rank: int, world: int) -> None:
        self.all = [_Candidate(part) for part in candidates if local(part.read()).numel()]
        self.heads = Counter(one.head for one in self.all)  # copied layers start alike
        self.shares = _shares(rank, world)
        self.last = -1  # the candidate matched last

    def _waiting(self) -> list[_Candidate]:
        """Constants look alike, so they go by order: the next after the last match comes first."""
        return [one for one in self.all[self.last + 1 :] + self.all[: self.last + 1] if not one.taken]

    def _orders(self) -> Iterator[list[_Candidate]]:
        """The lists that programs flatten: everything, or the groups with and without weight decay."""
        free = [one for one in self.all if not one.taken]
        for order in (self.all, free, [c for c in self.all if c.axes > 1], [c for c in self.all if c.axes <= 1]):
            yield order
            yield order[::-1]

    def _guesses(self, copy: Tensor) -> Iterator[tuple[tuple[int, int] | None, Layout]]:
        length = len(copy)
        for one in self._waiting():
            if one.size == length and not one.constant:
                yield None, [(one, 0, 0, length)]
        for index, count in self.shares:
            for one in self._waiting():
                layout = _chunks([one], index, count)
                if layout and length in (layout[0][3], -(-one.size // count)):
                    yield (index, count), layout
            for order in self._orders():
                for align in ALIGNMENTS:
                    total = sum(-(-one.size // align) * align for one in order)
                    if total <= length * count < total + MAX_PADDING * count:
                        yield (index, count), _window(order, index * length, length, align)
                if sum(-(-one.size // count) for one in order) == length:
                    yield (index, count), _chunks(order, index, count)

    def _follow(self, copy: Tensor) -> Layout:
        """For any other flat layout: find a parameter that the copy begins in, then each next one by its values."""
        layout: Layout = []
        at = 0
        while at < len(copy):
            rest, waiting = copy[at:], [one for one in self._waiting() if all(one is not e[0] for e in layout)]
            waiting.sort(key=lambda one: (one.constant, (self.all.index(one) - self.last - 1) % len(self.all)))
            found = next(((one, 0) for one in waiting if one.equals(0, rest[: one.size])), None)
            if found is None and not layout:
                inside = ((one, one.find(rest)) for one in waiting if not one.constant)
                found = next(((one, first) for one, first in inside if first is not None), None)
            if found is not None:
                one, first = found
                layout.append((one, first, at, min(one.size - first, len(rest))))
                self.last = self.all.index(one)
                at += layout[-1][3]
            elif zeros := int((rest[:MAX_PADDING].cumsum(0) == 0).cumprod(0).sum()):
                at += zeros
            else:
                return []
        return layout

    def match(self, tensor: Tensor) -> list[Span] | None:
        copy = local(tensor).reshape(-1)
        share, layout = next(((s, found) for s, found in self._guesses(copy) if _holds(found, copy)), (None, []))
        followed = not layout
        layout = layout or self._follow(copy)
        if not layout:
            return None
        telling = any(self._is_unique(one) for one, *_ in layout)
        if telling and (share or layout[0][3] == layout[0][0].size == len(copy)):
            share = share or (0, 1)
            self.shares.sort(key=lambda other: other != share)  # constants are cut as the rest is
        for one, *_ in layout:
            one.taken = True
        self.last = self.all.index(layout[-1][0])
        sure = telling and not followed
        return [Span(one.tensor, first, at, n, not sure and not self._is_unique(one)) for one, first, at, n in layout]

    def _is_unique(self, one: _Candidate) -> bool:
        return not one.constant and self.heads[one.head] == 1


def by_value(groups: list[list[Tensor]], candidates: list[Part], rank: int, world: int) -> dict[int, list[Span]]:
    """For copies, which must still equal the parameters. The result is keyed by each tensor's `id`."""
    found: dict[int, list[Span]] = {}
    matcher = _Matcher(candidates, rank, world)
    for group in groups if matcher.all else ():
        matcher.last = -1
        for tensor in group:
            spans = matcher.match(tensor) if tensor.numel() else []
            if spans is not None:
                found[id(tensor)] = spans
    return found
