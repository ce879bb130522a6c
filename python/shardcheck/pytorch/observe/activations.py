"""Records activations, and their gradients through hooks that leave the autograd graph as it is."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...recorder.record import Fields
from .. import compat, placements
from ..tensors import has_values, is_continuous, returned, same, sample, walk
from .context import Call, Component, Context, Edge, Frame, Pass, guarded

RESHAPES = ("ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0")
MOST_RESULTS = 1024
# The commonest line, ready made.
_OUTPUT = b'{"phase":"forward","pass":%d,"module":%d,"call":%d,"role":"out"}'


@dataclass(eq=False)
class _Share:
    """A module's share of its input's gradient: the sum of what its own operations send there."""

    fields: Fields
    consumers: int
    arrived: int = 0
    total: Tensor | None = None
    ranks: list[int] | None = None


def _consumers(edge: Edge, result: Any, since: int) -> list[tuple[Any, list[int]]]:
    """The operations behind `result` that read the edge, each with the slots in which it does."""
    source, position = edge
    waiting: list[Any] = [tensor.grad_fn for _, tensor in walk(result)]
    seen, consumers = set(), []
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or compat.sequence_number(node) < since:
            continue
        seen.add(node)
        slots = []
        for slot, (earlier, output) in enumerate(node.next_functions):
            if (earlier is source and output == position) or getattr(earlier, "variable", None) is source:
                slots.append(slot)
            else:
                waiting.append(earlier)
        if slots:
            consumers.append((node, slots))
    return consumers


class Activations(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._shares: dict[_Share, None] = {}  # those that have arrived in part

    def input(self, frame: Frame, call: Call, given: Tensor) -> None:
        routine = self.progress.routine
        if not frame.again and call.owner.detailed:
            if not self.record.sketches(call.node.id):
                self.record.summand("forward", call.fields("in"), given)
            if call.owner.training and (routine.recomputes or not routine.begun):
                call.input_sample = sample(given)
        if not self.record.sketches(call.node.id) and given.requires_grad and torch.is_grad_enabled():
            frame.edge = (given, 0) if given.grad_fn is None else (given.grad_fn, given.output_nr)

    def output(self, frame: Frame, call: Call, output: Tensor, result: Any) -> None:
        sketched, routine = self.record.sketches(call.node.id), self.progress.routine
        if not frame.again:
            if type(output) is Tensor:
                self.record.encoded_tensor(_OUTPUT % (call.owner.id, call.node.id, call.number), output)
            else:
                self.record.summand("forward", call.fields("out"), output)
            sampled = call.owner.training and not sketched  # comparing waits for a GPU
            call.output_sample = sample(output) if sampled else None
        elif not call.recomputed:
            call.recomputed = True
            if not same(call.output_sample, sample(output)):
                self.record.summand("recompute", call.fields("out"), output)
        # Gradients reach the first outputs or the recomputed ones, by the kind of checkpoint.
        if not (sketched and routine.begun) or call.node.id in routine.first_in_backward:
            self._watch_output(call.fields("out"), output, frame.sequence)
        if frame.edge is not None:  # a view in the input's place would change the order of the program's sums
            consumers = _consumers(frame.edge, result, frame.sequence)
            share = _Share(call.fields("in"), len(consumers))
            for node, slots in consumers:
                node.register_hook(functools.partial(self._input_gradient, share, slots))

    def results(self, current: Pass, result: Any) -> None:
        """All that a model returns, until a backward shows that the program trains."""
        if self.record.step > 1 or self.progress.passes_before_backward or self.record.sketches():
            return
        if isinstance(result, Tensor) and is_continuous(result):
            return  # `output` has it
        for count, (slot, tensor) in enumerate(returned(result)):
            if count == MOST_RESULTS:
                self.record.note(f"only the first {MOST_RESULTS} tensors that a model returns were recorded")
                break
            fields = {"pass": current.id, "module": self.structure.identify(current.root), "slot": slot}
            self.record.summand("output", fields, tensor)

    def _watch_output(self, fields: Fields, output: Tensor, since: int) -> None:
        node: Any = output.grad_fn
        if node is None:
            return
        # An in-place edit of a view drops its hooks, but not those of the tensor that it only reshapes.
        base: Any = compat.base_of(output) if type(output) is Tensor else None
        reshaped = base is not None and node.name() in RESHAPES and node.next_functions[0][0] is base.grad_fn
        if reshaped and base.grad_fn is not None and compat.sequence_number(base.grad_fn) >= since:
            base.register_hook(functools.partial(self._output_gradient, fields, output.shape))
        else:
            output.register_hook(functools.partial(self._output_gradient, fields, None))

    @guarded
    def _output_gradient(self, fields: Fields, shape: torch.Size | None, gradient: Tensor | None) -> None:
        if gradient is None or self.progress.backward is None or self.record.closing:
            return
        sketched_passes = self.progress.accumulation.sketched_passes
        if self.record.sketches() and fields["pass"] not in sketched_passes:
            self.progress.routine.first_in_backward.add(fields["module"])
            if gradient.numel() > 1:
                sketched_passes.add(fields["pass"])
        elif self.record.sketches(fields["module"]):
            return
        self.record.summand("backward", fields, gradient if shape is None else gradient.detach().reshape(shape))

    @guarded
    def _input_gradient(self, share: _Share, slots: list[int], sent: Any, _received: Any) -> None:
        if self.progress.backward is None or self.record.closing:
            return
        for gradient in (sent[slot] for slot in slots):
            if gradient is None or not has_values(gradient):
                continue
            values, ranks = placements.summand(gradient)
            if share.total is None:
                share.total, share.ranks = values.clone(), ranks
            elif ranks == share.ranks and values.shape == share.total.shape:
                share.total += values
            else:  # DTensors placed in different ways, which only a collective could add
                share.consumers = -1
        share.arrived += 1
        self._shares[share] = None
        if share.arrived == share.consumers:
            self._flush(share)

    def after_backward(self) -> None:
        for share in list(self._shares):
            self._flush(share)

    def _flush(self, share: _Share) -> None:
        if share.total is not None and share.consumers > 0:
            self.record.tensor("backward", share.fields | {"partial": share.ranks}, share.total)
        share.total, share.arrived = None, 0
        del self._shares[share]
