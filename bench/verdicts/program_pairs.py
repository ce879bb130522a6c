"""The labelled pairs of PyTorch programs from tests/support/harness, in shapes that the seed picks."""

import random
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from tests.support.harness.case import Case, Shape
from tests.support.harness.cases import BY_ID, CASES

from .pair import Pair

Launcher = Callable[[int], list[str]]

PRECISIONS = ("fp32", "bf16")
DEPTHS_AND_WIDTHS = [(3, 32), (3, 96), (4, 32), (4, 64)]  # the tests use a depth of 2
SCALE_ERRORS = {"fp32": [5e-6, 2e-5, 5e-5, 1e-4], "bf16": [3e-3, 5e-3, 7e-3, 1e-2, 1.5e-2]}


def shape_for(case: Case, precision: str, seed: int) -> Shape:
    """Cases with one reference get one shape, so that they share its trace."""
    draw = random.Random(f"{seed} {precision} {case.ref}")
    return Shape(precision, draw.randrange(1, 1 << 20), *draw.choice(DEPTHS_AND_WIDTHS))


def pair(case: Case, precision: str, seed: int, launcher: Launcher) -> Pair:
    shape = shape_for(case, precision, seed)

    def is_place(phase: str, tensor: str) -> bool:
        return case.accepts_place(phase, tensor, shape)

    commands = case.commands(launcher, shape)
    return Pair(case.id, "pytorch", precision, *commands, case.verdict, case.kind, is_place, case.steps)


def labelled(verdict: str, seed: int, launcher: Launcher) -> Iterator[Pair]:
    for case in CASES:
        for precision in PRECISIONS:
            if case.verdict == verdict and precision in case.precisions:
                yield pair(case, precision, seed, launcher)


def setups(seed: int, launcher: Launcher) -> Iterator[Pair]:
    yield from labelled("setup", seed, launcher)
    for precision in PRECISIONS:
        logged = pair(BY_ID["gpt-logged_value_differs-healthy"], precision, seed, launcher)
        yield replace(logged, name="gpt-logged_value_differs", expected="setup", by_logs=True)


def scaled_gradients(seed: int, launcher: Launcher) -> Iterator[Pair]:
    wrapper = str(Path(__file__).with_name("scale_gradients.py"))
    for name in ("gpt-tp2-healthy", "llama-ddp2-healthy"):
        for precision, errors in SCALE_ERRORS.items():
            healthy = pair(BY_ID[name], precision, seed, launcher)
            start = launcher(BY_ID[name].test.world_size)
            for error in (sign * size for size in errors for sign in (1, -1)):
                test = shlex.join([*start, wrapper, str(1 + error), *shlex.split(healthy.test)[len(start) :]])
                fields = {"expected": "bug", "kind": "grad_wrong_divisor", "scale_error": error}
                yield replace(healthy, name=f"{name.removesuffix('-healthy')} {error:+g}", test=test, **fields)
