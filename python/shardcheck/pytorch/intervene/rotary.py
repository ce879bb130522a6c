"""Gives a model the other rotary layout, to see whether a test has that one."""

from torch import Tensor

from ..observe.context import Frame, Intervention, Pass

PROJECTIONS = {"q_proj": "q_norm", "k_proj": "k_norm", "wq": "q_norm", "wk": "k_norm"}  # and what may follow each


class OtherRotary(Intervention):
    """Rotating neighbours is the same as rotating halves, once the even features of each head have been put first."""

    def wants_outputs(self, current: Pass) -> bool:
        return True

    def output(self, frame: Frame, output: Tensor) -> Tensor | None:
        attention = frame.node.parent.module if frame.node and frame.node.parent else None
        size = getattr(attention, "head_dim", None)
        if not frame.node or type(size) is not int or size % 2 or output.shape[-1] % size:
            return None
        own = frame.node.name.rpartition(".")[2]
        last = {norm if hasattr(attention, norm) else name for name, norm in PROJECTIONS.items()}
        if own not in last:
            return None
        pairs = (size // 2, 2) if self.record.plan.rotary == 1 else (2, size // 2)
        return output.reshape(-1, *pairs).transpose(1, 2).reshape(output.shape)
