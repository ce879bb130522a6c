"""Records which tokens a language model reads while it only infers, and its logits."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...recorder.tokens import DETAILED_TOKENS, NONE, Arguments, Sequences, first_scored, role_of
from ..tensors import PLAIN, has_values, is_continuous, local, returned
from .context import Component, Context, Pass

PADDED_VOCABULARY = 0.1  # a head may have so much more or fewer rows than the embedding
CLOSED = -1e3  # in a mask that is added to scores


@dataclass
class _Reading:
    """The pass that is running."""

    owner: Pass
    arguments: Arguments
    keeps_last: bool
    cache: Any
    own_caches: list[Tensor]  # that its modules hold


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN and has_values(value)


def _by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """With None for a cache that could have been given."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    unused = {p.name: None for p in parameters if p.default is None and role_of(p.name) == "cache"}
    return unused | {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)} | kwargs


def _is_cache(name: str, value: Any) -> bool:
    return "Cache" in type(value).__name__ or (role_of(name) == "cache" and not isinstance(value, (int, str)))


def _contents(cache: Any) -> list[Tensor]:
    held = getattr(cache, "__dict__", cache) if not isinstance(cache, (Tensor, dict)) else cache
    return [t for _, t in returned(held) if _is_plain(t) and t.dim() > 2 and t.is_floating_point() and t.numel()]


def _marks(cache: Any, lines: int) -> list[Any] | None:
    """The last layer's entries depend on all tokens so far. A sum of integers is the same in any order."""
    last = next((tensor for tensor in reversed(_contents(cache)) if len(tensor) == lines), None)
    if last is None:
        return None
    bits = local(last).contiguous().view(torch.int16 if last.element_size() > 1 else torch.int8)
    return [(total, last.shape[1:]) for total in bits.flatten(1).sum(1).tolist()]


def _read_mask(given: Arguments, mask: Tensor) -> None:
    lines, width = len(given.ids), len(given.ids[0])
    if mask.dim() == 2 and len(mask) == lines and (not mask.is_floating_point() or bool((mask >= 0).all())):
        given.padding = (local(mask) != 0).int().tolist()
    elif mask.dim() == 4 and len(mask) in (1, lines) and mask.shape[2] == width and given.cached is not None:
        rows = local(mask)[:, 0].cpu()
        opened = (rows > CLOSED if rows.is_floating_point() else rows != 0).expand(lines, -1, -1)
        own = min(given.cached, opened.shape[2] - width) + torch.arange(width)
        back = own[:, None] - torch.arange(opened.shape[2])
        # A row of padding may be left all open, to keep its softmax finite.
        padding = ~(opened & (back == 0)).any(2) | ((opened & (back < 0)).any(2) & ~opened[:, -1, own])
        if bool(padding[:, -1].all()):
            return  # true may mean closed here
        nearest = torch.where(opened & (back > 0), back, opened.shape[2]).amin(2) % opened.shape[2]
        given.steps_back, given.visible = torch.where(padding, NONE, nearest).tolist(), opened.sum(2).tolist()


def _positions(value: Any, ids: Tensor) -> Tensor | None:
    if type(value) is int or (_is_plain(value) and value.numel() == 1 and ids.shape[1] > 1):
        return (int(value) + torch.arange(ids.shape[1])).expand(ids.shape)
    if not _is_plain(value) or is_continuous(value):
        return None
    if value.numel() == ids.numel():
        return local(value).reshape(ids.shape)
    return local(value).reshape(1, -1).expand(ids.shape) if value.numel() == ids.shape[1] else None


def _arguments(named: dict[str, Any], cache: Any, has_cache: bool) -> Arguments | None:
    """None unless tokens are all the data that there is."""
    data = [t for name, value in named.items() if not role_of(name) and value is not cache for _, t in returned(value)]
    if len(data) != 1 or not _is_plain(data[0]) or data[0].dtype not in (torch.int64, torch.int32):
        return None
    if data[0].dim() not in (1, 2) or not data[0].numel():
        return None
    ids = local(data[0]).reshape(-1, data[0].shape[-1])
    given = Arguments(ids.tolist(), marks=_marks(cache, len(ids)))
    if has_cache and not _contents(cache):
        given.cached = 0
    elif callable(length := getattr(cache, "get_seq_length", None)):
        given.cached = int(length())
    for name, value in sorted(named.items()):  # `position_ids` after `cache_position`
        if role_of(name) == "positions" and (positions := _positions(value, ids)) is not None:
            given.positions = positions.tolist()
        elif role_of(name) == "mask":
            for _, mask in list(returned(value))[:1]:
                if _is_plain(mask):
                    _read_mask(given, mask)
    return given


