"""DeepSpeed's engine and its optimizers: ZeRO stages 1 to 3, and its fp16 and bf16 master weights."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .base import Adapter, Part


def _partition(parameter: Any) -> tuple[int, int]:
    """The first element that this rank holds under stage 3, and how many, without padding."""
    size = parameter.ds_tensor.ds_numel
    first = min(dist.get_rank(parameter.ds_process_group) * size, parameter.ds_numel)
    return first, min(size, parameter.ds_numel - first)


def _held_values(parameter: Any) -> Tensor:
    return parameter.ds_tensor.data[: _partition(parameter)[1]]  # type: ignore[no-any-return]


def _masters(optimizer: Any) -> Iterator[tuple[Tensor, Tensor]]:
    own = vars(optimizer)
    if "fp32_partitioned_groups_flat" in own:  # stage 3
        yield from zip(optimizer.fp32_partitioned_groups_flat, optimizer.fp16_partitioned_groups_flat, strict=True)
    for masters, partitions in (
        ("single_partition_of_fp32_groups", "parallel_partitioned_bit16_groups"),  # stages 1 and 2
        ("fp32_groups_flat_partition", "bf16_partitioned_groups"),
    ):
        for index, master in enumerate(own.get(masters, ())):
            yield master, own[partitions][index][dist.get_rank(optimizer.real_dp_process_group[index])]
    if "fp32_groups_flat" in own:
        yield from zip(optimizer.fp32_groups_flat, optimizer.fp16_groups_flat, strict=True)
    for masters, parameters in zip(own.get("fp32_groups", ()), own.get("fp16_groups", ()), strict=False):
        yield from zip(masters, parameters, strict=True)


class DeepSpeed(Adapter):
    shards_weights = True

    def __init__(self) -> None:
        self._engines: list[Any] = []
        self._skipped = 0

    def meet(self, module: nn.Module) -> None:
        if any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__) and module not in self._engines:
            self._engines.append(module)
            self.moves_gradients |= bool(list(self.masters()))

    def _optimizers(self) -> list[Any]:
        return [engine.optimizer for engine in self._engines if engine.optimizer is not None]

    def parts(self, module: nn.Module, held: dict[str, Part]) -> dict[str, Part]:
        for name, part in held.items():
            parameter: Any = part.tensor
            if getattr(parameter, "ds_tensor", None) is not None:
                fields = {"whole": list(parameter.ds_shape), "first": _partition(parameter)[0], "gathered": True}
                held[name] = Part(parameter, functools.partial(_held_values, parameter), fields)
        return held

    def compute_type(self) -> torch.dtype | None:
        casting = (e for e in self._engines if hasattr(e, "torch_autocast_enabled") and e.torch_autocast_enabled())
        return next((engine.torch_autocast_dtype() for engine in casting), None)

    def weights_changed(self) -> None:
        for optimizer in self._optimizers():
            if hasattr(optimizer, "_partition_all_parameters"):  # small parameters stay gathered
                optimizer._partition_all_parameters()

    def masters(self) -> Iterable[tuple[Tensor, Tensor]]:
        return [pair for optimizer in self._optimizers() for pair in _masters(optimizer) if pair[1] is not None]

    def clip_settings(self) -> Iterable[tuple[Any, str]]:
        for engine in self._engines:
            wrapped = hasattr(engine.optimizer, "clip_grad")
            yield (engine.optimizer, "clip_grad") if wrapped else (engine._config, "gradient_clipping")

    def loss_scale(self) -> float | None:
        for engine in self._engines:
            if engine.fp16_enabled() and engine.optimizer is not None:
                scaler = getattr(engine.optimizer, "loss_scale_config", engine.optimizer)
                return float(getattr(scaler, "cur_scale", None) or engine.optimizer.loss_scale)
        return None

    def skipped_step(self) -> bool:
        before, self._skipped = self._skipped, sum(engine.skipped_steps for engine in self._engines)
        return self._skipped > before
