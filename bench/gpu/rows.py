"""Checks a table of pairs with real launches, and grades the reports."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.harness.run import SHARDCHECK, describe, first_cause

PYTHON = os.environ.get("PYTHON", sys.executable)  # for the programs


class Row(NamedTuple):
    name: str
    ref: str
    test: str
    accept: str  # a pattern for the verdict; `setup>rounding` has `rounding` behind it
    place: str = ""  # a pattern for a bug's tensor


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("-k", default="", metavar="REGEX", help="only the rows whose names match")
    flags.add_argument("-j", type=int, default=1, metavar="N", help="checks at once")
    flags.add_argument("--keep", type=Path, metavar="DIR", help="keep the traces and reports")
    return flags


def is_right(row: Row, report: dict[str, Any]) -> bool:
    verdict = report.get("verdict", "failed")
    if verdict == "setup" and report["after_alignment"]:
        verdict += ">" + report["after_alignment"]["verdict"]
    return bool(re.fullmatch(row.accept, verdict) and re.search(row.place, str(first_cause(report).get("tensor"))))


def check(row: Row, folder: Path, cwd: Path | None) -> bool:
    output, started = folder / re.sub(r"\W+", "-", row.name).strip("-"), time.monotonic()
    command = [SHARDCHECK, "check", "--json", "-o", output, "--ref", row.ref, "--test", row.test]
    report = json.loads(subprocess.run(command, capture_output=True, text=True, check=False, cwd=cwd).stdout)
    right, took = is_right(row, report), time.monotonic() - started
    print(f"{'ok' if right else 'WRONG':5} {took:3.0f} s  {row.name}: {describe(report)}", flush=True)
    return right


def check_all(args: argparse.Namespace, rows: list[Row], cwd: Path | None = None) -> None:
    """Exits with 1 if an answer is wrong."""
    chosen = [row for row in rows if re.search(args.k, row.name)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.j) as pool:
        folder = Path(args.keep or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        outcomes = list(pool.map(lambda row: check(row, folder, cwd), chosen))
    print(f"{sum(outcomes)} of {len(outcomes)} right")
    sys.exit(not all(outcomes))
