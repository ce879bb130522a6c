"""Under ZeRO, DeepSpeed runs Muon before the optimizer's step, and leaves its update in the gradient's place.

So the gradients of those weights are taken, and steered, where Muon gets them. They are recorded with the others.
"""

import inspect
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .. import patches
from ..patches import Function, argument
from .context import Component, Context, guarded
from .steps import Steps

WEIGHT_VARIABLES = ("tensor", "param")  # only the calling code knows whose gradient it passes


def _deepspeed_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("deepspeed."):
        frame = frame.f_back
    return frame


class Muon(Component):
    def __init__(self, context: Context, steps: Steps) -> None:
        super().__init__(context)
        self.steps = steps
        patches.connect(muon=self._muon, muon_shards=self._muon_shards)

    def _muon(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        gradient = argument(args, kwargs, 0, "grad")
        if self.steps.skipping:
            for intervention in self.interventions:
                intervention.skipped_gradient(gradient)
        elif self.progress.update is None and (caller := _deepspeed_frame()):
            self._take_whole(caller, gradient)
        return original(*args, **kwargs)

    def _muon_shards(self, original: Function, optimizer: Any) -> Any:
        """Stage 3 gathers each matrix for one rank's Muon, and every rank must steer its own shard before that."""
        if optimizer.use_muon and not optimizer.offload_optimizer:
            for number, weights in enumerate(optimizer.fp16_groups):
                shards = optimizer.averaged_gradients[number] if optimizer.sub_groups_using_muon[number] else ()
                for weight, shard in zip(weights, shards, strict=False):
                    self._take(weight, shard, self.progress.loss_scale)
        return original(optimizer)

    @guarded
    def _take_whole(self, caller: FrameType, gradient: Tensor) -> None:
        weight: Any = next(filter(torch.is_tensor, map(caller.f_locals.get, WEIGHT_VARIABLES)), None)
        parameter = self.structure.parameter(weight)
        if parameter and "gathered" not in parameter.part.fields and weight.numel() == gradient.numel():
            unscaled = "offload" in caller.f_code.co_name
            self._take(weight, gradient, None if unscaled else self.progress.loss_scale)
        elif parameter not in self.progress.accumulation.taken:
            self.record.doubt("muon_unseen")

    @guarded
    def _take(self, weight: Tensor, gradient: Tensor, scale: float | None) -> None:
        parameter = self.structure.parameter(weight)
        if parameter is None or self.record.closing or (scale and not bool(gradient.isfinite().all())):
            return  # an overflow must reach the loss scaler
        if gradient.dim() == 1:
            gradient = gradient[: parameter.values.numel()]  # without a shard's padding
        self.progress.accumulation.taken[parameter] = gradient.float() / scale if scale else gradient.clone()
        for intervention in self.interventions:
            intervention.early_gradient(parameter, gradient)
