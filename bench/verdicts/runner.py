"""Judges pairs, and makes one record of each. Traces that are not kept go with their reference."""

import contextlib
import json
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shardcheck import Error
from tests.support.harness.run import SHARDCHECK, first_cause

from . import rules
from .pair import Pair

Record = dict[str, Any]


def report_of(*arguments: object) -> Record:
    done = subprocess.run([SHARDCHECK, *map(str, arguments), "--json"], capture_output=True, check=False)
    try:
        return json.loads(done.stdout)
    except ValueError:
        return {"failure": {"message": f"exit {done.returncode}: {done.stderr[-300:].decode(errors='replace')}"}}


def record_of(pair: Pair, report: Record) -> Record:
    fields = ("id", "source", "precision", "expected", "kind", "thorough", "trace", "scale_error", "ref", "test")
    record = {name: getattr(pair, name) for name in fields}
    if "failure" in report:
        return record | {"verdict": "failed", "placed": False, "named": False, "said": report["failure"]["message"]}
    cause, right = first_cause(report), report["verdict"] == pair.expected
    return record | {
        "verdict": report["verdict"],
        "placed": right and pair.is_place(cause.get("phase"), cause.get("tensor") or ""),
        "named": right and cause.get("kind") == pair.kind,
        "said": " ".join(str(cause[key]) for key in ("kind", "phase", "tensor", "step", "what") if cause),
        "error": cause.get("error"),
        "limit": cause.get("limit"),
        "after_alignment": (report["after_alignment"] or {}).get("verdict"),
    }


def file_name(pair: Pair) -> str:
    return re.sub(r"[^\w.+-]+", "_", pair.id)[:200]


class Reference:
    """One reference, recorded by the first pair that needs it."""

    def __init__(self, first: Pair, folder: Path, keep: bool) -> None:
        self.first, self.folder, self.stored, self.keep = first, folder, folder / "stored", keep

    def check(self, pair: Pair) -> tuple[Record, Path, Path]:
        """The report, and the two traces that it was made from."""
        flags = ["--test", pair.test, "--steps", pair.steps, "--trace", pair.trace]
        flags += [] if pair.thorough else ["--no-thorough"]
        latest = self.folder / (file_name(pair) if self.keep else "latest")
        output = latest if (self.stored / "twin1").is_dir() else self.stored
        shutil.rmtree(output, ignore_errors=True)
        looks_closer = pair.trace == "sketch" and pair.expected != "rounding"
        if output != self.stored and pair.expected != "setup" and not looks_closer:
            report = report_of("check", "--ref", self.stored, "-o", output, *flags)
            # Short of these, `check` may want to run the reference again, which needs its command.
            if report.get("verdict") in ("rounding", "bug") and not is_waiting_for_reference(report):
                return report, self.stored / "ref", output / "test"
        return report_of("check", "--ref", pair.ref, "-o", output, *flags), output / "ref", output / "test"

    def compare_logs(self, pair: Pair) -> Record:
        logs = [self.folder / "ref.log", self.folder / "test.log"]
        for command, log in zip((pair.ref, pair.test), logs, strict=True):
            log.write_bytes(subprocess.run(command, shell=True, capture_output=True, check=True).stdout)
        return report_of("logs", *logs, "--precision", pair.precision)

    @cached_property
    def losses(self) -> np.ndarray:
        return rules.free_losses(self.first.ref, self.first.source, self.folder)

    def alarms(self, pair: Pair, ref: Path, test: Path) -> dict[str, bool] | None:
        """None where a rule cannot be applied: the runs share too few steps, or one fails."""
        try:
            losses = rules.free_losses(pair.test, pair.source, self.folder)
            return rules.on_tensors(pair, ref, test) | rules.on_losses(self.losses, losses)
        except (Error, subprocess.SubprocessError):
            return None


def is_waiting_for_reference(report: Record) -> bool:
    return (report["after_alignment"] or {}).get("verdict") == "inconclusive"


def by_reference(pairs: Iterable[Pair]) -> list[list[Pair]]:
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.ref, pair.steps, pair.thorough].append(pair)
    return list(groups.values())


def judge(pairs: list[Pair], with_rules: bool = False, keep: Path | None = None) -> Iterator[Record]:
    """The pairs share their reference. With `keep`, their traces and reports stay in a folder under it."""
    with contextlib.nullcontext(keep) if keep else tempfile.TemporaryDirectory(prefix="verdicts-") as root:
        folder = Path(root) / file_name(pairs[0])
        folder.mkdir(parents=True, exist_ok=True)
        reference = Reference(pairs[0], folder, bool(keep))
        for pair in pairs:
            if pair.by_logs:
                report, alarms = reference.compare_logs(pair), None
            else:
                report, ref, test = reference.check(pair)
                alarms = reference.alarms(pair, ref, test) if with_rules else None
            if keep:
                (folder / f"{file_name(pair)}.json").write_text(json.dumps(report))
            yield record_of(pair, report) | {"alarms": alarms}
