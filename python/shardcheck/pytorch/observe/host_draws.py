"""Finds the passes that draw from NumPy's or Python's generators."""

import functools
import gc
import hashlib
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .context import Component, Context, Pass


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
        others = (thing for thing in gc.get_objects() if type(thing) in (numpy.Generator, numpy.RandomState))
        found += [_of_numpy(numpy, one) for one in dict.fromkeys((shared, *others))]
    return found


class HostDraws(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._generators: list[_Generator] = []
        self._own: list[Any] = []  # the states that the program had, where a rerun has seeded them
        self._before: list[bytes] = []

    def before_pass(self, current: Pass) -> None:
        self._generators = self._generators or _find(current.root)
        if self.record.plan.host_seeded:  # every rank and micro-batch then draws what the reference does
            self._own = [generator.get() for generator in self._generators]
            for generator in self._generators:
                generator.put(generator.seeded(self.record.step))
        self._before = self._states()

    def after_pass(self, current: Pass) -> None:
        moved = [now for now, before in zip(self._states(), self._before, strict=False) if now != before]
        if moved and current.id >= 0:
            state = hashlib.sha256(b"".join(sorted(moved))).hexdigest()[:16]
            self.record.event("host_random", {"pass": current.id, "state": state})
        for generator, state in zip(self._generators, self._own, strict=False):
            generator.put(state)
        self._own, self._before = [], []

    def _states(self) -> list[bytes]:
        return [pickle.dumps(generator.get()) for generator in self._generators]
