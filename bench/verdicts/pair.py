"""Two commands and their right answer, whichever program they run."""

from collections.abc import Callable
from dataclasses import dataclass


def anywhere(phase: str, tensor: str) -> bool:
    return True


@dataclass(frozen=True)
class Pair:
    name: str
    source: str  # engine or pytorch
    precision: str
    ref: str
    test: str
    expected: str = "rounding"
    kind: str | None = None
    is_place: Callable[[str, str], bool] = anywhere
    steps: int = 3
    thorough: bool = True
    trace: str = "full"
    by_logs: bool = False  # the difference is in no tensor, so `logs` judges it
    scale_error: float | None = None

    @property
    def id(self) -> str:
        return f"{self.name} {self.precision}{'' if self.thorough else ' no-thorough'}"
