"""Transformer Engine's modules. Written from the source of release 2.21, and never run against it.

Its layers are ordinary modules with Megatron-LM's partition attributes, and its FusedAdam is an ordinary optimizer, so
the capture needs help only where they leave PyTorch's conventions.
"""

from collections.abc import Iterator

from torch import Tensor, nn

from .base import Adapter, Part


class TransformerEngine(Adapter):
    def __init__(self) -> None:
        self._layers: dict[int, nn.Module] = {}

    def meet(self, module: nn.Module) -> None:
        if any(kind.__name__ == "TransformerEngineBaseModule" for kind in type(module).__mro__):
            self._layers[id(module)] = module

    def gradient(self, part: Part) -> Tensor | None:
        """With `fuse_wgrad_accumulation`, `.grad` is missing or a dummy."""
        return getattr(part.tensor, "main_grad", None)

    def doubts(self) -> Iterator[str]:
        if any(vars(layer).get("fp8") for layer in self._layers.values()):  # each forward sets it
            yield "scaled_formats"
