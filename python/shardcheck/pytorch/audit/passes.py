"""Keeps the passes of the probed step as the program runs them, and replays them out of its sight."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...recorder.record import Fields
from .. import compat, patches
from ..compat import Function
from ..model import masters, naming
from ..model.structure import Parameter
from ..observe.context import Component, Context, guarded, stack
from ..tensors import first_floating, has_values, walk
from .leaks import Leaks
from .record import PROBED_STEP, AuditRecord, describe, digest, hash_of, read
from .replay import Replay, State
from .slopes import Directions, Slopes
from .tracker import Site, Tracker
from .weighting import Weighting


def _was_received(tensor: Tensor) -> bool:
    """The graph begins with it, or with the buffer that it is a copy of."""
    node = tensor.grad_fn
    first = getattr(node.next_functions[0][0], "variable", None) if node and "Clone" in node.name() else tensor
    return first is not None and first.is_leaf and not isinstance(first, nn.Parameter)


class Replays(Component):
    record: AuditRecord

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.slopes, self.weighting = Slopes(self.record, self.structure), Weighting(context)
        self.attempt, self.backwards = 1, 0  # a step, or one that an overflow skips on any rank; and its backward calls
        self.reduced: dict[Parameter, Tensor] = {}  # the gradients' sums when backward last returned
        self._targets: list[Tensor] = []  # of the first pass's losses
        self._replaying = self._narrow = False
        self._observed_call = patches.handler("call")
        patches.connect(call=self._outer_call)

    def _outer_call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._replaying:
            return self._call(original, module, *args, **kwargs)
        run = functools.partial(self._observed_call, functools.partial(self._call, original), module, *args, **kwargs)
        return Replay.running.aside(run) if Replay.running else run()

    def _call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, module, *args, **kwargs)
        if compat.in_backward():
            self.slopes.recomputations += 1
        if Replay.running is not None:
            return Replay.running.call(run, module)
        frame = stack.innermost()
        if self._replaying or not (frame and frame.begins_pass and frame.node is self.structure.node(module)):
            return run()
        replay = self._begin_pass(module, args, kwargs)
        result = replay.first_run(run) if replay else run()
        self._end_pass(result, args, kwargs)
        return result

    @guarded
    def _begin_pass(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay | None:
        current = self.progress.latest
        if current is None or not current.training or self.record.closing or len(stack.frames) > 1:
            return None
        self.weighting.rows = next((len(tensor) for _, tensor in walk((args, kwargs)) if tensor.dim()), 0)
        for _, tensor in walk((args, kwargs)):
            if tensor.requires_grad and has_values(tensor) and _was_received(tensor):
                self._watch_border("received", tensor)
        if self.attempt != PROBED_STEP:
            return None
        if not torch.is_grad_enabled():
            self.slopes.missed = "the model is called inside a reentrant checkpoint"
        self._narrow |= bool(current.event.get("tf32"))
        compiled = any(map(compat.runs_compiled, naming.descendants(module)))
        self.slopes.replays.append(Replay(current.id, module, (args, kwargs), self._state(module), compiled))
        self.weighting.targets = self._targets if len(self.slopes.replays) == 1 else None
        return self.slopes.replays[-1]

    def _state(self, root: nn.Module) -> State:
        """A pass may move a teacher: frozen weights that start as copies of trained ones, or have changed since."""
        node = self.structure.node(root)
        starts = {p: self.record.starts[p.id]["hash"] for p in (node.all_parameters() if node else ()) if p.readable}
        trained = {start for p, start in starts.items() if p.part.tensor.requires_grad}
        frozen = (p for p in starts if not p.part.tensor.requires_grad)
        return State(root, [p for p in frozen if starts[p] in trained or hash_of(p.values) != starts[p]])

    @guarded
    def _end_pass(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        output = first_floating(result)
        if output is None or not output.requires_grad or self.record.closing:
            return
        self._watch_border("sent", output, from_data=bool(self.progress.latest and self.progress.latest.fresh))
        self.weighting.after_pass(output, (args, kwargs))

    def _watch_border(self, side: str, tensor: Tensor, from_data: bool = False) -> None:
        """What one stage of a pipeline sends, the next receives, and its gradient goes back."""
        if self.record.world == 1 or self.record.step > PROBED_STEP or tensor.numel() < 2:
            return
        fields = {"side": side, "from_data": from_data or None, "value": hash_of(tensor)}

        def arrived(gradient: Tensor | None) -> None:
            handle.remove()  # a schedule may use the tensor again
            if self.record.is_open and gradient is not None and has_values(gradient):
                with compat.quiet():
                    self.record.measured("border", fields | digest(gradient))

        node, number = tensor.grad_fn, tensor.output_nr  # a node's hooks see what the tensor's own have left
        handle = node.register_prehook(lambda given: arrived(given[number])) if node else tensor.register_hook(arrived)

    def _weights_changed(self) -> None:
        for adapter in self.adapters:
            adapter.weights_changed()
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Neither the observers nor the program notice what runs here."""
        states = [self._state(root) for root in dict.fromkeys(replay.root for replay in self.slopes.replays)]
        frames, stack.frames = stack.frames, []
        self.record.is_open, self.record.is_over, self._replaying = False, True, True
        try:
            with compat.force_eager() if compat.compiler_is_loaded() else contextlib.nullcontext():
                yield
        except Exception as error:  # the program's own code has raised it
            self.slopes.missed = f"a replayed pass raised {type(error).__name__}: {str(error)[:200]}"
        finally:
            self.record.is_open, self.record.is_over, self._replaying, stack.frames = True, False, False, frames
            self._weights_changed()
            for state in states:
                state.restore()

    def _describe(self, module: nn.Module) -> Fields:
        return describe(self.structure.node(module), module)

    def probe(self, stepped: list[Parameter]) -> Directions:
        slopes, narrow = self.slopes, self._narrow or self.progress.compute.itemsize < torch.float32.itemsize
        directions = Directions(self.record, stepped, narrow)
        events: list[tuple[str, Fields]] = []
        if not slopes.replays:
            slopes.missed = "the step's passes run inside a compiled function, or ran in the step before"
        else:
            with self._aside():
                leaks = Leaks(slopes.replays[0], self._targets or slopes.labels(), self._describe)
                bases = {replay: self._repeat(replay, leaks, events) for replay in slopes.replays}
                events += [("leak", leaks.measure(kind)) for kind in leaks.masks]
                slopes.straighten(bases)
                slopes.measure(directions, bases, self._weights_changed)
        for event in events:
            self.record.event(*event)
        slopes.write(directions)
        calls = (module for replay in slopes.replays for module, _ in replay.outputs.values())
        order = {node: index for index, node in enumerate(dict.fromkeys(map(self.structure.node, calls)))}
        for parameter, direction in directions.of.items():
            holders = [node for held in parameter.holders for node in (held, held.parent) if node in order]
            fields = {"parameter": parameter.id, "direction": direction, "size": directions.size(parameter)}
            self.record.event("moved", fields | {"order": order[holders[0]] if holders else parameter.id})
        self.record.event("probed", {"missed": slopes.missed, "doubts": sorted(self._doubts()), "narrow": narrow})
        self.slopes, self._targets, self.weighting.targets = Slopes(self.record, self.structure), [], None
        return directions

    def _doubts(self) -> set[str]:
        """What may be meant to change the gradient, and was not followed."""
        found = set(self.slopes.doubts)
        for replay in self.slopes.replays:
            found |= replay.tracker.doubts
            for module in naming.descendants(replay.root):
                if isinstance(module, torch.jit.ScriptModule):
                    found.add("hidden")
                if compat.has_backward_hooks(module):
                    found.add("hook")
                if isinstance(module, nn.parallel.DistributedDataParallel) and compat.has_communication_hook(module):
                    found.add("hook")
        if self.backwards > 1 and len(masters.optimizers()) > 1 and len({r.root for r in self.slopes.replays}) > 1:
            found.add("models")
        return found

    def _repeat(self, replay: Replay, leaks: Leaks, events: list[tuple[str, Fields]]) -> Tracker:
        """With nothing changed."""
        differences: list[Fields] = []

        def compare(call: Site, module: nn.Module, output: Tensor) -> None:
            if replay is leaks.replay:
                leaks.keep(call, output)
            if call in replay.outputs:
                differences.append({"error": replay.difference(call, output)} | self._describe(module))

        def tracker() -> Tracker:
            following = self.slopes.tracker(replay)
            following.on_output = compare
            return following

        unreached = (p for p in self.structure.parameters if id(p.part.tensor) not in self.slopes.trained)
        replay.cuts.gathered = {id(p.part.tensor) for p in unreached if p in self.reduced or self.masters.mapped}
        base = replay.again(tracker)
        replay.cuts.held = True
        self.slopes.doubts |= base.doubts | ({"function"} if base.functions - replay.tracker.functions else set())
        first = next((one for one in read(differences) if one["error"]), None)
        fields = {
            "first": first,
            "worst": max((one["error"] for one in differences), default=0),
            "compiled": replay.compiled,
        }
        events.append(("repeat", fields))
        return base
