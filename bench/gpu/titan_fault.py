"""torchtitan imports this on request. One projection of layer 3 then passes on 1.5 times its input's gradient."""

from typing import Any

from torchtitan.models.llama3.model.model import TransformerBlock

build = TransformerBlock.__init__


def build_with_fault(block: Any, layer: int, *args: Any) -> None:
    build(block, layer, *args)
    if layer == 3:
        projection = block.feed_forward.w2
        forward = projection.forward
        projection.forward = lambda x: forward(x + (x - x.detach()) / 2)


TransformerBlock.__init__ = build_with_fault
