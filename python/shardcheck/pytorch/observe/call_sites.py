"""Records where modules, collectives and `zero_grad` are called. It runs no collective, and waits for none."""

import bisect
import contextlib
import functools
import inspect
import threading
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...recorder.record import Fields
from .. import compat, patches
from ..compat import Function
from ..model.sources import callers, forward_code
from ..model.structure import Node
from ..tensors import has_values, is_continuous, local, walk
from .context import Call, Component, Context, Frame, guarded, stack

MOST_CALLS = 8  # of one module, in its first pass
LISTED_RANKS = 8
FEW_VALUES = 1 << 16  # one copy of so many costs less than two waits for a GPU
KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter")

_signature = functools.cache(inspect.signature)


def _other_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], first: Tensor | None) -> Fields:
    """The tensors that are not recorded, by name. Of integers, such as positions: the least, the most and the count."""
    code = forward_code(module)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    found: Fields = {}
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        tensor = next((tensor for _, tensor in walk(value) if tensor is not first and has_values(tensor)), None)
        if tensor is not None:
            values = local(tensor)
            countable = values.dtype in (torch.int64, torch.int32) and values.numel()
            values = values.cpu() if countable and values.numel() <= FEW_VALUES else values
            found[name] = [int(values.min()), int(values.max()), values.numel()] if countable else []
    return found


class CallSites(Component):
    def __init__(self, context: Context, module_call: CodeType) -> None:
        """Frames that run `module_call` lie between one module's code and the next's."""
        super().__init__(context)
        self._module_call = module_call
        # For a kind of pass and a module: the first such pass's id, once for each call in it.
        self._first_pass: dict[Any, dict[Node, list[int]]] = {}
        self._of_kind: dict[Node, list[int]] = {}  # a kind is slow to hash
        self._kind: Any = None  # of the running pass: whether it trains, and in the first step where it is called
        self._thread = threading.local()
        # From each of these values of autograd's counter on, the graph's nodes are that module's.
        self._counters: list[int] = []
        self._makers: list[Node | None] = []
        self._reentrant = False  # then backward builds graphs of its own, by another thread's counter
        if self.sources.wanted:
            patches.connect(collective=self._collective, clear=self._clear)

    def _follows_collectives(self) -> bool:
        """A sketched run must keep up with its GPU, so its first step stands for the others."""
        return self.sources.wanted and self.record.world > 1 and not self.progress.routine.begun

    def enter(self, frame: Frame, call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._hand_to(frame.node)
        owner = call.owner
        if frame.begins_pass:
            first = self.sources.wanted and self.record.step == 1
            self._kind = owner.training, tuple(callers()[:2]) if first else self._kind and self._kind[1]
            self._of_kind = self._first_pass.setdefault(self._kind, {})
        calls = self._of_kind.setdefault(call.node, [])
        if not self.sources.wanted or len(calls) == MOST_CALLS or (calls and calls[0] != owner.id):
            return
        calls.append(owner.id)
        fields = {"module": call.node.id, "pass": owner.id, **self.sources.of_module(module)}
        fields["arguments"] = _other_arguments(module, args, kwargs, frame.input) or None
        if owner.training and not torch.is_grad_enabled():
            self._reentrant |= compat.in_function_forward()
            fields["without_gradient"] = "function" if compat.in_function_forward() else "no_grad"
        self.sources.call("module", fields, self._module_call)
        frame.forward = self.sources.await_return(module)

    def leave(self, frame: Frame, call: Call) -> None:
        if frame.forward is not None:
            self.sources.returned(call.node.id, frame.forward)
        self._hand_to(stack.frames[-2].node if len(stack.frames) > 1 else None)

    def _hand_to(self, node: Node | None) -> None:
        if self._follows_collectives():
            self._counters.append(compat.next_sequence_number())
            self._makers.append(node)

    def _clear(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._note_clear()
        return original(*args, **kwargs)

    @guarded
    def _note_clear(self) -> None:
        self.sources.call("zero_grad")

    def _collective(self, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self.record.is_open or not self._follows_collectives() or vars(self._thread).get("inside"):
            return original(*args, **kwargs)
        self._note_collective(name, original, args, kwargs)
        self._thread.inside = True  # one collective may be written with another
        try:
            return original(*args, **kwargs)
        finally:
            self._thread.inside = False

    @guarded
    def _note_collective(self, name: str, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A record is written by one thread at a time, and a checkpoint may be saved by another.
        ours = threading.current_thread() is threading.main_thread() or stack.frames or compat.in_backward()
        if not ours or compat.tensors_are_fake():
            return
        given = dict(zip(_signature(original).parameters, args, strict=False)) | kwargs
        ranks: list[int] = []
        with contextlib.suppress(Exception):  # the call itself will say what is wrong with its group
            ranks = dist.get_process_group_ranks(compat.process_group(given.get("group")))
        if len(ranks) == 1:
            return
        sent = next((given[key] for key in given if key.startswith("input")), given.get("tensor", args[:1]))
        tensors = [tensor for _, tensor in walk(sent)]
        backward, frame = compat.in_backward(), stack.innermost()
        node = frame.node if frame else self._running_maker() if backward else None
        kind = next(kind for kind in KINDS if kind in name)
        operation = given.get("op", given.get("reduceOp", "sum"))
        in_graph = backward or compat.in_function_forward() or original.__module__ == compat.FUNCTIONAL_COLLECTIVES
        fields = {
            "collective": True,
            "group": ranks[:LISTED_RANKS],
            "size": len(ranks),
            "op": str(getattr(operation, "name", operation)).lower() if "reduce" in kind else None,
            "values": sum(tensor.numel() for tensor in tensors if is_continuous(tensor)),
            "module": node.id if node and node.id >= 0 else None,
            "backward": (backward and not frame) or None,
            "again": (backward and frame is not None) or None,
            "detaches": (not in_graph and any(tensor.grad_fn is not None for tensor in tensors)) or None,
        }
        self.sources.call(kind, fields, self._module_call)

    def _running_maker(self) -> Node | None:
        """The module whose own code made the operation that backward is in."""
        at = bisect.bisect_right(self._counters, compat.running_sequence_number())
        return self._makers[at - 1] if at and not self._reentrant else None
