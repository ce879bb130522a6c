"""A verdict as Python values. The C library has made every judgement in it."""

from __future__ import annotations

import json
from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any, Literal

from . import library

Answer = Literal["rounding", "bug", "setup", "inconclusive", "consistent"]
Phase = Literal["init", "input", "forward", "loss", "backward", "grad", "norm", "update"]
Format = Literal["text", "json", "html", "junit", "markdown"]
FORMATS: tuple[Format, ...] = ("text", "json", "html", "junit", "markdown")  # in the order of sc_report_format


@dataclass(frozen=True)
class Finding:
    answer: Answer  # `class` in the JSON
    kind: str
    what: str
    tensor: str | None
    step: int
    phase: Phase
    ranks: tuple[int, ...]
    error: float | None
    limit: float | None
    factor: float | None
    next: str
    source: str | None = None  # "file.py:123", in the test's code
    collectives: str | None = None  # those that ran there, where one may be missing or extra
    token: tuple[int, int] | None = None  # in a language model: the sequence, and the position in it


@dataclass(frozen=True)
class Resolution:
    """How large a fault could have hidden. The limits are relative."""

    median: float
    worst: float
    tensor: str  # that has the worst
    factor: float | None  # the smallest that would have been found on any one gradient
    between_blocks: float | None  # in what one block hands to the next, where blocks were tested alone


@dataclass(frozen=True)
class Probe:
    name: str
    outcome: Literal["passed", "failed", "not applicable"]
    text: str  # what it showed, or why it does not apply


@dataclass(frozen=True)
class Verdict:
    verdict: Answer
    summary: str
    evidence: Literal["tensors", "sketches", "logs", "probes"]
    findings: tuple[Finding, ...]  # the first cause comes first
    coverage: float | None  # the part of the parameters that was compared
    unmatched: tuple[str, ...]
    notes: tuple[str, ...]
    next: str | None
    after_alignment: Verdict | None
    _reports: dict[Format, str] = field(repr=False, compare=False)
    resolution: Resolution | None = None  # where the runs agree
    uncompared: tuple[str, ...] = ()  # buffers and untrained weights that were not shown to agree
    probes: tuple[Probe, ...] = ()  # of an audit

    def __bool__(self) -> bool:
        """True only for `rounding` and `consistent`, so that `assert verdict` cannot pass by accident."""
        return self.verdict in ("rounding", "consistent")

    def __str__(self) -> str:
        return self.report()

    def report(self, format: Format = "text") -> str:
        """What the command prints or writes. That of `after_alignment` is the whole report that it is part of."""
        if format not in FORMATS:
            raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
        return self._reports[format]


def _finding(item: dict[str, Any]) -> Finding:
    error, limit, factor = (None if item[key] is None else float(item[key]) for key in ("error", "limit", "factor"))
    place = (item["tensor"], item["step"], item["phase"], tuple(item["ranks"]))
    code = (item["source"], item.get("collectives"))
    token = (item["token"]["sequence"], item["token"]["position"]) if "token" in item else None
    return Finding(item["class"], item["kind"], item["what"], *place, error, limit, factor, item["next"], *code, token)


def _verdict(document: dict[str, Any], reports: dict[Format, str]) -> Verdict:
    return Verdict(
        verdict=document["verdict"],
        summary=document["summary"],
        evidence=document["evidence"],
        findings=tuple(map(_finding, document["findings"])),
        coverage=document["coverage"]["parameters"],
        unmatched=tuple(document["coverage"]["unmatched"]),
        uncompared=tuple(document["coverage"]["uncompared"]),
        notes=tuple(document["notes"]),
        next=document["next"],
        after_alignment=_verdict(document["after_alignment"], reports) if document["after_alignment"] else None,
        _reports=reports,
        probes=tuple(Probe(**item) for item in document.get("probes", ())),
        resolution=Resolution(**document["resolution"]) if document["resolution"] else None,
    )


def _render(handle: c_void_p, format: Format) -> str:
    parts: list[str] = []
    library.call("sc_verdict_report", handle, FORMATS.index(format), library.sink(parts.append))
    return "".join(parts)


def take(handle: c_void_p) -> Verdict:
    """Read an `sc_verdict *`, and free it."""
    try:
        reports = {format: _render(handle, format) for format in FORMATS}
    finally:
        library.load().sc_verdict_free(handle)
    return _verdict(json.loads(reports["json"]), reports)
