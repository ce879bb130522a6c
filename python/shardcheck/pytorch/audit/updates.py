"""Samples of what an optimizer reads and writes, from which the judge repeats its step."""

from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

from ...recorder.record import Fields
from .. import placements
from ..model import settings
from ..model.masters import Masters
from ..observe.context import Update
from ..record import LABELS
from ..tensors import has_values, local
from .record import samples

STATE = ("exp_avg", "exp_avg_sq", "momentum_buffer")
MOST_TENSORS = 16  # of a group


def slow_down(update: Update, times: float) -> None:
    for group in update.optimizer.param_groups:
        if isinstance(own := group.get("lr"), float):
            group["lr"] = own / times
            update.undo.callback(group.__setitem__, "lr", own)


def before(optimizer: Optimizer, masters: Masters) -> Iterator[tuple[Tensor, Fields]]:
    kind = type(optimizer)
    for group in optimizer.param_groups:
        stepped = [t for t in group["params"] if t.grad is not None and has_values(t) and has_values(t.grad)]
        for tensor in stepped[:: len(stepped) // MOST_TENSORS + 1]:
            shape, state = local(tensor).shape, optimizer.state.get(tensor, {})
            if not (runs := masters.runs(tensor)) or tensor.grad.is_sparse or local(tensor.grad).shape != shape:
                continue
            if placements.summand(tensor.grad)[1]:  # the step itself sums it over the ranks
                continue
            held = {name: state[name] for name in STATE if isinstance(state.get(name), Tensor)}
            fields = {name: samples(value) for name, value in held.items() if has_values(value)}
            yield (
                tensor,
                fields
                | {
                    "class": f"{kind.__module__}.{kind.__name__}",
                    "parameter": runs[0].parameter.id,
                    "dtype": LABELS.get(tensor.dtype),
                    "settings": settings.of_group(group),
                    "steps": float(state.get("step", group.get("step", 0))),
                    "scale": None if (scale := getattr(optimizer, "grad_scale", None)) is None else float(scale),
                    "weight": samples(tensor),
                    "gradient": samples(tensor.grad),
                },
            )
