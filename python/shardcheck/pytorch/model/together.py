"""Most weights and gradients are plain tensors in the form that was declared. For those an address says everything,
so a run with sketches passes them all to the recorder in one call, and a GPU gets few launches."""

from collections.abc import Iterable

from torch import Tensor

from .. import compat
from ..record import TensorRecord
from ..tensors import has_form
from .structure import Parameter

Held = dict[Parameter, Tensor]


def plain(held: Iterable[tuple[Parameter, Tensor | None]]) -> Held:
    with compat.without_function_modes():
        return {p: tensor for p, tensor in held if tensor is not None and has_form(tensor, p.form)}


def call(record: TensorRecord, what: str, held: Held, norms: list[float] | None = None) -> Held:
    """Returns those that the recorder has dealt with. `what` is `weight`, `grad` or `stand_in`."""
    if not held:
        return {}
    devices = {parameter.form[-1] for parameter in held}
    with compat.without_function_modes():
        addresses = list(map(Tensor.data_ptr, held.values()))
    if len(devices) > 1 or len(set(addresses)) < len(held):  # a shared gradient gets its stand-ins in turn
        return {}
    done = record.together(what, [parameter.id for parameter in held], addresses, norms, devices.pop())
    return held if all(done) else dict(item for item, taken in zip(held.items(), done, strict=True) if taken)
