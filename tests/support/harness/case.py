"""A pair of runs with its right answer, and the commands that run it."""

import math
import shlex
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"
PRECISIONS = ("fp32", "bf16", "autocast", "fp16")


@dataclass(frozen=True)
class Shape:
    """What a caller may vary without changing a case's answer. Depth is at least 2, and width a multiple of 32."""

    precision: str = "fp32"
    seed: int = 0
    depth: int = 2
    width: int = 64

    def flags(self):
        return [word for name, value in vars(self).items() for word in (f"--{name}", str(value))]


@dataclass(frozen=True)
class Run:
    program: str
    flags: tuple[str, ...]

    def value(self, flag):
        return self.flags[self.flags.index(flag) + 1] if flag in self.flags else None

    @property
    def world_size(self):
        return math.prod(int(self.value(flag) or 1) for flag in ("--tp", "--cp", "--dp", "--pp"))

    def without_fault(self):
        at = self.flags.index("--fault")
        return replace(self, flags=self.flags[:at] + self.flags[at + 2 :])

    def command(self, launcher, *flags):
        """The run's own flags come last, and so win."""
        return [*launcher(self.world_size), str(PROGRAMS / f"{self.program}.py"), *flags, *self.flags]


@dataclass(frozen=True)
class Case:
    id: str
    layout: str
    ref: Run
    test: Run
    verdict: str
    kind: str | None = None  # of the bug, the set-up difference or the look-alike
    places: tuple[tuple[str, str], ...] = ()  # (phase, pattern of the reference's names); none: anywhere
    after_alignment: str | None = None  # None: no answer is required
    behind: str | None = None  # the set-up difference that hides the bug
    precisions: tuple[str, ...] = PRECISIONS
    steps: int = 3  # for `check --steps`

    def commands(self, launcher, shape=Shape()):
        """The strings for `--ref` and `--test`. Two more steps than are checked leave room for a skipped one."""
        flags = [*shape.flags(), "--steps", str(self.steps + 2)]
        return shlex.join(self.ref.command(launcher, *flags)), shlex.join(self.test.command(launcher, *flags))

    def accepts_place(self, phase, tensor, shape):
        layers = {"last": shape.depth - 1, "depth": shape.depth, "half": (shape.depth + 1) // 2}
        layers["before_half"] = layers["half"] - 1
        return not self.places or any(
            phase == wanted and fnmatchcase(tensor or "", pattern.format(**layers)) for wanted, pattern in self.places
        )
