"""Run `shardcheck check` on the labelled cases, and say which answers are right."""

import argparse
import collections
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import launchers
from .case import Shape
from .cases import CASES

SHARDCHECK = Path(__file__).resolve().parents[3] / "build" / "shardcheck"


def check(case, shape, launcher, folder, *flags, shardcheck=SHARDCHECK, stored=None):
    """The JSON report of `check`, which keeps its traces in `folder`.

    `stored` remembers the folders of earlier checks, so that a reference is run only once.
    """
    ref, test = case.commands(launcher, shape)
    key = (ref, case.steps, flags)
    if stored is not None and case.verdict != "setup" and not case.behind:
        ref = stored.get(key, ref)
    command = [shardcheck, "check", "--ref", ref, "--test", test, "--steps", str(case.steps), "-o", folder, "--json"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, errors="replace", check=False)
    if stored is not None and (Path(folder) / "twin1").is_dir() and done.returncode != 2:
        stored.setdefault(key, str(folder))
    try:
        return json.loads(done.stdout)
    except ValueError:
        return {"failure": {"message": f"exit {done.returncode} and no JSON: {done.stderr[-500:]}"}}


def first_cause(report):
    """The finding behind the verdict. That of a bug behind a set-up difference may be among the aligned findings."""
    findings = report.get("findings", []) + (report.get("after_alignment") or {}).get("findings", [])
    return next((f for f in findings if f["class"] == report["verdict"]), findings[0] if findings else {})


def grade(case, shape, report):
    """`ok`, or the worst thing that is wrong with the report."""
    if "failure" in report:
        return "FAILED"
    if report["verdict"] != case.verdict:
        return "WRONG VERDICT"
    if case.verdict == "rounding":
        return "ok"
    if case.after_alignment not in (None, (report["after_alignment"] or {}).get("verdict")):
        return "wrong alignment"
    cause = first_cause(report)
    if not case.accepts_place(cause.get("phase"), cause.get("tensor"), shape):
        return "wrong place"
    return "ok" if cause.get("kind") == case.kind else "wrong kind"


def describe(report):
    if "failure" in report:
        return report["failure"]["message"]
    words = [report["verdict"]]
    if cause := first_cause(report):
        words += [f"{key}={cause.get(key)}" for key in ("kind", "phase", "tensor", "step")]
        words += [f"{key}={cause[key]:.3g}" for key in ("error", "limit", "factor") if type(cause.get(key)) is float]
    if report["after_alignment"]:
        words.append(f"aligned={report['after_alignment']['verdict']}")
    return " ".join(words)


def parse_arguments():
    flags = argparse.ArgumentParser(prog="python -m tests.support.harness.run", description=__doc__)
    flags.add_argument("-k", metavar="REGEX", default="", help="only cases whose 'ID LAYOUT VERDICT' matches")
    flags.add_argument("-j", type=int, default=1, help="cases to run at once")
    flags.add_argument("--precision", default="fp32", help="a list from fp32, bf16, autocast and fp16")
    flags.add_argument("--seed", type=int, default=Shape.seed)
    flags.add_argument("--depth", type=int, default=Shape.depth)
    flags.add_argument("--width", type=int, default=Shape.width)
    flags.add_argument("--trace", default="full", choices=("full", "sketch"), help="what `check` records first")
    flags.add_argument("--keep", metavar="DIR", help="keep each case's output in DIR/ID-PRECISION")
    flags.add_argument("--torchrun", action="store_true", help="use the real launcher, not the fork server")
    flags.add_argument("--shardcheck", default=SHARDCHECK, help="the executable to try")
    flags.add_argument("--list", action="store_true", help="print the cases and their commands, and run nothing")
    return flags.parse_args()


def run_all(args, jobs, launcher):
    def run_one(job):
        case, shape = job
        started = time.monotonic()
        folder = Path(args.keep or scratch) / f"{case.id}-{shape.precision}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        # A stored reference cannot be recorded again, which is how sketches get to place a fault.
        reused = stored if args.trace != "sketch" or case.verdict == "rounding" else None
        report = check(case, shape, launcher, folder, "--trace", args.trace, shardcheck=args.shardcheck, stored=reused)
        if not args.keep and str(folder) not in stored.values():
            shutil.rmtree(folder, ignore_errors=True)
        outcome, seconds = grade(case, shape, report), time.monotonic() - started
        if outcome == "ok" and case.verdict == "rounding" and "sketches showed a difference" in json.dumps(report):
            outcome = "FALSE ALARM"
        print(f"{outcome:15} {case.id:56} {shape.precision:8} {seconds:4.1f}s {describe(report)}", flush=True)
        return outcome

    stored = {}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.j) as pool:
        return collections.Counter(pool.map(run_one, jobs))


def main():
    args = parse_arguments()
    jobs = [
        (case, Shape(precision, args.seed, args.depth, args.width))
        for case in CASES
        for precision in args.precision.split(",")
        if precision in case.precisions and re.search(args.k, f"{case.id} {case.layout} {case.verdict}")
    ]
    if not jobs:
        sys.exit("no case matches; --list without -k shows them all")
    if args.list:
        for case, shape in jobs:
            print(f"{case.id} {case.layout} {case.verdict}", *case.commands(launchers.torchrun, shape), sep="\n    ")
        return
    with contextlib.nullcontext(launchers.torchrun) if args.torchrun else launchers.fork_server() as launcher:
        totals = run_all(args, jobs, launcher)
    print(f"{len(jobs)} cases:", ", ".join(f"{count} {outcome}" for outcome, count in totals.most_common()))
    sys.exit(totals["ok"] != len(jobs))


if __name__ == "__main__":
    main()
