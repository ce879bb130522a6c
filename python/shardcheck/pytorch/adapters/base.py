"""What a framework may tell the capture about the way it holds weights and gradients."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Part:
    """This rank's part of a parameter."""

    tensor: Tensor  # what stands for the parameter from step to step; its `requires_grad` counts
    stored: Callable[[], Tensor] | None = None  # gives the values, if `tensor` does not hold them
    fields: dict[str, Any] = field(default_factory=dict)  # `whole`, `first`, `split` or `gathered`

    def read(self) -> Tensor:
        """The values, which the capture may overwrite in place."""
        return self.stored() if self.stored else self.tensor


class Adapter:
    """Made at the first pass, if its framework is imported. No method may run a collective."""

    moves_gradients = False  # out of the capture's sight, so that a missing one was not cleared
    shards_weights = False  # so the ledger makes one of its own, and asks it for the `parts` of every live module

    def begin_steering(self) -> None:
        """Called at once, if the run is steered."""

    def meet(self, module: nn.Module) -> None:
        """Called for each module of a model, wrappers included and parents first, before it is asked for `parts`."""

    def name(self, module: nn.Module, name: str) -> str:
        """The last part of a module's name, or a model's prefix: a pipeline stage may number its layers from 0."""
        return name

    def parts(self, module: nn.Module, held: dict[str, Part]) -> dict[str, Part]:
        """The parameters that `module` holds itself, given those that the capture sees there."""
        return held

    def compute_type(self) -> torch.dtype | None:
        """The type that the framework computes in, if the weights and the caller's autocast do not show it."""
        return None

    def products(self) -> dict[str, Any]:
        """After a pass: the keys `tf32`, `fp8` and `scales` of its event, where the framework's kernels round so."""
        return {}

    def weights_changed(self) -> None:
        """The capture may have overwritten starting weights: drop any gathered copies. Every rank gets this call."""

    def masters(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Each master copy or flat shard, with the view of the parts' own memory that it stands for."""
        return ()

    def clip_settings(self) -> Iterable[tuple[Any, str]]:
        """Each object and attribute that holds the framework's clipping threshold, so that it can be pinned."""
        return ()

    def gradient(self, part: Part) -> Tensor | None:
        """Where backward accumulates this part's gradient, if not in `.grad`: `main_grad`, say."""
        return None

    def loss_scale(self) -> float | None:
        """The factor on the tensor given to `backward`, which the framework removes before its optimizer's step."""
        return None

    def skipped_step(self) -> bool:
        """True once for each step that was skipped for an overflow."""
        return False

    def doubts(self) -> Iterable[str]:
        """The causes in src/trace/doubts.c that hold. Asked after each backward."""
        return ()

    def notes(self) -> Iterable[str]:
        """For the report. Asked after each pass."""
        return ()
