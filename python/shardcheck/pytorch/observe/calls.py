"""Watches every module call. Wrapping `Module.__call__` shows what the caller gives and gets, after all hooks."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from ...recorder import exits
from ...recorder.plan import Plan
from .. import state
from ..intervene import padding
from ..model import naming
from ..model.structure import Node
from ..session import Pass, Session, open_session
from ..tensors import first_floating, has_values, overwrite, same, sample, walk
from . import compiled, graph, passes, precision, unrecorded, weights

# The commonest line, ready made.
_OUTPUT = b'{"phase":"forward","pass":%d,"module":%d,"call":%d,"role":"out"}'


@dataclass(eq=False)
class Call:
    node: Node
    owner: Pass
    number: int
    sequence: int  # autograd's counter when it began
    input_sample: Tensor | None = None
    output_sample: Tensor | None = None
    nudged: Tensor | None = None
    routes: list[Tensor | None] = field(default_factory=list)
    recomputed: bool = False

    def fields(self, role: str) -> dict[str, Any]:
        return {"pass": self.owner.id, "module": self.node.id, "call": self.number, "role": role}


@dataclass(eq=False)
class Frame:
    """A call in progress. It has no `call` if it is a wrapper's, or is not recorded."""

    node: Node | None
    owner: Pass | None
    call: Call | None = None
    again: bool = False  # it recomputes `call` during backward
    begins_pass: bool = False
    input: Tensor | None = None
    edge: graph.Edge | None = None
    child_input: Tensor | None = None  # that of the child called last
    sequence: int = 0
    routes_made: int = 0


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []


stack = _Stack()
_plain_call = nn.Module.__call__


def install(plan: Plan) -> None:
    nn.Module.__call__ = _watched_call  # type: ignore[method-assign]


