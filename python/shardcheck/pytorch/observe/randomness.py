"""Finds the modules and optimizers that draw random numbers."""

import re
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import compat, patches
from ..patches import Function, argument
from ..tensors import first_floating
from .context import Component, Context, Frame, Pass, guarded, stack
from .host_draws import HostDraws

Argument = tuple[int, str, Any]  # its position, name and default
STOCHASTIC = re.compile(r"stochastic.?(round|fp)", re.IGNORECASE)
SEED_RANGE = 1 << 16  # one integer from a range as wide as this is a seed

# Each function's rate, and its switch for training.
DROPOUTS: dict[str, tuple[Argument, Argument]] = {
    **{f"dropout{axes}": ((1, "p", 0.5), (2, "training", True)) for axes in ("", "1d", "2d", "3d")},
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), ((1, "p", 0.5), (2, "training", False))),
    **dict.fromkeys(("dropout_", "native_dropout"), ((1, "p", 0), (2, "train", True))),
    "scaled_dot_product_attention": ((4, "dropout_p", 0), (99, "", True)),
    "multi_head_attention_forward": ((10, "dropout_p", 0), (13, "training", True)),
}
_own_stream_draws = 0  # calls of `randint` with a generator of the caller's


def _around(current: Pass) -> Frame:
    """Stands for the program's own code between the calls of modules."""
    return Frame(current.root.parent or current.root, current)


def _position(generator: torch.Generator) -> Any:
    if generator.device.type == "cuda":
        return generator.get_offset()
    return generator.get_state()


def _device_generators() -> list[torch.Generator]:
    return [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []


def positions(others: list[torch.Generator]) -> tuple[Any, ...]:
    """A value that changes with any draw from these generators or from a default one."""
    found = ((one.initial_seed(), _position(one)) for one in (torch.default_generator, *_device_generators(), *others))
    return tuple((seed, at if isinstance(at, int) else bytes(at.tolist())) for seed, at in found)


def mark(optimizer: Optimizer) -> tuple[Any, ...]:
    held = [value for value in vars(optimizer).values() if isinstance(value, torch.Generator)]
    return _own_stream_draws, positions(held)


def is_seed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For `randint`: one large integer is a seed for a stream of its own, and only what that stream draws counts."""
    size = kwargs.get("size", args[-1] if args else None)
    return size in ((), (1,), [], [1]) and any(isinstance(bound, int) and bound >= SEED_RANGE for bound in args)


def dropout_rate(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rate, switch = DROPOUTS[name]
    # `torch.dropout` calls its switch `train`, and `F.dropout` calls it `training`.
    return argument(args, kwargs, *rate) if kwargs.get("train", argument(args, kwargs, *switch)) else 0


def rounds_stochastically(optimizer: Optimizer) -> bool:
    """A fused kernel may keep its own seed, and then only its switch shows."""
    switches = (item for owner in (vars(optimizer), *optimizer.param_groups) for item in owner.items())
    return any(value is True and STOCHASTIC.search(str(name)) for name, value in switches)


class Randomness(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._generators = [torch.default_generator]
        self._positions: dict[tuple[int, int], Any] = {}  # by generator and seed, as trackers swap streams in
        self._blamed: set[tuple[int, int, bool]] = set()
        self._drew_outside = False
        self.missed_some = False  # so the draws cannot all be replayed
        self.host = HostDraws(context)
        self.structure.on_first_use.append(self._watch)
        patches.connect(set_generator=self.unnoticed, randint=self._draw_integers)
        if not self.record.plan.dropout_off:
            patches.connect(dropout=self.dropout)

    def _watch(self, module: nn.Module, _: int) -> None:
        self._generators += [value for value in vars(module).values() if isinstance(value, torch.Generator)]

    def dropout(self, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        # A compiler traces its own patterns of attention with dropout, on tensors without values.
        if self.record.is_open and dropout_rate(name, args, kwargs) and first_floating((args, kwargs)) is not None:
            self.drew(recorded=False)  # which generator it uses does not matter here
        return original(*args, **kwargs)

    @guarded
    def drew(self, recorded: bool) -> None:
        """`recorded`: the trace holds the values, so they can be compared and replayed."""
        if self.progress.latest is None or compat.in_backward() or self.record.stepped:
            return
        if recorded and not stack.frames:
            self._drew_outside = True  # what comes next tells whether that was for the loss
        else:
            self._blame(stack.innermost() or _around(self.progress.latest), recorded=recorded)

    def unnoticed(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Call a function that moves a generator, and is no noise."""
        self.poll(stack.innermost())
        result = original(*args, **kwargs)
        self.poll(None)
        return result

    def apart(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """The same, for noise that its caller accounts for."""
        if not stack.frames and not compat.in_backward():
            self.poll(self._between_modules())
        return self.unnoticed(original, *args, **kwargs)

    def _draw_integers(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        global _own_stream_draws
        _own_stream_draws += kwargs.get("generator") is not None
        if patches.in_compiled_code():
            return original(*args, **kwargs)
        if is_seed(args, kwargs) or not stack.frames:  # the latter picks samples, as in fetching the next batch early
            return self.unnoticed(original, *args, **kwargs)
        return original(*args, **kwargs)

    @guarded
    def poll(self, running: Frame | None, in_loss: bool = False) -> None:
        """Blame `running`, the call whose own code has run since the last poll, if a generator has moved."""
        if running is None:
            self._positions.clear()
        moved = False
        for generator in (*self._generators, *_device_generators()):
            key, now = (id(generator), generator.initial_seed()), _position(generator)
            before = self._positions.get(key, now)
            moved |= before != now if isinstance(now, int) else not torch.equal(before, now)
            self._positions[key] = now
        if moved and running is not None:
            self._blame(running, in_loss)

    def poll_at_call(self, running: Frame | None, inner: bool) -> None:
        routine = self.progress.routine
        if not inner or not routine.begun or routine.draws:
            self.poll(running)

    def _between_modules(self) -> Frame | None:
        latest = self.progress.latest
        awaits_backward = self.progress.pass_count > self.progress.passes_before_backward
        return _around(latest) if latest and latest.in_step and awaits_backward else None

    def poll_outside_modules(self, goes_on: bool, in_loss: bool = False) -> None:
        """Before a pass or a backward. If a result `goes_on`, the program's own code may have added noise to it."""
        frame = self._between_modules()
        if frame and self._drew_outside:
            self._blame(frame, in_loss, recorded=True)
        if frame and goes_on:
            self.poll(frame, in_loss)
        self._drew_outside = False
        self.host.close(counts=goes_on)

    def _blame(self, frame: Frame, in_loss: bool = False, recorded: bool = False) -> None:
        if frame.again or frame.owner is None or frame.owner.id < 0:
            return
        self.missed_some |= frame.owner.training and not recorded
        key = frame.owner.id, self.structure.identify(frame.node or frame.owner.root), recorded
        if key not in self._blamed:
            self._blamed.add(key)
            self.progress.routine.draws = True
            flags = {"in_loss": in_loss or None, "recorded": recorded or None}
            self.record.event("random", {"pass": key[0], "module": key[1], **flags})