def _own_caches(module: nn.Module) -> Iterator[Tensor]:
    for part in module.modules():
        for name, value in (*vars(part).items(), *part.named_buffers(recurse=False)):
            if "cache" in name and not any(word in name for word in ("cos", "sin", "rope", "freq")):
                yield from _contents(value) if isinstance(value, (Tensor, list, tuple)) else ()


class Tokens(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sequences = Sequences()
        self._reading: _Reading | None = None
        self._detailed_until = 0

    def before_pass(self, current: Pass, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._reading = None
        trains = self.record.step > 1 or self.progress.passes_before_backward or (current.training and module.training)
        if trains or self.record.sketches():
            return
        named = _by_name(module, args, kwargs)
        caches = [value for name, value in named.items() if _is_cache(name, value)]
        cache = next((value for value in caches if value is not None), None)
        if (given := _arguments(named, cache, bool(caches))) is None:
            return
        keeps_last = any("logits_to_keep" in name and type(value) is int and value for name, value in named.items())
        self._reading = _Reading(current, given, keeps_last, cache, list(_own_caches(module)))
        if "Quant" in type(cache).__name__:
            self.record.event("engine", {"quantised": type(cache).__name__})
        if current.detailed:
            self._detailed_until = self._sequences.count + len(given.ids) * len(given.ids[0]) + DETAILED_TOKENS
        current.reads_tokens = True
        current.detailed |= 0 < self._sequences.count < self._detailed_until

    def cache_types(self, current: Pass) -> set[torch.dtype]:
        """A cache may be made only as the first layer writes to it."""
        reading = self._reading
        if reading is None or reading.owner is not current or reading.owner.cache_seen:
            return set()
        held = reading.own_caches + _contents(reading.cache)
        current.cache_seen = bool(held) or reading.cache is None
        return {tensor.dtype for tensor in held}

    def after_pass(self, current: Pass, result: Any) -> None:
        reading, self._reading = self._reading, None
        if reading is None or reading.owner is not current:
            return
        given = reading.arguments
        scores = self._scores(current, given, result)
        first = None if scores is None else first_scored(len(given.ids[0]), scores.shape[1], reading.keeps_last)
        if scores is None or first is None or (places := self._sequences.add(given)) is None:
            return
        self.record.tensor("tokens", {"pass": current.id, "slot": "places"}, torch.tensor(places))
        self.record.tensor("tokens", {"pass": current.id, "slot": "scores", "first": first}, scores)
        items = result.items() if isinstance(result, dict) else enumerate(result if type(result) is tuple else ())
        made = [item for name, item in items if _is_cache(str(name), item) or type(item) in (tuple, list)]
        for cache in (reading.cache, *made):
            self._sequences.remember(_marks(cache, len(given.ids)) or ())
        for intervention in self.interventions:
            intervention.scores(scores, self._sequences)

    def _scores(self, current: Pass, given: Arguments, result: Any) -> Tensor | None:
        """The first result that is as wide as the vocabulary, by line and column. It shares the result's memory."""
        lines, largest = len(given.ids), max(map(max, given.ids))
        shapes = (parameter.part.tensor.shape for parameter in current.root.all_parameters())
        table = next((shape[0] for shape in shapes if len(shape) == 2 and shape[0] > largest), 0)
        for _, tensor in returned(result):
            if not (_is_plain(tensor) and tensor.is_floating_point() and tensor.dim() in (2, 3)):
                continue
            width = tensor.shape[-1]
            if width > largest and abs(width - table) <= PADDED_VOCABULARY * table:
                if tensor.dim() == 3:
                    return local(tensor) if len(tensor) == lines else None
                return local(tensor).unflatten(0, (lines, -1)) if len(tensor) % lines == 0 else None
        return None
