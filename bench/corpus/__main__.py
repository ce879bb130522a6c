"""Run `shardcheck check` on other people's libraries and their public bugs, and print the score."""

import argparse
import collections
import functools
import json
import re
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.harness import launchers
from tests.support.harness.run import SHARDCHECK

from . import environments, score
from .case import all_cases, command


def parse_arguments():
    flags = argparse.ArgumentParser(prog="python -m bench.corpus", description=__doc__)
    flags.add_argument("pattern", nargs="?", default="", help="only rows whose 'TABLE/NAME ENVIRONMENT ACCEPT' matches")
    flags.add_argument(
        "--part", choices=("seen", "held-out"), help="only the quarter that is held out, or only the rest"
    )
    flags.add_argument("--prove", action="store_true", help="test the labels, without shardcheck")
    flags.add_argument("--list", action="store_true", help="print the rows' releases and commands, and run nothing")
    flags.add_argument(
        "--results", type=Path, metavar="FILE", help="add each result to FILE, and skip rows that it has"
    )
    flags.add_argument("--keep", type=Path, metavar="DIR", help="keep each row's traces in DIR")
    flags.add_argument("--torchrun", action="store_true", help="start real processes, not forks of a server")
    flags.add_argument("--shardcheck", type=Path, default=SHARDCHECK, help="the executable to try")
    flags.add_argument("-j", type=int, default=1, help="rows to run at once")
    return flags.parse_args()


def is_chosen(case, args):
    is_in_part = args.part is None or case.is_held_out == (args.part == "held-out")
    return is_in_part and re.search(args.pattern, f"{case.id} {case.environment} {case.accept}")


def run(cases, work, args):
    """Each case's result by its id, with one server at a time."""
    lines = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    results = {result["id"]: result for result in map(json.loads, lines)}

    def run_one(launcher, variables, case):
        started = time.monotonic()
        result = results[case.id] = {"id": case.id} | work(case, launcher, variables)
        print(f"{result['outcome']:15} {case.id:48} {time.monotonic() - started:5.1f}s {result['detail']}", flush=True)
        if args.results:
            with args.results.open("a") as file:
                file.write(json.dumps(result) + "\n")

    for name in environments.ENVIRONMENTS:
        if waiting := [case for case in cases if case.environment == name and case.id not in results]:
            with environments.entered(name, args.torchrun) as entry, ThreadPoolExecutor(args.j) as pool:
                list(pool.map(functools.partial(run_one, *entry), waiting))
    return [results[case.id] for case in cases]


def main():
    args = parse_arguments()
    cases = [case for case in all_cases() if is_chosen(case, args)]
    if not cases:
        sys.exit("no row matches; --list with no pattern shows them all")
    if args.list:
        for case in cases:
            commands = (shlex.join(command(line, launchers.torchrun)) for line in (case.ref, case.test))
            print(
                f"{case.id} {case.accept} {environments.ENVIRONMENTS[case.environment].pins}", *commands, sep="\n    "
            )
        return
    if args.prove:
        from .proof import prove  # it imports PyTorch, which the rest does without

        outcomes = collections.Counter(result["outcome"] for result in run(cases, prove, args))
        print(f"{len(cases)} labels:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
        sys.exit(bool(outcomes.keys() - {"proved"}))
    keep = args.keep and args.keep.resolve()
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    results = run(cases, functools.partial(score.check, shardcheck=args.shardcheck.resolve(), keep=keep), args)
    print(score.table(list(zip(cases, results, strict=True))))
    sys.exit(any(result["outcome"] != "right" for result in results))


if __name__ == "__main__":
    main()
