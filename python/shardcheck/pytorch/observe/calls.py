"""Watches every module call, and the tensors that the program passes through `tap`."""

from typing import Any

from torch import Tensor, nn
from torch.utils.data import get_worker_info

from ...recorder import exits
from .. import compat, patches
from ..compat import Function
from ..model import live, naming
from ..model.structure import Node
from ..tensors import first_floating, has_values, overwrite, same, sample, walk
from .activations import Activations
from .call_sites import CallSites
from .context import Call, Component, Context, Frame, Pass, Rewiring, guarded, stack
from .passes import Passes
from .randomness import Randomness
from .steps import Steps
from .weights import Weights


def _cannot_look() -> bool:
    """Tensors have no values while the program is traced or transformed."""
    return compat.is_traced_or_transformed() or compat.tensors_are_fake()


def _replace(result: Any, old: Tensor, new: Tensor) -> tuple[Any, Tensor]:
    """`result` with one tensor exchanged, and that tensor. Where it cannot be rebuilt, `old` gets the new values."""
    if result is old:
        return new, new
    if type(result) in (tuple, list) and any(item is old for item in result):
        return type(result)(new if item is old else item for item in result), new
    overwrite(old, new.detach())
    return result, old


class Calls(Component):
    def __init__(
        self,
        context: Context,
        steps: Steps,
        weights: Weights,
        passes: Passes,
        activations: Activations,
        randomness: Randomness,
    ) -> None:
        super().__init__(context)
        self.steps, self.weights, self.passes = steps, weights, passes
        self.activations, self.randomness = activations, randomness
        self._count = 0
        self.sites = CallSites(context, self._call.__code__)
        patches.connect(call=self._call)

    def _is_model(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Loss functions and data transforms are modules too, but hold no parameters and belong to no model."""
        if any(tensor.is_meta for _, tensor in walk(args)):
            return False
        if self.structure.node(module):
            return True
        held = [p for part in naming.descendants(module) for p in compat.own_parameters(part).values() if p is not None]
        return not all(p.is_meta for p in held) and get_worker_info() is None

    def _is_compiled(self, module: nn.Module) -> bool:
        return compat.is_compiled_wrapper(module) and not self.record.plan.twin

    def _call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.record.is_over or (not self.record.is_open and self.steps.skips_pass()):
            exits.hold()
            return original(module, *args, **kwargs)
        frames = stack.frames
        if _cannot_look() or not (frames or (self._is_model(module, args) and self.steps.open())):
            return original(module, *args, **kwargs)
        frame = (self._enter if frames else self._enter_outermost)(module, args, kwargs) or Frame(None, None)
        if rewiring := self._rewiring(frame, args, kwargs):
            args, kwargs = rewiring.args, rewiring.kwargs
        frames.append(frame)
        if frame.begins_pass:
            patches.unwatched = self.progress.routine.unwatched
        try:
            if self._is_compiled(module):
                result = patches.run_compiled(original, module, *args, **kwargs)
            else:
                result = original(module, *args, **kwargs)
            left = self._leave(frame, result)
        finally:
            frames.pop()
            if frame.begins_pass:
                patches.unwatched = frozenset()
        result = result if left is None else left
        finished = rewiring.finish(result) if rewiring else None
        return result if finished is None else finished

    def _rewiring(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rewiring | None:
        if frame.input is None or not (frame.node and frame.node.children):
            return None
        return next(filter(None, (one.rewire(frame, args, kwargs) for one in self.interventions)), None)

    def _enter_outermost(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
        with live.one_search():
            return self._enter(module, args, kwargs)

    @guarded
    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame:
        outer = stack.innermost()
        again = compat.in_backward() and (outer is None or outer.again)
        node = self.structure.node(module)
        if node is None and not again and naming.holds_parameters(module):
            node = self.structure.adopt(module)
            if outer and outer.owner and not self.record.closing:  # kept in a plain list, say
                self.weights.before_pass(node, outer.owner.training)
        frame = Frame(node, outer.owner if outer else None, again=again, sequence=compat.next_sequence_number())
        if outer is None and not again and node is not None:
            self.randomness.poll_outside_modules(any(t.grad_fn is not None for _, t in walk((args, kwargs))))
            frame.owner, frame.begins_pass = self.passes.begin(module, node, args, kwargs), True
        self.randomness.poll_at_call(outer, inner=outer is not None)
        self.progress.routine.recomputes |= again
        if node is None or not (node.module is module or self._is_compiled(module)):
            return frame
        if self.record.plan.less_capture and not frame.begins_pass:
            return frame
        frame.input = first_floating(args[0] if len(args) == 1 and type(args[0]) is Tensor else args)
        if frame.input is None:
            frame.input = first_floating(kwargs)
        if outer is not None and frame.input is not None:
            outer.child_input = frame.input
        if again:
            frame.call = self._first_call(node, frame.input)
        elif frame.owner and frame.owner.id >= 0 and (frame.owner.detailed or node is frame.owner.root):
            frame.call = self._new_call(node, frame.owner)
            self.sites.enter(frame, frame.call, node.module or module, args, kwargs)
        if frame.call and frame.input is not None:
            self.activations.input(frame, frame.call, frame.input)
        return frame

    def _new_call(self, node: Node, owner: Pass) -> Call:
        if node.id < 0:
            self.structure.identify(node)
        call = Call(node, owner, self._count, compat.next_sequence_number())
        self._count += 1
        if owner.training:
            self.progress.calls.setdefault(node, []).append(call)
        return call

    def _first_call(self, node: Node, given: Tensor | None) -> Call | None:
        """The call that is being recomputed: the one with this input, or else the nearest in the graph."""
        calls = self.progress.calls.get(node, [])
        if len(calls) > 1:
            seen, now = None if given is None else sample(given), compat.running_sequence_number()
            return min(calls, key=lambda c: (not same(c.input_sample, seen), c.recomputed, abs(c.sequence - now)))
        return calls[0] if calls else None

    @guarded
    def _leave(self, frame: Frame, result: Any) -> Any:
        """Returns the result that the caller gets."""
        self.randomness.poll_at_call(frame, inner=len(stack.frames) > 1)
        node, owner, call = frame.node, frame.owner, frame.call
        if call and not frame.again:
            call.end = compat.next_sequence_number()
            self.sites.leave(frame, call)
        wanted = call or (node and owner and any(one.wants_outputs(owner) for one in self.interventions))
        if wanted and (output := first_floating(result)) is not None:
            if owner and not frame.again:
                self._note_type(node, owner, output)
            for intervention in self.interventions:
                if (changed := intervention.output(frame, output)) is not None:
                    result, output = _replace(result, output, changed)
            if call:
                self.activations.output(frame, call, output, result)
        elif self.record.plan.less_capture and owner and not frame.again and type(result) is Tensor:
            self.passes.note_type(owner, result)
        if node and owner and not frame.again and (owner.training or self.record.closing):
            self.weights.read(node.parameters.values(), may_wait=True)
            owner.has_activation |= node.has_parameters
        if frame.begins_pass and owner:
            if owner.id >= 0:
                self.activations.results(owner, result)
            self.passes.end(owner, result)
        return result

    def _note_type(self, node: Node | None, owner: Pass, output: Tensor) -> None:
        """A twin moves the first activation in each type. Its reference must go on watching the same modules."""
        before = owner.compute
        self.passes.note_type(owner, output)
        if node and (owner.compute != before or (node.has_parameters and owner.activation_type != before)):
            self.progress.routine.needed.add(node)
            owner.activation_type = owner.compute if node.has_parameters else None

    def tap(self, name: str, tensor: Tensor) -> None:
        if not patches.in_compiled_code() and not _cannot_look():
            self._tap(name, tensor)

    @guarded
    def _tap(self, name: str, tensor: Tensor) -> None:
        if not has_values(tensor):
            return
        outer = stack.innermost()
        node = self.structure.tap(name, outer.node if outer else None)
        self.progress.routine.needed.update([node.parent] if node.parent else ())
        frame = Frame(node, outer.owner if outer else self.progress.latest, again=compat.in_backward())
        frame.sequence = compat.next_sequence_number()
        if frame.again:
            frame.call = self._first_call(node, tensor)
        elif frame.owner and frame.owner.detailed and not self.record.stepped:
            frame.call = self._new_call(node, frame.owner)
            frame.call.input_sample = sample(tensor)
        if frame.call:
            self.activations.output(frame, frame.call, tensor, tensor)
