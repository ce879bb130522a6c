"""Runs `check` on a row, grades its report, and adds the grades up."""

import json
import re
import shlex
import subprocess
import tempfile

from .case import command

COLUMNS = ("rows", "right", "crashes", "false bug", "false rounding", "inconclusive", "placed")


def answer(report):
    behind = report.get("after_alignment") if report["verdict"] == "setup" else None
    return report["verdict"] + (f">{behind['verdict']}" if behind else "")


def first_bug(report):
    findings = report["findings"] + (report.get("after_alignment") or {}).get("findings", [])
    return next((finding for finding in findings if finding["class"] == "bug"), {})


def grade(case, report):
    """`right`, or the worst thing that is wrong with the report."""
    if "verdict" not in report:
        return "CRASH"
    given = answer(report)
    if not {given, report["verdict"]} & set(case.accept.split(",")):
        if given.endswith("bug"):
            return "FALSE BUG"
        if given == "rounding" or (given == "setup>rounding" and case.truth == "bug"):
            return "FALSE ROUNDING"
        return "INCONCLUSIVE" if given.endswith("inconclusive") else "WRONG VERDICT"
    if given == "bug" and not re.search(case.place, first_bug(report).get("tensor") or ""):
        return "MISPLACED"
    return "right" if re.search(case.mention, json.dumps(report)) else "CAUSE NOT NAMED"


def check(case, launcher, variables, shardcheck, keep=None):
    ref, test = (shlex.join(command(line, launcher)) for line in (case.ref, case.test))
    with tempfile.TemporaryDirectory() as scratch:
        out = keep / case.id.replace("/", "-") if keep else "out"
        words = [shardcheck, "check", "--json", "--timeout", "600", "-o", out, "--ref", ref, "--test", test]
        done = subprocess.run(
            [*words, *case.flags.split()], cwd=scratch, env=variables, capture_output=True, check=False
        )
    report = json.loads(done.stdout or "null") or {"failure": {"message": f"exit {done.returncode} and no report"}}
    result = {"outcome": grade(case, report), "answer": "", "report": report}
    if "failure" in report:
        return result | {"detail": report["failure"]["message"]}
    cause = first_bug(report) or next(iter(report["findings"]), {})
    place = (str(cause[key]) for key in ("kind", "phase", "tensor") if cause.get(key))
    return result | {"answer": answer(report), "detail": " ".join([answer(report), *place])}


def counts(graded):
    """A bug counts towards `placed` if its row names a place. An `inconclusive` counts even if it is accepted."""
    outcomes = [result["outcome"] for _, result in graded]
    located = [result for case, result in graded if case.truth == "bug" and case.place]
    placed = sum(result["answer"] == "bug" and result["outcome"] != "MISPLACED" for result in located)
    return (
        len(graded),
        *map(outcomes.count, ("right", "CRASH", "FALSE BUG", "FALSE ROUNDING")),
        sum(result["answer"].endswith("inconclusive") for _, result in graded),
        f"{placed} of {len(located)}",
    )


def table(graded):
    """Markdown, from pairs of a case and its result."""
    groups = {
        name: [pair for pair in graded if pair[0].table == name] for name in sorted({case.table for case, _ in graded})
    }
    groups |= {"all": graded, "of which held out": [pair for pair in graded if pair[0].is_held_out]}
    lines = [
        ("", *COLUMNS),
        ("---",) * (len(COLUMNS) + 1),
        *((name, *counts(pairs)) for name, pairs in groups.items() if pairs),
    ]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
