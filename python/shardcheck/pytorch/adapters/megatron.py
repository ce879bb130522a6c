"""Megatron Core, as Megatron-LM uses it: its buffers, optimizers, partition attributes and pipeline schedules."""

import gc
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .. import compat, patches
from ..compat import Function
from .base import Adapter, Part

# An optimizer's lists of master copies, each with the list of what they stand for.
MASTERS = (
    ("fp32_from_float16_groups", "float16_groups"),
    ("shard_fp32_from_float16_groups", "shard_float16_groups"),  # the distributed optimizer
)
# Options under which the update happens out of the capture's sight. Each is the name of a cause of doubt.
HIDDEN_UPDATES = ("use_precision_aware_optimizer", "optimizer_cpu_offload")
GROUPED_NAME = re.compile(r"(weight|bias)(\d+)")  # of one expert's tensor in Transformer Engine's `GroupedLinear`


def _is(thing: object, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("megatron.") for kind in type(thing).__mro__)


def _live_optimizers() -> list[Any]:
    """The model holds no reference to them."""
    base = getattr(sys.modules.get("megatron.core.optimizer.optimizer"), "MegatronOptimizer", None)
    found = [thing for thing in gc.get_objects() if base in type(thing).__mro__]
    return [optimizer for optimizer in found if "optimizer" in vars(optimizer)]  # a chain only forwards


def _tensor_parallel_group(module: nn.Module) -> Any:
    group = vars(module).get("tp_group")
    if group is None and dist.is_initialized():
        group = sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group(check_initialized=False)
    return group


def _renumbered(name: str, numbers: list[int]) -> str:
    found = GROUPED_NAME.fullmatch(name)
    return f"{found[1]}{numbers[int(found[2])]}" if found else name


def _keep_loss(original: Function, out: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    """A schedule frees each stage's output before backward. On the last stage that is the loss, which we need."""
    return None if isinstance(out, Tensor) and out.numel() == 1 else original(out, *args, **kwargs)


class Megatron(Adapter):
    def __init__(self) -> None:
        self._optimizers: list[Any] = []
        self._numbers: dict[int, int] = {}  # of layers and experts, in the whole model
        self._grouped: dict[int, list[int]] = {}  # the numbers of the experts that one module holds
        self._gated: set[int] = set()
        self._fused_router = False
        self._skipped = False
        patches.connect(free_output=_keep_loss, prepare_grads=self._note_overflow)

    def begin_steering(self) -> None:
        """The guard would hide checkpoints, but writing one can take minutes and fill the disk."""
        arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
        if getattr(arguments, "save", None):
            arguments.save = None  # type: ignore[union-attr]

    def meet(self, module: nn.Module) -> None:
        model: Any = module
        if _is(module, "_BaseDataParallel") or _is(module, "DistributedDataParallel"):
            self._find_optimizers()
        elif _is(module, "TransformerBlock"):
            self._numbers |= {id(x): x.layer_number - 1 for x in model.layers if hasattr(x, "layer_number")}
        elif _is(module, "MoELayer"):
            experts = getattr(model.experts, "local_experts", ())
            self._numbers |= dict(zip(map(id, experts), model.local_expert_indices, strict=False))
            self._grouped |= {id(child): model.local_expert_indices for _, child in compat.children(model.experts)}
            self._fused_router |= getattr(model.config, "moe_router_fusion", False)
        elif hasattr(module, "linear_fc1") and getattr(vars(module).get("config"), "gated_linear_unit", False):
            self._gated.add(id(module.linear_fc1))

    def _find_optimizers(self) -> None:
        if self._optimizers:
            return
        self._optimizers = _live_optimizers()
        for optimizer in self._optimizers:
            patches.attach("prepare_grads", optimizer)

    def _note_overflow(self, original: Function) -> Any:
        overflowed = original()
        self._skipped |= bool(overflowed)
        return overflowed

    def name(self, module: nn.Module, name: str) -> str:
        if id(module) in self._numbers:
            return str(self._numbers[id(module)])
        # An interleaved pipeline gives a rank several chunks of one model.
        return "" if name.partition("#")[0] == type(module).__name__ and hasattr(module, "pre_process") else name

    def parts(self, module: nn.Module, held: dict[str, Part]) -> dict[str, Part]:
        for part in held.values():
            weight: Any = part.tensor
            if not getattr(weight, "tensor_model_parallel", False) or not (group := _tensor_parallel_group(module)):
                continue
            # Each rank holds its share of the gate and then of the rest. Older versions still say 1.
            stride = 2 if id(module) in self._gated else int(weight.partition_stride)
            split = {"axis": int(weight.partition_dim), "index": group.rank(), "count": group.size(), "stride": stride}
            part.fields["split"] = split
        if numbers := self._grouped.get(id(module)):
            return {_renumbered(name, numbers): part for name, part in held.items()}
        return held

    def masters(self) -> Iterator[tuple[Tensor, Tensor]]:
        for own in map(vars, self._optimizers):
            for copies, originals in MASTERS:
                for groups in zip(own.get(copies, ()), own.get(originals, ()), strict=True):
                    yield from ((c, o) for c, o in zip(*groups, strict=True) if c is not None and o is not None)

    def clip_settings(self) -> Iterable[tuple[Any, str]]:
        return [(config, "clip_grad") for config in {id(o.config): o.config for o in self._optimizers}.values()]

    def gradient(self, part: Part) -> Tensor | None:
        return getattr(part.tensor, "main_grad", None)

    def loss_scale(self) -> float | None:
        return next((float(o.get_loss_scale()) for o in self._optimizers if vars(o).get("grad_scaler")), None)

    def skipped_step(self) -> bool:
        skipped, self._skipped = self._skipped, False
        return skipped

    def doubts(self) -> Iterable[str]:
        found = [name for name in HIDDEN_UPDATES if any(getattr(o.config, name, False) for o in self._optimizers)]
        return [*found, "moe_router_fusion"] if self._fused_router else found