def _cannot_look() -> bool:
    """Tensors have no values while the program is traced or transformed, and must not be read in a CUDA graph."""
    return (
        torch._C._get_tracing_state() is not None
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _is_model(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Loss functions and data transforms are modules too, but hold no parameters and belong to no model."""
    if any(tensor.is_meta for _, tensor in walk(args)):
        return False
    if state.session is not None and state.session.structure.node(module):
        return True
    held = [p for part in naming.descendants(module) for p in vars(part)["_parameters"].values() if p is not None]
    return bool(held) and not all(p.is_meta for p in held) and get_worker_info() is None


def _watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if state.is_compiling() or state.compiled:
        return _plain_call(module, *args, **kwargs)
    if state.finished or unrecorded.skips_pass():
        exits.hold()
        return _plain_call(module, *args, **kwargs)
    frames = stack.frames
    if _cannot_look() or not (frames or (_is_model(module, args) and open_session())):
        return _plain_call(module, *args, **kwargs)
    frame = _enter(module, args, kwargs) or Frame(None, None)
    frames.append(frame)
    try:
        if compiled.is_compiled_module(module):
            result = compiled.run(_plain_call, module, *args, **kwargs)
        else:
            result = _plain_call(module, *args, **kwargs)
        replaced = _leave(frame, result)
    finally:
        frames.pop()
    return result if replaced is None else replaced


@state.guarded
def _enter(session: Session, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame:
    frames = stack.frames
    outer = frames[-1] if frames else None
    again = state.in_backward() and (outer is None or outer.again)
    node = session.structure.node(module)
    if node is None and not again and naming.holds_parameters(module):
        node = session.structure.adopt(module)
        if outer and outer.owner and not session.closing:  # kept in a plain list, say
            weights.prepare(session, node, outer.owner.training)
    frame = Frame(node, outer.owner if outer else None, again=again, sequence=graph.sequence_number())
    if outer is None and not again and node is not None:
        if any(tensor.grad_fn is not None for _, tensor in walk((args, kwargs))):
            session.randomness.poll_outside_modules()
        frame.owner, frame.begins_pass = passes.begin(session, module, node, args, kwargs), True
    session.randomness.poll_at_call(outer, inner=outer is not None)
    session.routine.recomputes |= again
    if node is None or not (node.module is module or compiled.is_compiled_module(module)):
        return frame
    frame.input = first_floating(args[0] if len(args) == 1 and type(args[0]) is Tensor else args)
    if frame.input is None:
        frame.input = first_floating(kwargs)
    if outer is not None and frame.input is not None:
        outer.child_input = frame.input
    if again:
        frame.call = _first_call(session, node, frame.input)
    elif frame.owner and frame.owner.id >= 0 and (frame.owner.detailed or node is frame.owner.root):
        frame.call = _new_call(session, node, frame.owner)
        if frame.input is not None and frame.owner.detailed:
            if not session.recorder.sketches(node.id):
                graph.record(session, "forward", frame.call.fields("in"), frame.input)
            if frame.owner.training and (session.routine.recomputes or not session.routine.begun):
                frame.call.input_sample = sample(frame.input)
    if frame.call and frame.input is not None and not session.recorder.sketches(node.id):
        frame.edge = graph.edge_of(frame.input)
    return frame


def _new_call(session: Session, node: Node, owner: Pass) -> Call:
    session.structure.identify(node)
    call = Call(node, owner, session.call_count, graph.sequence_number())
    session.call_count += 1
    if owner.training:
        session.calls.setdefault(node, []).append(call)
    return call


def _first_call(session: Session, node: Node, given: Tensor | None) -> Call | None:
    """The call that is being recomputed: the one with this input, or else the nearest in the graph."""
    calls = session.calls.get(node, [])
    if len(calls) > 1:
        seen, now = None if given is None else sample(given), graph.running_sequence_number()
        return min(calls, key=lambda c: (not same(c.input_sample, seen), c.recomputed, abs(c.sequence - now)))
    return calls[0] if calls else None


@state.guarded
def _leave(session: Session, frame: Frame, result: Any) -> Any:
    """Returns a result to use instead, or None."""
    session.randomness.poll_at_call(frame, inner=len(stack.frames) > 1)
    node, owner, call, replaced = frame.node, frame.owner, frame.call, None
    output = first_floating(result) if node and (call or (owner and owner.nudges)) else None
    if node and output is not None:
        if owner and not frame.again:
            precision.observe(session, owner, output)
        padding.mask_output(node, output)
        if (nudged := _nudge(session, frame, node, output)) is not None:
            replaced = _replace(result, output, nudged)
            output = output if replaced is None else nudged
    if call and output is not None:
        _record_output(session, frame, call, output)
        if frame.edge is not None:
            graph.watch_input(session, call.fields("in"), frame.edge, result, frame.sequence)
    if node and owner and not frame.again and (owner.training or session.closing):
        weights.read(session, node.parameters.values(), may_wait=True)
    if frame.begins_pass and owner:
        passes.end(session, owner, result if replaced is None else replaced)
    return replaced


def _record_output(session: Session, frame: Frame, call: Call, output: Tensor) -> None:
    sketched, routine = session.recorder.sketches(call.node.id), session.routine
    if not frame.again:
        if type(output) is Tensor:
            session.recorder.encoded_tensor(_OUTPUT % (call.owner.id, call.node.id, call.number), output)
        else:
            graph.record(session, "forward", call.fields("out"), output)
        sampled = call.owner.training and not sketched  # comparing waits for a GPU
        call.output_sample = sample(output) if sampled else None
    elif not call.recomputed:
        call.recomputed = True
        if not same(call.output_sample, sample(output)):
            graph.record(session, "recompute", call.fields("out"), output)
    # Gradients reach the first outputs or the recomputed ones, by the kind of checkpoint.
    if not (sketched and routine.begun) or call.node.id in routine.first_in_backward:
        graph.watch_output(call.fields("out"), output, frame.sequence)


def _nudge(session: Session, frame: Frame, node: Node, output: Tensor) -> Tensor | None:
    """A twin's first activation, moved by one unit in the last place. Recomputation gets the same values."""
    values = frame.call.nudged if frame.call and frame.again else None
    if not frame.again and frame.owner and frame.owner.to_nudge and node.has_parameters:
        frame.owner.to_nudge = False
        values = session.recorder.nudged(output, frame.owner.compute)
        if frame.call:
            frame.call.nudged = values
    if values is None:
        return None
    copy = output.clone()  # the output may be a view of a weight
    overwrite(copy, values)
    return copy


def _replace(result: Any, old: Tensor, new: Tensor) -> Any:
    """`result` with one tensor exchanged. Where it cannot be rebuilt, the tensor gets the new values in place."""
    if result is old:
        return new
    if type(result) in (tuple, list) and any(item is old for item in result):
        return type(result)(new if item is old else item for item in result)
    overwrite(old, new.detach())
    return None


def tap(name: str, tensor: Tensor) -> None:
    if state.active() and not _cannot_look():
        _tap(name, tensor)


@state.guarded
def _tap(session: Session, name: str, tensor: Tensor) -> None:
    if not has_values(tensor):
        return
    outer = stack.frames[-1] if stack.frames else None
    node = session.structure.tap(name, outer.node if outer else None)
    frame = Frame(node, outer.owner if outer else session.latest, again=state.in_backward())
    frame.sequence = graph.sequence_number()
    if frame.again:
        frame.call = _first_call(session, node, tensor)
    elif frame.owner and frame.owner.detailed and not session.stepped:
        frame.call = _new_call(session, node, frame.owner)
        frame.call.input_sample = sample(tensor)
    if frame.call:
        _record_output(session, frame, frame.call, tensor)
