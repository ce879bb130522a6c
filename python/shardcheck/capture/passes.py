"""What happens when a module is called from outside any module, and when that call returns."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from . import compiled, exits, weights
from .recorder import LABELS
from .session import Pass, Session
from .structure import Node
from .tensors import walk

# In calls of the first module with no backward between them.
DETAILED_ROUNDS = 8
RECORDED_ROUNDS = 256

FINE_TO_COARSE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def coarser(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return max(a, b, key=FINE_TO_COARSE.index) if b in FINE_TO_COARSE else a


def autocast_type(device: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if enabled else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def _is_training(inputs: list[Tensor]) -> bool:
    if torch.is_grad_enabled():
        return True
    # A reentrant checkpoint runs its first forward with both kinds of gradient off; `no_grad` leaves one on.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return in_function and any(tensor.requires_grad for tensor in inputs)


def _compute_type(session: Session, root: Node, inputs: list[Tensor]) -> tuple[torch.dtype, str]:
    tensors = [parameter.values for node in root.tree() for parameter in node.parameters.values()] or inputs
    device = tensors[0].device.type if tensors else "cpu"
    types = [tensor.dtype for tensor in tensors if tensor.dtype in FINE_TO_COARSE] or [torch.get_default_dtype()]
    types += [dtype for adapter in session.adapters if (dtype := adapter.compute_type())]
    compute = functools.reduce(coarser, types)
    if compute != torch.float64:
        compute = coarser(compute, autocast_type(device) or compute)
    return compute, device


def _uses_tf32(device: str, root: Node) -> bool:
    if device != "cuda":
        return False
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # the old switch raises once the new one has been set
    if precision == "tf32" or (precision is None and matmul.allow_tf32):
        return True
    if not any(isinstance(node.module, (nn.modules.conv._ConvNd, nn.RNNBase)) for node in root.tree()):
        return False
    convolution = getattr(torch.backends.cudnn, "conv", None)
    return bool(convolution.fp32_precision == "tf32" if convolution else torch.backends.cudnn.allow_tf32)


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
        session.latest = Pass(-1, root, training, session.compute, detailed=False, to_nudge=False)
        return session.latest
    if training:
        session.backwards.check_cleared()
    weights.prepare(session, root, training)
    compute, device = _compute_type(session, root, inputs)
    fresh = not any(tensor.requires_grad for tensor in inputs)
    to_nudge = session.plan.twin > 0 and fresh
    at_entry = session.batches.enters(root, fresh)
    if at_entry:
        session.rounds = 1 if training and not session.trained else session.rounds + (training or not session.trained)
    if session.pass_count == 0:
        session.recorder.event("program", {"framework": "pytorch", "version": str(torch.__version__), "device": device})
    if training:
        session.trained = True
        session.compute = coarser(session.compute, compute)
    recorded = (training or not session.trained) and session.rounds <= RECORDED_ROUNDS
    detailed = recorded and (training or session.rounds <= DETAILED_ROUNDS)
    current = session.latest = Pass(session.pass_count if recorded else -1, root, training, compute, detailed, to_nudge)
    if recorded:
        session.pass_count += 1
        fields = {"pass": current.id, "training": training, "compute": LABELS[compute]}
        flags = {"tf32": _uses_tf32(device, root), "compiled": module is None or compiled.runs_compiled(module)}
        session.recorder.event("pass", fields | {name: True for name, value in flags.items() if value})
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
