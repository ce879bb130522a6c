"""What the capture does differently where the trace holds sketches: no large copy, and no wait for each tensor."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from ..tensors import local

if TYPE_CHECKING:
    from ..model.structure import Parameter

K = TypeVar("K")

# Of the stand-in's size, which leaves about that of a real gradient.
LEFTOVER = 2.0**-3
IDLE = 0.5  # a loss factor up to this keeps the clip idle


def norms(gradients: dict[K, Tensor], loss_factor: float) -> dict[K, Tensor]:
    """Their norms. Only a clip that acts is judged by them, so at other steps they stay on their device."""
    alike: dict[tuple[torch.device, torch.dtype], list[K]] = defaultdict(list)
    for key, gradient in gradients.items():
        alike[gradient.device, gradient.dtype].append(key)
    found: dict[K, Tensor] = {}
    for (_, dtype), keys in alike.items():
        wide = torch.promote_types(dtype, torch.float32)
        sizes = [torch.linalg.vector_norm(local(gradients[key]), dtype=wide) for key in keys]
        found.update(zip(keys, torch.stack(sizes).cpu().unbind() if loss_factor > IDLE else sizes, strict=True))
    return found


def leave_something(stand_ins: list[Tensor], loss_factor: float) -> None:
    """The program's own gradients are gone. Small ones take their place, so that one never cleared still shows."""
    if stand_ins:
        torch._foreach_mul_([local(stand_in) for stand_in in stand_ins], LEFTOVER * loss_factor)


@dataclass
class Routine:
    """What the first step needed. Later steps of a sketched run do only that, or the host falls behind its GPU."""

    begun: bool = False
    draws: bool = False  # some module drew random numbers; if none did, a later draw is put down to the whole pass
    recomputes: bool = False
    first_in_backward: set[int] = field(default_factory=set)  # the modules whose output's gradient was recorded
    lasting: set[Parameter] = field(default_factory=set)  # weights that can wait until backward has been queued
