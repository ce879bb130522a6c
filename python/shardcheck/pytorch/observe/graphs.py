"""Records and steers the replays of CUDA graphs, and tells the judge which steps were only their warm-up."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...recorder import exits
from .. import compat, patches
from ..compat import Function
from ..model import masters
from ..model.structure import Parameter
from ..record import CODES
from ..tensors import fingerprint, local, overwrite
from .backward import Backwards
from .context import Backward, Context, Frame, Intervention, Update, guarded, stack
from .graph_capture import Captured
from .optimizers import Updates
from .passes import Passes
from .randomness import Randomness

OWNERS = ("torchtitan", "megatron")
MEGATRON_SWITCHES = ("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph")

_graphs: WeakKeyDictionary[Any, Captured] = WeakKeyDictionary()  # they outlive a record that starts again


def _aside(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Its warm-up differentiates uninitialised memory, and is no part of any step."""
    with patches.standing_aside():
        return original(*args, **kwargs)


@contextlib.contextmanager
def _with_gradients(captured: Captured) -> Iterator[None]:
    """Those that the graph's optimizers would have got."""
    with contextlib.ExitStack() as undo:
        for tensor, gradient in (item for kept in captured.updates.values() for item in kept.items()):
            undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = gradient
        yield


class Graphs(Intervention):
    def __init__(
        self, context: Context, passes: Passes, backwards: Backwards, updates: Updates, randomness: Randomness
    ) -> None:
        super().__init__(context)
        self.passes, self.backwards, self.updates, self.randomness = passes, backwards, updates, randomness
        self.steps, self.weights, self.gradients = passes.steps, passes.weights, passes.gradients
        self._told: set[tuple[int, str]] = set()
        self._due = self._replayed = False
        self._starts: dict[Parameter, tuple[Any, ...]] = {}
        self._moved = False  # by an update of the warm-up
        patches.connect(graph_begin=self._begin, graph_end=self._end, graph_replay=self._replay, graphed=_aside)

    @guarded
    def _tell(self, use: str) -> None:
        if (self.record.step, use) not in self._told and not self.record.closing:
            self._told.add((self.record.step, use))
            self.record.event("graph", {"use": use, "owner": next((n for n in OWNERS if n in sys.modules), None)})

    # The warm-up.

    def start(self, parameters: list[Parameter]) -> None:
        self._starts |= {parameter: parameter.fingerprint for parameter in parameters if not parameter.stirred}

    def before_backward(self, backward: Backward) -> None:
        """A capture may come after the last recorded step, so only signs can tell of it."""
        if self._replayed or not torch.cuda.is_initialized():
            return
        configs = (getattr(node.module, "config", None) for node in self.structure.tops)
        asked = any(
            getattr(config, name, None) not in (None, False, "none") for config in configs for name in MEGATRON_SWITCHES
        )
        named = any("CUDAGraph" in frame.f_code.co_names for frame, _ in traceback.walk_stack(None))
        capturable = any(group.get("capturable") for one in masters.optimizers() for group in one.param_groups)
        capturable &= not patches.has_compiled  # the compiler sets it by itself
        on_side_stream = torch.cuda.current_stream() != torch.cuda.default_stream()
        if self._due or asked or (on_side_stream and (named or capturable)):
            self._tell("due")
        elif on_side_stream or named or capturable:
            self._tell("hinted")

    def before_update(self, update: Update) -> None:
        if self._told and not self._replayed and not self._moved:
            update.undo.callback(self._note_move)

    @guarded
    def _note_move(self) -> None:
        self._moved = not self._is_at_start()

    def _is_at_start(self) -> bool:
        return all(not p.readable or fingerprint(p.values) == start for p, start in self._starts.items())

    @guarded
    def _was_undone(self) -> bool:
        """A program may put its weights back after the warm-up. Its first step is then still to come."""
        return self._moved and not self._replayed and self._is_at_start()

    # The capture.

    def _begin(self, original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        plan, captured = self.record.plan, None
        _graphs.pop(graph, None)
        if not (self.record.is_over or patches.in_compiled_code() or stack.frames or compat.in_backward()):
            self._note_cleared()  # the capture makes new gradients
            captured = _graphs[graph] = Captured(plan, copies=not plan.watch_replicas)
            captured.begin()
        result = original(graph, *args, **kwargs)
        patches.begin_graph(captured.handlers() if captured else {})
        return result

    @guarded
    def _note_cleared(self) -> None:
        if not self.record.stepped:
            self.gradients.check_cleared()

    def _end(self, original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        patches.end_graph()
        result = original(graph, *args, **kwargs)
        if captured := _graphs.get(graph):
            captured.end()
            if captured.trains:
                self._due = True
                self._tell("due")
        return result

    # Replays.

    def _replay(self, original: Function, graph: Any) -> Any:
        captured = _graphs.get(graph)
        if captured is None or self.record.is_over or patches.stands_aside():
            exits.hold()
            return original(graph)
        if stack.frames or compat.in_backward():  # to the pass around it, it is one more kernel
            if captured.trains and self.progress.trained:
                self._replayed = True
                self._tell("replayed")
            return original(graph)
        if not captured.trains:
            if captured.passes and not self.progress.trained:
                self._tell("due")
            return original(graph)
        if self._was_undone():
            exits.start_again()
            return graph.replay()
        if not (self.steps.open() if captured.passes else self.record.is_open):
            return self._replay_unrecorded(original, graph, captured)
        frames = self._before(captured)
        result = original(graph)
        if frames is not None:
            self._after(captured, frames)
        return result

    def _replay_unrecorded(self, original: Function, graph: Any, captured: Captured) -> Any:
        """The graph keeps its own learning rate, so weights that must be held still are put back."""
        with contextlib.ExitStack() as undo:
            for optimizer in captured.updates if self.steps.skipping else ():
                self.steps.before_skipped_update(update := Update(optimizer))
                update.undo.close()
            for tensor in captured.stand_ins:
                undo.callback(overwrite, tensor, local(tensor).clone())
            return original(graph)

    @guarded
    def _before(self, captured: Captured) -> list[Frame] | None:
        self.steps.end_step_if_over()
        self._replayed = True
        if captured.hidden or not masters.optimizers():
            self._tell("hidden")
            self.steps.finish()
            return None
        self._tell("replayed")
        plan, progress, frames = self.record.plan, self.progress, []
        if plan.pins or plan.replay_draws or plan.norms_frozen or plan.dropout_off:
            self.record.doubt("graph_not_pinned")
        if captured.injects and plan.steer:
            self.record.doubt("graph_not_scaled")
        if captured.clears and progress.accumulation.losses:
            self.gradients.drop()
        for one in captured.passes:
            node = self.structure.node(one.module) or self.structure.adopt(one.module)
            with torch.set_grad_enabled(one.training):
                frames.append(Frame(node, current := self.passes.begin(None, node, (), {})))
            self.passes.note_type(current, torch.empty(0, dtype=one.compute))
            if current.id >= 0:
                self.record.event("pass", current.event | {"replays": self.structure.identify(node)})
        if captured.updates and self.record.closing:
            self.steps.finish()
            return None
        if captured.factor is not None and captured.losses:
            scaled = self.gradients.loss_scale() is not None
            captured.factor.fill_(self.record.call("loss_factor", CODES[progress.compute], scaled))
        if captured.updates:
            self.weights.before_update()
        for tensor, values in captured.stand_ins.items():
            for run in self.masters.runs(tensor):
                self.record.stand_in(
                    run.parameter.id, run.first, values if run.count == values.numel() else run.of(values)
                )
        self.randomness.poll(None)
        return frames

    @guarded
    def _after(self, captured: Captured, frames: list[Frame]) -> None:
        for one, frame in zip(captured.passes, frames, strict=True):
            if frame.owner and frame.owner.id >= 0:
                self.randomness.poll(frame)
                self.passes.batches.record_inputs(frame.owner, one.arguments, frame.node is frames[0].node)
            if frame.owner and self.record.is_open:
                self.passes.end(frame.owner, None)
        if not self.record.is_open:
            return
        with _with_gradients(captured):
            if captured.losses:
                self.backwards.replayed(captured.losses)
            known: Iterator[tuple[Parameter | None, Tensor]]
            known = ((self.structure.parameter(tensor), norm) for tensor, norm in captured.norms.items())
            self.progress.accumulation.norms |= {
                parameter: norm.cpu().clone() for parameter, norm in known if parameter
            }
            if captured.max_norm is not None:
                self.gradients.threshold(captured.max_norm)
            for optimizer in captured.updates:
                self.updates.replayed(optimizer)
