"""Records activations, and their gradients through hooks that leave the autograd graph as it is."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import placements, state
from ..tensors import has_values, walk
from ..writer import Fields

if TYPE_CHECKING:
    from ..session import Session

Edge = tuple[Any, int]  # a node of the graph, or a leaf tensor, and which of its outputs
RESHAPES = ("ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0")


def sequence_number() -> int:
    """Nodes made from now on, in this thread, have this number or a higher one."""
    return int(torch._C._autograd._get_sequence_nr())


def running_sequence_number() -> int:
    node = torch._C._current_autograd_node()
    return int(node._sequence_nr()) if node is not None else 0


def record(session: Session, phase: str, fields: Fields, tensor: Tensor) -> None:
    if has_values(tensor):
        values, ranks = placements.summand(tensor)
        session.recorder.tensor(phase, fields | {"partial": ranks}, values)


def nodes_behind(roots: list[Any]) -> set[Any]:
    found: set[Any] = set()
    waiting = [getattr(root, "grad_fn", None) for root in roots]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return found


def edge_of(tensor: Tensor) -> Edge | None:
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return None
    return (tensor, 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def watch_output(fields: Fields, output: Tensor, since: int) -> None:
    node: Any = output.grad_fn
    if node is None:
        return
    # An in-place edit of a view drops its hooks, but not those of the tensor that it only reshapes.
    base: Any = output._base if type(output) is Tensor else None
    reshaped = base is not None and node.name() in RESHAPES and node.next_functions[0][0] is base.grad_fn
    if reshaped and base.grad_fn is not None and base.grad_fn._sequence_nr() >= since:
        base.register_hook(functools.partial(_output_gradient, fields, output.shape))
    else:
        output.register_hook(functools.partial(_output_gradient, fields, None))


@state.guarded
def _output_gradient(session: Session, fields: Fields, shape: torch.Size | None, gradient: Tensor | None) -> None:
    if gradient is None or not session.backwards.is_running or session.closing:
        return
    if session.recorder.sketches() and fields["pass"] not in session.backwards.sketched_passes:
        session.routine.first_in_backward.add(fields["module"])
        if gradient.numel() > 1:
            session.backwards.sketched_passes.add(fields["pass"])
    elif session.recorder.sketches(fields["module"]):
        return
    record(session, "backward", fields, gradient if shape is None else gradient.detach().reshape(shape))


class Share:
    """A module's share of its input's gradient: the sum of what its own operations send there."""

    def __init__(self, fields: Fields, consumers: int) -> None:
        self.fields, self.consumers = fields, consumers
        self.arrived = 0
        self.total: Tensor | None = None
        self.ranks: list[int] | None = None


def watch_input(session: Session, fields: Fields, edge: Edge, result: Any, since: int) -> None:
    """Hook the operations that read the input. A view in its place would change the order of the program's sums."""
    source, position = edge
    waiting: list[Any] = [tensor.grad_fn for _, tensor in walk(result)]
    seen, consumers = set(), []
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or node._sequence_nr() < since:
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
    share = Share(fields, len(consumers))
    for node, slots in consumers:
        node.register_hook(functools.partial(_input_gradient, share, slots))


@state.guarded
def _input_gradient(session: Session, share: Share, slots: list[int], sent: Any, _received: Any) -> None:
    if not session.backwards.is_running or session.closing:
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
    session.backwards.shares[share] = None
    if share.arrived == share.consumers:
        flush(session, share)


def flush(session: Session, share: Share) -> None:
    if share.total is not None and share.consumers > 0:
        session.recorder.tensor("backward", share.fields | {"partial": share.ranks}, share.total)
    share.total, share.arrived = None, 0
    del session.backwards.shares[share]
