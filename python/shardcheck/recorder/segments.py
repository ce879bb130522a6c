"""A test that resumes goes on in a new record, in a folder `resumeN` of its trace. See src/trace/segments.h.

Every rank chooses that folder, and the step that it resumes after, from the earlier records alone.
"""

import dataclasses
import json
import os
from typing import Any

from ..inject import signs
from .plan import Plan


@dataclasses.dataclass
class Mark:
    """By which a step's start is known again. Either part may be missing."""

    weights: str | None
    count: float | None


def _folder(plan: Plan, number: int) -> str:
    first = os.path.dirname(plan.folder) if plan.segment else plan.folder
    return os.path.join(first, f"resume{number}") if number else first


def _events(folder: str, rank: int, *names: str) -> list[dict[str, Any]]:
    starts = tuple(f'{{"event": "{name}"'.encode() for name in names)
    try:
        with open(os.path.join(folder, f"rank{rank}.jsonl"), "rb") as index:
            return [json.loads(line) for line in index if line.startswith(starts) and line.endswith(b"\n")]
    except FileNotFoundError:
        return []


def next_of(plan: Plan) -> Plan:
    number = plan.segment + 1
    seams = max(plan.seams - 1, 0)
    return dataclasses.replace(plan, segment=number, folder=_folder(plan, number), from_step=1, pins=None, seams=seams)


def for_new_process(plan: Plan) -> Plan:
    while plan.steer and (plan.is_test or plan.seams):
        found = _events(plan.folder, 0, "mark", "close")
        if len(found) < 2 or not found[-1].get("steps"):
            break
        plan = next_of(plan)
    return plan


def _earlier_marks(plan: Plan, rank: int, world: int) -> dict[int, Mark]:
    """By the number of steps before each, in the order in which they were reached."""
    marks: dict[int, Mark] = {}
    for folder in (_folder(plan, number) for number in range(plan.segment)):
        opening, *found = _events(folder, 0, "open", "mark")
        if rank and opening["world"] == world:
            found = _events(folder, rank, "mark")
        after = opening.get("resumed_after", 0)
        marks = {steps: mark for steps, mark in marks.items() if steps < after}
        marks |= {after + event["step"] - 1: Mark(event.get("weights"), event.get("count")) for event in found}
    return marks


def _steps_before(marks: dict[int, Mark], own: Mark) -> int:
    """The last, unless the checkpoint is plainly an earlier one. 0 if it is older than the record."""
    last = max(marks)
    if own.count and own.count == marks[last].count:
        return last
    same_weights = [steps for steps, mark in marks.items() if steps and own.weights and mark.weights == own.weights]
    same_count = [steps for steps, mark in marks.items() if own.count and mark.count == own.count]
    too_old = own.count and own.count < (marks[min(marks)].count or 0)
    return max(same_weights or same_count, default=0 if too_old else last)


def settled(plan: Plan, rank: int, world: int, own: Mark) -> Plan | None:
    """The plan of a segment that is about to open, or None if it lies outside the steps to record."""
    with open(signs.PLAN, encoding="utf-8") as file:
        written = json.load(file)
    after = _steps_before(_earlier_marks(plan, rank, world), own)
    steps = written["steps"] - after
    if not plan.reference and not plan.seams:  # this launch only looks for the seams
        steps = 1
    if after < 1 or steps < 1:
        return None
    changes = {"folder": plan.folder, "steps": steps, "from_step": 1, "pins": None, "seams": plan.seams}
    path = signs.path(f"plan-resume{plan.segment}-rank{rank}.json")
    with open(path, "w", encoding="utf-8") as file:
        json.dump(written | changes | {"resumed_after": after}, file)
    return dataclasses.replace(plan, path=path, steps=steps)
