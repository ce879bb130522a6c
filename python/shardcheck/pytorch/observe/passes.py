"""What happens when a module is called from outside any module, and when that call returns."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...recorder import exits
from ..model.structure import Node
from ..session import Pass, Session
from ..tensors import walk
from ..writer import LABELS
from . import compiled, precision, weights

# In calls of the first module with no backward between them.
DETAILED_ROUNDS = 8
RECORDED_ROUNDS = 256


def _is_training(inputs: list[Tensor]) -> bool:
    if torch.is_grad_enabled():
        return True
    # A reentrant checkpoint runs its first forward with both kinds of gradient off; `no_grad` leaves one on.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return in_function and any(tensor.requires_grad for tensor in inputs)


def begin(
    session: Session, module: nn.Module | None, root: Node, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Pass:
    """`module` is the one that was called, or None for a compiled function."""
    exits.program_goes_on()
    arguments = [*walk(args, depth=4), *walk(kwargs, depth=4)]
    inputs = [tensor for _, tensor in arguments]
    training = _is_training(inputs)
    session.end_step_if_over()
    if session.closing:
        session.latest = Pass(-1, root, training, session.compute, detailed=False, nudges=False)
        return session.latest
    if training:
        session.backwards.check_cleared()
    weights.prepare(session, root, training)
    compute, device = precision.at_start(session, root, inputs)
    fresh = not any(tensor.requires_grad for tensor in inputs)
    to_nudge = session.plan.twin > 0 and fresh
    at_entry = session.batches.enters(root, fresh)
    if at_entry:
        session.rounds = 1 if training and not session.trained else session.rounds + (training or not session.trained)
    if session.pass_count == 0:
        session.recorder.event("program", {"framework": "pytorch", "version": str(torch.__version__), "device": device})
    if training:
        session.trained = True
        session.compute = precision.coarser(session.compute, compute)
    recorded = (training or not session.trained) and session.rounds <= RECORDED_ROUNDS
    detailed = recorded and (training or session.rounds <= DETAILED_ROUNDS)
    current = session.latest = Pass(session.pass_count if recorded else -1, root, training, compute, detailed, to_nudge)
    if recorded:
        session.pass_count += 1
        fields = {"pass": current.id, "training": training, "compute": LABELS[compute]}
        flags = {
            "tf32": precision.uses_tf32(device, root),
            "compiled": module is None or compiled.runs_compiled(module),
        }
        current.event = fields | {name: True for name, value in flags.items() if value}
        session.recorder.event("pass", current.event)
        session.batches.record_inputs(current, arguments, at_entry)
    elif training:
        session.note(f"only the first {RECORDED_ROUNDS} forward passes of a step were recorded")
    return current


def end(session: Session, current: Pass, result: Any) -> None:
    if session.closing:
        weights.read_tree(session, current.root)
        if all(p.read_at == session.step or not p.holders or not p.started for p in session.structure.parameters):
            session.finish()
        return
    session.batches.remember_outputs(result)
    if current.training:
        weights.read_tree(session, current.root)
