"""Gives the parameters of a steered run their starting values: pinned to the reference's, then stirred."""

from collections.abc import Iterator
from typing import Any

import torch

from .. import compat
from ..model.structure import Parameter
from ..observe.context import Backward, Intervention
from ..tensors import fingerprint, has_values, local, overwrite


def _leaf_readers(roots: list[Any]) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each node behind `roots` that reads a leaf, with that leaf."""
    seen, waiting = set(), [getattr(root, "grad_fn", None) for root in roots]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
            yield from ((node, earlier.variable) for earlier, _ in node.next_functions if hasattr(earlier, "variable"))


class StartingWeights(Intervention):
    def opened(self) -> None:
        for adapter in self.adapters:
            adapter.begin_steering()

    def start(self, parameters: list[Parameter]) -> None:
        self.record.call("place", True)
        for parameter in (parameter for parameter in parameters if parameter.readable):
            values = parameter.values
            if values.is_floating_point() and self.record.start(parameter.id, 0, values, parameter.started):
                parameter.stirred, parameter.stirred_at = True, compat.next_sequence_number()
                parameter.fingerprint = fingerprint(values)
        self._start_copies()
        for adapter in self.adapters:
            adapter.weights_changed()
        torch.clear_autocast_cache()

    def start_late(self, parameters: list[Parameter]) -> None:
        if parameters:
            self.record.call("place", True)
        self._start_copies()

    def _start_copies(self) -> None:
        """Give the master copies the starting values that their parameters got."""
        for tensor, runs in self.masters.mapped.values() if self.record.step == 1 else ():
            waiting = [run for run in runs if run.copied and run.parameter.stirred]
            if waiting and has_values(tensor):
                values = local(tensor).contiguous()
                for run in (run for run in waiting if not run.agrees(values)):
                    self.record.start(run.parameter.id, run.first, run.of(values), run.parameter.started)
                overwrite(tensor, values)

    def before_backward(self, backward: Backward) -> None:
        """A program may compute with a parameter before its first pass, and so with the values that it had before."""
        if self.record.step > 1 or not any(parameter.stirred for parameter in self.structure.parameters):
            return
        for node, leaf in _leaf_readers(backward.roots):
            parameter = self.structure.parameter(leaf)
            if parameter and parameter.stirred and compat.sequence_number(node) < parameter.stirred_at:
                self.record.doubt("start_read_early", [parameter.id], stir=not self.record.plan.pins)
