"""Finds the passes that draw from NumPy's or Python's generators."""

import functools
import hashlib
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import patches
from ..model import live
from ..patches import Function
from .context import Component, Context, Pass

MIXED_SHARE = 0.7  # not a half, which would treat both samples alike


class _Generator(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    seeded: Callable[[int], Any]  # its state after a seed


def _of_python(generator: Any) -> _Generator:
    return _Generator(generator.getstate, generator.setstate, lambda seed: random.Random(seed).getstate())


def _of_numpy(numpy: Any, generator: Any) -> _Generator:
    if not isinstance(generator, numpy.Generator):
        return _Generator(generator.get_state, generator.set_state, lambda seed: numpy.RandomState(seed).get_state())
    bits = generator.bit_generator
    return _Generator(
        lambda: bits.state, functools.partial(setattr, bits, "state"), lambda seed: type(bits)(seed).state
    )


def _find(root: Any) -> list[_Generator]:
    """Python's other generators are those of libraries, as for the names of temporary files."""
    held = (value for node in root.tree() if node.module is not None for value in vars(node.module).values())
    found = [_of_python(one) for one in (random, *(value for value in held if type(value) is random.Random))]
    if numpy := sys.modules.get("numpy.random"):
        shared = numpy.get_state.__self__
        kinds = numpy.Generator, numpy.RandomState
        others = (thing for thing in live.instances(*kinds) if type(thing) in kinds)
        found += [_of_numpy(numpy, one) for one in dict.fromkeys((shared, *others))]
    return found


class HostDraws(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._generators: list[_Generator] = []
        self._own: list[Any] = []  # the states that the program had, where a rerun has seeded them
        self._before: list[bytes] = []
        self._pass: Pass | None = None  # a training pass stays open until its result is used
        self._share = b""  # the latest, until a pass has used it
        if self.record.plan.steer:
            patches.connect(share=self._draw_share)

    def _draw_share(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Mixup draws one number for the batch, and keeps it for the loss. No pinned tensor holds it."""
        share = original(*args, **kwargs)
        if getattr(share, "shape", ()) != ():
            return share
        share = share * 0 + MIXED_SHARE if self.record.plan.host_seeded else share
        self._share = repr(float(share)).encode()
        return share

    def before_pass(self, current: Pass) -> None:
        self.close(counts=False)
        self._generators = self._generators or _find(current.root)
        if self.record.plan.host_seeded:
            self._own = [generator.get() for generator in self._generators]
            self.seed()
        self._pass, self._before = current, self._states()

    def seed(self) -> None:
        """Every rank and micro-batch then draws what the reference does."""
        for generator in self._generators:
            generator.put(generator.seeded(self.record.step))

    def has_moved(self) -> bool:
        return self._pass is not None and self._states() != self._before

    def after_pass(self, current: Pass) -> None:
        self._report()
        if not current.in_step:
            self.close(counts=False)

    def close(self, counts: bool) -> None:
        """`counts`: what was drawn since the pass returned went into its result, and was not the next batch."""
        if counts:
            self._report()
        for generator, state in zip(self._generators, self._own, strict=False):
            generator.put(state)
        self._share = self._share if self._pass is None else b""
        self._pass, self._own = None, []

    def _report(self) -> None:
        if self._pass is None or self._pass.id < 0:
            return
        moved = [now for now, before in zip(self._states(), self._before, strict=True) if now != before]
        if moved or self._share:
            state = hashlib.sha256(b"".join([self._share, *sorted(moved)])).hexdigest()[:16]
            self.record.event("host_random", {"pass": self._pass.id, "state": state})

    def _states(self) -> list[bytes]:
        return [pickle.dumps(generator.get()) for generator in self._generators]
