"""Keeps what a pass began with, and runs it again: the same arguments, buffers and random numbers."""

import contextlib
import copy
import dataclasses
import functools
import random
import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..model import naming
from ..model.structure import Parameter
from ..tensors import has_values, local, overwrite, returned, sample
from .record import gap, wide
from .tracker import Cuts, Site, Tracker

SAMPLED = 4096
DEVICES = ("cpu", "cuda", *["mps"] * hasattr(torch, "get_autocast_dtype"))  # weights may rest on one and run on another
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def rebuilt(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`value` with other tensors, in containers of its own."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [rebuilt(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "__match_args__") else type(value)(items)
    if isinstance(value, MutableMapping):
        other = copy.copy(value)
        for name in value:
            other[name] = rebuilt(value[name], change)
        return other
    if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"):
        other = copy.copy(value)
        vars(other).update(rebuilt(vars(value), change))
        return other
    return value


def _fresh(arguments: Arguments) -> Arguments:
    """Copies that the pass may change in place. Those with a gradient are older than any of its operations."""
    made: dict[int, Tensor] = {}

    def fresh(tensor: Tensor) -> Tensor:
        if id(tensor) not in made and has_values(tensor) and not isinstance(tensor, nn.Parameter):
            made[id(tensor)] = tensor.detach().requires_grad_(tensor.requires_grad).clone()
        return made.get(id(tensor), tensor)

    return rebuilt(arguments, fresh)  # type: ignore[no-any-return]


def _generators(modules: list[nn.Module]) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    yield torch.get_rng_state, torch.default_generator.set_state
    yield random.getstate, random.setstate
    numpy = sys.modules.get("numpy.random")
    if numpy:
        yield numpy.get_state, numpy.set_state
    held = [value for module in modules for value in vars(module).values()]
    if torch.cuda.is_initialized():
        held.append(torch.cuda.default_generators[torch.cuda.current_device()])
        if megatron := sys.modules.get("megatron.core.tensor_parallel.random"):
            yield megatron.get_cuda_rng_tracker().get_states, megatron.get_cuda_rng_tracker().set_states
    for value in held:
        if type(value) is torch.Generator or (numpy and type(value) is numpy.RandomState):
            yield value.get_state, value.set_state
        elif type(value) is random.Random:
            yield value.getstate, value.setstate
        elif numpy and type(value) is numpy.Generator:
            bits = value.bit_generator
            yield functools.partial(getattr, bits, "state"), functools.partial(setattr, bits, "state")


def _stands_for_a_weight(value: Any) -> bool:
    try:
        return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and not value.is_leaf)
    except RuntimeError:  # a view whose base has changed since, as those of FSDP's flat weight
        return True


def _attributes(module: nn.Module) -> dict[str, tuple[Any, list[Any] | None]]:
    """Modes, counters, carried state, lists of auxiliary losses, and the `forward` that Lightning swaps in for a call.
    Private names and views of weights are a framework's own business."""
    return {
        name: (value, value.copy() if type(value) is list else None)
        for name, value in vars(module).items()
        if (not name.startswith("_") or type(value) is str) and not _stands_for_a_weight(value)
    }


class State:
    """All that a pass may read and change, besides the weights that are trained."""

    def __init__(self, root: nn.Module, teacher: list[Parameter]) -> None:
        self._weights = [(weight, weight.values.clone()) for weight in teacher]
        modules = naming.descendants(root)
        self._generators = [(put, copy.copy(get())) for get, put in _generators(modules)]
        if torch.cuda.is_initialized():  # cuDNN's RNNs keep a stream for dropout, and seed it anew after each of these
            torch.cuda.set_rng_state(torch.cuda.get_rng_state())
        self._attributes = [(module, _attributes(module)) for module in modules]
        self._buffers = [
            (compat.own_buffers(module), name, buffer, local(buffer).clone())
            for module in modules
            for name, buffer in compat.own_buffers(module).items()
            if buffer is not None and has_values(buffer)
        ]

    def restore(self) -> None:
        for weight, values in self._weights:
            overwrite(weight.values, values)
        for put, state in self._generators:
            put(copy.copy(state))
        for module, attributes in self._attributes:
            for name, (value, items) in attributes.items():
                if items is not None:
                    value[:] = items
                if name in vars(module):
                    vars(module)[name] = value
        for buffers, name, buffer, values in self._buffers:
            if has_values(buffer) and local(buffer).shape == values.shape:
                buffers[name] = buffer
                overwrite(buffer, values)


class Replay:
    """One pass of the program's."""

    running: Tracker | None = None  # of the pass that is being followed

    def __init__(self, identifier: int, root: nn.Module, arguments: Arguments, state: State, compiled: bool) -> None:
        self.id, self.root, self.compiled = identifier, root, compiled
        self.arguments, self._state = _fresh(arguments), state
        self._autocast = [(device, dtype) for device in DEVICES if (dtype := compat.autocast_type(device))]
        self.outputs: dict[Site, tuple[nn.Module, Tensor]] = {}  # a sample of each call's, in the order of returning
        self.tracker = Tracker()  # of the program's own run
        self.tracker.on_output = self._keep
        self.end = 0  # autograd's counter when that returned
        self.cuts = Cuts()

    def _keep(self, call: Site, module: nn.Module, output: Tensor) -> None:
        self.outputs[call] = module, wide(sample(output, SAMPLED))

    def first_run(self, run: Callable[[], Any]) -> Any:
        result = self._follow(
            self.tracker, run if self.compiled else lambda: self.tracker.call(run, self.root), self.compiled
        )
        self.end = compat.next_sequence_number()
        return result

    def holds(self, node: Any) -> bool:
        return bool(self.tracker.first <= compat.sequence_number(node) < self.end)

    def again(self, tracker: Callable[[], Tracker], change: Callable[[Any], None] | None = None) -> Tracker:
        """`change` may edit the arguments in place."""
        with compat.without_function_modes():
            self._state.restore()
        with torch.enable_grad(), contextlib.ExitStack() as casts:
            for device, dtype in self._autocast:
                casts.enter_context(torch.autocast(device, dtype))
            args, kwargs = arguments = _fresh(self.arguments)
            if change:
                change(arguments)
            following = tracker()
            self._follow(following, lambda: self.root(*args, **kwargs), compiled=False)
        following.sites.clear()  # and with them the graph
        return following

    def _follow(self, tracker: Tracker, run: Callable[[], Any], compiled: bool) -> Any:
        Replay.running = None if compiled else tracker
        try:
            with contextlib.nullcontext() if compiled else tracker:
                result = run()
        finally:
            Replay.running = None
        tracker.note_collectives()
        if compiled:
            tracker.call(lambda: result, self.root)
        for path, tensor in returned(result):
            tracker.see(tensor, ("result", path))
        return result

    def difference(self, call: Site, output: Tensor) -> Tensor | float:
        """Of a replayed call's output from the first, for its size."""
        first, now = self.outputs[call][1], wide(sample(output, SAMPLED))
        if first.shape != now.shape:
            return 1
        differs = ((first != now) & ~(first.isnan() & now.isnan())).any()
        error = gap(now.nan_to_num(0, 0, 0), first.nan_to_num(0, 0, 0)).clamp(max=1)
        return torch.where(error > 0, error, differs)
