"""Transformer Engine's modules. Written from the source of release 2.21, and never run against it.

Its layers are ordinary modules with Megatron-LM's partition attributes, and its FusedAdam is an ordinary optimizer, so
the capture needs help only where they leave PyTorch's conventions.
"""

import os
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .base import Adapter, Part

# The recipes that take each scale from the tensor at hand. Delayed scaling takes it from earlier steps, whose loss
# had another factor, and FP4 rounds more coarsely than any limit allows for.
SCALES = {"Float8CurrentScaling": "tensor", "Float8BlockScaling": "block", "MXFP8BlockScaling": "block"}


class TransformerEngine(Adapter):
    def __init__(self) -> None:
        self._layers: dict[int, nn.Module] = {}

    def meet(self, module: nn.Module) -> None:
        if any(kind.__name__ == "TransformerEngineBaseModule" for kind in type(module).__mro__):
            self._layers[id(module)] = module

    def gradient(self, part: Part) -> Tensor | None:
        """With `fuse_wgrad_accumulation`, `.grad` is missing or a dummy."""
        return getattr(part.tensor, "main_grad", None)

    def _recipes(self) -> list[Any]:
        """Each forward sets these."""
        return [own.get("fp8_meta", {}).get("recipe") for own in map(vars, self._layers.values()) if own.get("fp8")]

    def products(self) -> dict[str, Any]:
        """It multiplies fp32 in TF32, whatever PyTorch's switches say."""
        found: dict[str, Any] = {"tf32": True} if self._layers and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0" else {}
        if recipes := self._recipes():
            formats = {getattr(getattr(recipe, "fp8_format", None), "name", None) for recipe in recipes}
            found["fp8"] = "e4m3" if formats == {"E4M3"} else "e5m2"  # `HYBRID` has that in backward
            found["scales"] = max(SCALES.get(type(recipe).__name__, "tensor") for recipe in recipes)
        return found

    def doubts(self) -> Iterator[str]:
        if any(type(recipe).__name__ not in SCALES for recipe in self._recipes()):
            yield "scaled_formats"

    def notes(self) -> Iterator[str]:
        if self._layers:
            yield "shardcheck's support for Transformer Engine was written from its source, and never tested against it"
