"""Finds the modules that draw random numbers, and switches dropout off."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...recorder.plan import Plan
from .. import state
from ..patches import Function, argument, with_argument, wrap

if TYPE_CHECKING:
    from ..session import Session
    from .calls import Frame

RATE_NAMES = re.compile(r"(.*_)?(p?drop(out)?|drop_?path)(_(p|prob|probability|rate|ratio))?")
# The owner and name of each function, its rate (position, name, default) and its switch for training.
_F = nn.functional
DROPOUTS: tuple[tuple[Any, str, tuple[int, str, float], tuple[int, str, bool]], ...] = (
    *((_F, f"dropout{suffix}", (1, "p", 0.5), (2, "training", True)) for suffix in ("", "1d", "2d", "3d")),
    *((_F, f"{kind}_dropout", (1, "p", 0.5), (2, "training", False)) for kind in ("alpha", "feature_alpha")),
    *((torch, name, (1, "p", 0), (2, "train", True)) for name in ("dropout", "dropout_", "native_dropout")),
    (_F, "scaled_dot_product_attention", (4, "dropout_p", 0), (99, "", True)),
    (_F, "multi_head_attention_forward", (10, "dropout_p", 0), (13, "training", True)),
)
_own_stream_draws = 0  # calls of `randint` with a generator of the caller's


def install(plan: Plan) -> None:
    for owner, name, rate, switch in DROPOUTS:
        wrap(owner, name, functools.partial(_dropout, plan.dropout_off, rate, switch))
    for owner in (torch, torch.cuda):
        for name in ("set_rng_state", "manual_seed"):
            wrap(owner, name, _set_generator)
    wrap(torch, "randint", _draw_integers)


def switch_off(module: nn.Module) -> None:
    """Zero the rates that a module holds, so that its own code and its recorded settings agree with ours."""
    drops = isinstance(module, nn.modules.dropout._DropoutNd) or re.search(
        "Drop|StochasticDepth", type(module).__name__
    )
    for name, value in list(vars(module).items()):
        if isinstance(value, float) and 0 < value < 1 and (RATE_NAMES.fullmatch(name) or (drops and name == "p")):
            setattr(module, name, 0.0)


def _dropout(
    off: bool,
    rate: tuple[int, str, float],
    switch: tuple[int, str, bool],
    original: Function,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if off:
        args, kwargs = with_argument(args, kwargs, rate[0], rate[1], 0.0)
    elif state.active() and argument(args, kwargs, *rate) and argument(args, kwargs, *switch):
        _drew()  # which generator it uses does not matter here
    return original(*args, **kwargs)


def _innermost() -> Frame | None:
    from .calls import stack

    return stack.frames[-1] if stack.frames else None


@state.guarded
def _drew(session: Session) -> None:
    from .calls import Frame

    latest = session.latest
    if latest is not None and not state.in_backward() and not session.stepped:
        session.randomness.blame(_innermost() or Frame(latest.root.parent or latest.root, latest))


def _set_generator(original: Function, *args: Any, **kwargs: Any) -> Any:
    if state.active() is None:
        return original(*args, **kwargs)
    _poll(_innermost())
    result = original(*args, **kwargs)
    _poll(None)
    return result


def _draw_integers(original: Function, *args: Any, **kwargs: Any) -> Any:
    """One large integer is a seed for a stream of its own, and only what that stream draws counts."""
    global _own_stream_draws
    _own_stream_draws += kwargs.get("generator") is not None
    size = kwargs.get("size", args[-1] if args else None)
    is_seed = size in ((), (1,), [], [1]) and any(isinstance(bound, int) and bound >= 1 << 16 for bound in args)
    picks_samples = state.active() is not None and _innermost() is None  # as in fetching the next batch early
    return _set_generator(original, *args, **kwargs) if is_seed or picks_samples else original(*args, **kwargs)


@state.guarded
def _poll(session: Session, frame: Frame | None) -> None:
    session.randomness.poll(frame)


def _position(generator: torch.Generator) -> Any:
    if generator.device.type == "cuda":
        return generator.get_offset()
    return generator.get_state()


def _device_generators() -> list[torch.Generator]:
    return [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []


def mark(held: list[torch.Generator]) -> list[Any]:
    """A value that changes with any draw from `held` or from a default generator."""
    positions = [_position(generator) for generator in (torch.default_generator, *_device_generators(), *held)]
    return [_own_stream_draws, *(at if isinstance(at, int) else bytes(at.tolist()) for at in positions)]


class Randomness:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._generators = [torch.default_generator]
        self._positions: dict[tuple[int, int], Any] = {}  # by generator and seed, as trackers swap streams in
        self._blamed: set[tuple[int, int]] = set()

    def watch(self, module: nn.Module) -> None:
        self._generators += [value for value in vars(module).values() if isinstance(value, torch.Generator)]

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
            self.blame(running, in_loss)

    def poll_at_call(self, running: Frame | None, inner: bool) -> None:
        routine = self.session.routine
        if not inner or not routine.begun or routine.draws:
            self.poll(running)

    def poll_outside_modules(self, in_loss: bool = False) -> None:
        """Before a result is used further: the program's own code may have added noise to it."""
        from .calls import Frame

        latest = self.session.latest
        if latest and latest.training and self.session.pass_count > self.session.backwards.passes_before:
            self.poll(Frame(latest.root.parent or latest.root, latest), in_loss)

    def blame(self, frame: Frame, in_loss: bool = False) -> None:
        if frame.again or frame.owner is None or frame.owner.id < 0:
            return
        key = frame.owner.id, self.session.structure.identify(frame.node or frame.owner.root)
        if key not in self._blamed:
            self._blamed.add(key)
            self.session.routine.draws = True
            self.session.recorder.event("random", {"pass": key[0], "module": key[1], "in_loss": in_loss or None})
