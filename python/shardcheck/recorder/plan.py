"""The plan file, which src/trace/plan.h defines. The recorder checks its version."""

import json
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Plan:
    path: str
    folder: str
    steps: int
    from_step: int = 1  # negative for the first epoch's end
    watch_replicas: int = 0
    audit: int = 0
    deals: bool = False
    stop: bool = False
    steer: bool = False
    stir: bool = False
    twin: int = 0
    pins: str | None = None
    dropout_off: bool = False
    norms_frozen: bool = False
    host_seeded: bool = False
    replay_draws: bool = False
    in_fp32: bool = False
    less_capture: bool = False
    reference: str | None = None
    of_test: bool = False
    parts: int = 0
    focus_step: int = 0
    shaken: bool = False
    follow: bool = False
    rotary: int = 0
    resumes: bool = False
    seams: int = 0
    segment: int = 0  # which no file holds: see segments.py

    @property
    def is_test(self) -> bool:
        return self.reference is not None and (not self.twin or self.of_test)

    @classmethod
    def read(cls, path: str) -> "Plan":
        with open(path, encoding="utf-8") as file:
            written = json.load(file) | {"path": path}
        return cls(**{field.name: written[field.name] for field in fields(cls) if field.name in written})
