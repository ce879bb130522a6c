"""A loss in fp32 moves in steps that would drown a faint weight's slope, and one number hardly shows its own error.

So a replay keeps each scalar in finer form too: some values in fp64, each from a part of the batch, whose mean it is.
The program never sees them. They are filed under the fp32 value, which outlasts copies, views and wrappers.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from ..tensors import PLAIN, has_values, local
from .record import total

BUCKETS = 32
ARITHMETIC = re.compile(r"_*[ir]?(add|sub|mul|div|truediv|neg)_*")
# Of these, the mean is the sum of the parts over a count that the weights do not change.
LOSSES = re.compile(r"(binary_)?cross_entropy.*|kl_div|(nll|mse|l1|smooth_l1|huber)_loss")
LARGEST_WIDENED = 1 << 22  # values of a loss function's input; a larger one has enough parts to hide their rounding
CANCELLED = 0.01  # of the parts' sizes: a smaller sum does not show what it was divided by
SAME = 1e-5


def _number(value: Any) -> float | None:
    is_scalar = type(value) is Tensor and not value.dim() and not value.is_complex() and has_values(value)
    return float(value.detach()) if is_scalar else None


def _parts(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """What a sum, a mean or a loss function has just added up."""
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not args or not all(type(tensor) in PLAIN and has_values(tensor) for tensor in given):
        return None
    if name in ("sum", "mean"):
        return local(args[0])
    if not LOSSES.fullmatch(name) or "reduction" not in kwargs:
        return None

    def wider(value: Any) -> Any:
        fits = isinstance(value, Tensor) and args[0].numel() <= LARGEST_WIDENED and value.device.type != "mps"
        return value.double() if fits and value.is_floating_point() else value

    with torch.no_grad():
        options = {key: wider(value) for key, value in kwargs.items()} | {"reduction": "none"}
        return func(*map(wider, args), **options)  # type: ignore[no-any-return]


class Scalars:
    def __init__(self) -> None:
        self._finer: dict[float | None, Tensor] = {}

    def finer(self, tensor: Tensor) -> Tensor | None:
        return self._finer.get(_number(tensor))

    def keep(self, result: Any, finer: Tensor | None) -> None:
        if finer is not None and (own := _number(result)) and math.isclose(own, float(finer.mean()), rel_tol=SAME):
            self._finer[own] = finer

    def arithmetic(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Before the call, which may work in place. One coarse operand makes the result coarse."""
        if not self._finer or not ARITHMETIC.fullmatch(name) or any(isinstance(v, Tensor) for v in kwargs.values()):
            return None
        buckets, means = list(args), list(args)
        for index, value in ((index, value) for index, value in enumerate(args) if isinstance(value, Tensor)):
            number = _number(value)
            finer = self._finer.get(number) if value.requires_grad else None
            if finer is None and (number is None or value.requires_grad):
                return None
            own = torch.tensor([number] * BUCKETS, dtype=torch.float64, device="cpu") if finer is None else finer
            buckets[index], means[index] = own.clone(), own.mean()
        found: Tensor = func(*buckets, **kwargs)
        return found - found.mean() + func(*means, **kwargs)  # type: ignore[no-any-return]

    @staticmethod
    def reduction(func: Any, name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, float] | None:
        """Sums of the parts, and the factor from their mean to the result: NaN if that does not show."""
        if not (name in ("sum", "mean") or LOSSES.fullmatch(name)) or (number := _number(result)) is None:
            return None
        if (parts := _parts(func, name, args, kwargs)) is None or not parts.numel():
            return None
        sums = torch.stack([total(chunk) for chunk in parts.reshape(-1).tensor_split(BUCKETS)]).cpu()
        shows = abs(float(sums.sum())) > CANCELLED * float(total(parts.abs()))
        return sums, number / float(sums.mean()) if shows else math.nan
