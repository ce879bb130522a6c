"""Replays a pass with some of its input changed, and measures how far the rest of each module's output moves."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...recorder.record import Fields
from ..tensors import has_values, local, walk
from .record import read
from .replay import Replay
from .tracker import Site, Tracker

NESTING = 5
FEWEST_LABELS = 8
KEPT_FEATURES = 64
PLAIN_LAYERS = ("Embedding", "Linear")  # which old programs call their encoder and decoder
NEXT_TOKEN = 0.95  # of the labels; the last of a row or a document has no next token here

Masks = tuple[Tensor, Tensor]  # of the input: what is changed, and what must not notice


def _next_token_labels(tokens: Tensor, candidates: list[Tensor]) -> Tensor | None:
    """Where the model is trained to predict the token that comes next in `tokens`, if it is."""
    rows, length = tokens.shape
    for labels, width in itertools.product(candidates, (length, length - 1)):
        if labels.numel() == rows * width and not labels.is_floating_point():
            labels = labels.reshape(rows, width)[:, : length - 1].to(tokens.device)
            labelled = labels >= 0
            right = (labels == tokens[:, 1:]) & (labels != tokens[:, :-1])
            telling = labelled & (tokens[:, 1:] != tokens[:, :-1])
            if int(telling.sum()) >= FEWEST_LABELS and int((right & telling).sum()) >= NEXT_TOKEN * int(telling.sum()):
                return torch.cat([labelled, labelled.new_zeros(rows, 1)], 1)
    return None


def _future(labelled: Tensor) -> Masks:
    """From the middle of each row's labels on, so that a prefix which is read both ways stays as it is."""
    before = labelled.cumsum(1) - labelled.long()
    counts = labelled.sum(1, keepdim=True)
    changed = (before > (counts - 1) // 2) & (counts > 0)
    return changed, ~changed & changed.any(1, keepdim=True) & labelled


def _documents(tokens: Tensor, arguments: list[tuple[str, Tensor]]) -> Masks | None:
    """The first document of a packed row, less its ends, which may be what marks it."""
    places = torch.arange(tokens.shape[1], device=tokens.device)
    for path, given in arguments:
        if "position" in path and given.shape == tokens.shape:
            starts = (given[:, :-1] == 0) & (given[:, 1:] == 1)
            ends = [int(row[1:].nonzero()[0]) + 1 if row[0] and row[1:].any() else 0 for row in starts]
        elif "cu_seq" in path and given.dim() == 1 and len(given) > 2 and len(tokens) == 1:
            ends = [int(given[1])]
        else:
            continue
        end = torch.tensor(ends, device=tokens.device)[:, None]
        if bool((end > 2).any()):
            return (places > 0) & (places < end - 1), (places >= end) & (end > 2)
    return None


def _by_place(output: Tensor, shape: torch.Size) -> list[Tensor]:
    """Each way to read `output` as some features for each place of the input."""
    found = [output] if output.shape[: len(shape)] == shape else []
    if output.dim() > 1 and output.transpose(0, 1).shape[: len(shape)] == shape:
        found.append(output.transpose(0, 1))
    if output.dim() < len(shape) + 1 or not output.numel():
        return []
    views = [view.reshape(*shape, -1) for view in found]
    return [
        view[..., :: max(1, view.shape[-1] // KEPT_FEATURES)].float().clone().nan_to_num_(0, 0, 0) for view in views
    ]


class Leaks:
    def __init__(self, replay: Replay, targets: list[Tensor], describe: Callable[[nn.Module], Fields]) -> None:
        self.replay, self.describe = replay, describe
        given = [(path, local(t)) for path, t in walk(replay.arguments, depth=NESTING) if has_values(t) and t.dim()]
        self.masks: dict[str, Masks | None] = dict.fromkeys(("future", "rows", "documents"))
        self.path, self.causal = given[0][0] if given else "", False
        for path, tokens in given:
            if tokens.dim() == 2 and tokens.shape[1] > 2 and not tokens.is_floating_point():
                labelled = _next_token_labels(tokens, targets + [tensor for _, tensor in given])
                if labelled is not None:
                    self.path, self.causal = path, True
                    self.masks |= {"future": _future(labelled), "documents": _documents(tokens, given)}
                    break
        if given and len(rows := dict(given)[self.path]) > 1:
            middle = torch.arange(len(rows), device=rows.device) == (len(rows) - 1) // 2  # a leak may go one way
            self.masks["rows"] = middle, ~middle
        self._bases: dict[tuple[Site, int], list[Tensor]] = {}

    def keep(self, call: Site, output: Tensor) -> None:
        for shape in {masks[0].shape for masks in self.masks.values() if masks}:
            self._bases[call, len(shape)] = _by_place(local(output), shape)

    def _change(self, changed: Tensor, arguments: Any) -> None:
        values = local(dict(walk(arguments, depth=NESTING))[self.path])
        if changed.dim() == 1 and not self.causal:
            values[changed] = values[-1].clone()
            return
        kinds, counts = values.unique(return_counts=True)
        one, other = kinds[counts.argsort(stable=True)[:2]].repeat(2)[:2]  # rare ones, which are no padding
        values[changed] = torch.where(values[changed] == one, other, one)

    def measure(self, kind: str) -> Fields:
        """Every rank replays, even with nothing to change."""
        masks, calls = self.masks[kind], []
        if masks and not bool(masks[1].any()):
            masks = None
        places = [mask.flatten().nonzero()[:, 0] for mask in masks or ()]  # found once, since that waits for a GPU

        def tracker() -> Tracker:
            following = Tracker(cuts=self.replay.cuts)
            if masks:
                following.on_output = lambda call, module, output: calls.append(
                    self._moved(masks, places, call, module, output)
                )
            return following

        followed = self.replay.again(tracker, functools.partial(self._change, masks[0]) if masks else None)
        fields: Fields = {"kind": kind, "causal": self.causal, "communicates": followed.communicates}
        read([option for options in calls for option in options])
        found = [min(options, key=lambda option: option["leak"]) for options in calls if options]
        if not found:
            return fields
        last = next((one for one in reversed(found) if one["changed"] > 0), found[-1])
        fields["reached"] = [one["module"] for one in found if one["changed"] > 0 and one["class"] not in PLAIN_LAYERS]
        return fields | {"last": last, "moved": [one for one in found if one["leak"] > 0]}

    def _moved(self, masks: Masks, places: list[Tensor], call: Site, module: nn.Module, output: Tensor) -> list[Fields]:
        """For each way to read the output."""
        changed, watched = masks
        options = []
        for base, now in zip(
            self._bases.get((call, changed.dim()), ()), _by_place(local(output), changed.shape), strict=False
        ):
            if base.shape == now.shape:
                moves = ((now - base).norm(dim=-1) / base.norm(dim=-1).mean().clamp(min=1e-30)).to(changed.device)
                by_row = (moves * watched).reshape(len(moves), -1).amax(1)
                least = by_row.masked_fill(~watched.reshape(len(moves), -1).any(1), math.inf).min()
                sizes = {"leak": by_row.max(), "least": least, "changed": moves.take(places[0]).mean()}
                options.append(sizes | {"typical": moves.take(places[1]).median()} | self.describe(module))
        return options
