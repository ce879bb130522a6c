"""What lets two right optimizers make different updates: random numbers, and state that is quantised in blocks."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import randomness

STOCHASTIC = re.compile(r"stochastic.?(round|fp)", re.IGNORECASE)
NAMED_BITS = re.compile(r"([1-8])bit|fp(8)", re.IGNORECASE)


class Draws:
    """Tells whether an optimizer has drawn random numbers since this was made."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._held = [value for value in vars(optimizer).values() if isinstance(value, torch.Generator)]
        self._before = randomness.mark(self._held)

    def happened(self) -> bool:
        # A fused kernel may keep its own seed, and then only its switch shows.
        switches = (vars(self._optimizer), *self._optimizer.param_groups)
        return randomness.mark(self._held) != self._before or any(
            value is True and STOCHASTIC.search(str(name)) for owner in switches for name, value in owner.items()
        )


def _stored(value: Any) -> Iterator[Tensor]:
    """The plain tensors behind a state, which may be a DTensor of a quantised subclass."""
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _stored(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value


def state_bits(optimizer: Optimizer, group: dict[str, Any]) -> int | None:
    """The bits for each value of the group's coarsest state, if that is stored in bytes."""
    named = NAMED_BITS.search(type(optimizer).__name__)
    found = [int(named[1] or named[2])] if named else []
    for weight in group["params"]:
        for value in optimizer.state.get(weight, {}).values():
            for stored in _stored(value):
                if stored.element_size() == 1 and stored.dtype != torch.bool:
                    count = next(_stored(weight)).numel()
                    found += [bits for bits in (8, 4) if count > 1 and stored.numel() * 8 // count == bits]
    return min(found, default=None)
