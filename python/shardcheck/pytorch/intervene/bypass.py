"""Tests each repeated block alone, in one extra step: every block runs, but the stream goes on as the block's input.

In backward the block and the stream get the same gradient, and the block passes none on. So each block works on the
first one's input and the last one's gradient, and its weights' gradients carry the rounding of one block only.
src/record/blocks.c chooses the blocks from the modules that this file reports.
"""

import functools
from typing import Any

from torch import Tensor

from .. import compat
from ..model.structure import Node
from ..observe.context import Context, Frame, Intervention, Pass, Rewiring, guarded
from ..observe.hand_overs import HandOvers
from ..tensors import has_values, same, sample

Arguments = dict[int | str, Any]  # by position or by name
Streams = dict[int, int | str]  # from an output's position to the argument that it continues


def _floating(items: Arguments) -> dict[Any, Tensor]:
    with compat.quiet():
        return {key: x for key, x in items.items() if isinstance(x, Tensor) and x.is_floating_point() and has_values(x)}


def _outputs(result: Any) -> dict[int, Tensor]:
    return _floating(dict(enumerate(result)) if type(result) in (tuple, list) else {0: result})


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.device, getattr(tensor, "placements", None)


def _streams(inputs: dict[int | str, Tensor], outputs: dict[int, Tensor]) -> Streams:
    """Pairs each output with the next input of its form. There are none unless the first output has one."""
    streams: Streams = {}
    for position, output in outputs.items():
        free = (key for key, x in inputs.items() if key not in streams.values() and _form(x) == _form(output))
        if (key := next(free, None)) is not None:
            streams[position] = key
        elif not streams:
            break
    return streams


class Bypass(Intervention):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._streams: dict[Node, Streams] = {}
        self._reported: set[Node] = set()
        self._hand_overs = HandOvers(context)
        self._handed_on: tuple[Pass, Tensor] | None = None  # a sample of the stream, as the last block left it

    def rewire(self, frame: Frame, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rewiring | None:
        node, owner = frame.node, frame.owner
        if node is None or not node.has_parameters or not (frame.again or (owner and owner.training)):
            return None
        given: Arguments = dict(enumerate(args)) | kwargs  # type: ignore[operator]
        if self.record.step == 1 and owner and not frame.again and node not in self._streams:
            comes_first = owner.fresh and not owner.has_activation
            return Rewiring(args, kwargs, functools.partial(self._learn, node, _floating(given), comes_first))
        # After an overflow the step is repeated as an ordinary one, or a program might skip it for ever.
        if not self.record.bypasses(node.id) or self.progress.overflowed_at == self.record.step:
            return None
        streams = self._streams.get(node, {})
        inputs = _floating({key: given.get(key) for key in streams.values()})
        if not inputs or len(inputs) < len(streams):
            return None
        # The graph stays connected, so that every hook and collective of backward still runs, and in its order.
        given |= {key: x.detach() + x * 0 for key, x in inputs.items()}
        gated = tuple(given[position] for position in range(len(args))), {name: given[name] for name in kwargs}
        return Rewiring(*gated, functools.partial(self._bypass, frame, node, inputs, given))

    @guarded
    def _learn(self, node: Node, inputs: dict[int | str, Tensor], comes_first: bool, result: Any) -> None:
        self._streams[node] = _streams(inputs, _outputs(result))
        if self._streams[node]:
            self.record.event("keeps_shape", {"module": self.structure.identify(node), "first": comes_first or None})

    def _bypass(self, frame: Frame, node: Node, inputs: dict[int | str, Tensor], gated: Arguments, result: Any) -> Any:
        outputs, streams = _outputs(result), self._streams[node]
        if any(at not in outputs or _form(outputs[at]) != _form(inputs[key]) for at, key in streams.items()):
            raise RuntimeError(f"shardcheck cannot bypass `{node.name}`: its output no longer has its input's shape")
        passed = {
            at: outputs[at] - outputs[at].detach() + inputs[key].to(outputs[at].dtype) for at, key in streams.items()
        }
        first = next(iter(streams))
        alike = {at for at, x in outputs.items() if _form(x) == _form(outputs[first])}
        if len(alike) == 1:  # two runs may share a sum out between two streams in different ways
            self._hand_overs.watch(
                node.id, inputs[streams[first]], gated[streams[first]], outputs[first], passed[first]
            )
        if not frame.again and frame.owner:
            self._report(node, frame.owner, len(alike | set(streams)), inputs[streams[first]], passed[first])
        if isinstance(result, Tensor):
            return passed[0]
        return type(result)(passed.get(position, item) for position, item in enumerate(result))

    @guarded
    def _report(self, node: Node, owner: Pass, streams: int, received: Tensor, passed: Tensor) -> None:
        """Two runs' bypassed steps are the same only if their blocks are joined alike."""
        if node in self._reported:
            return
        self._reported.add(node)
        before, self._handed_on = self._handed_on, (owner, sample(passed).float())
        direct = same(before[1], sample(received).float()) if before and before[0] is owner else None
        self.record.event("bypassed", {"module": node.id, "streams": streams, "direct": direct})
