"""Judge labelled pairs, append the results to FILE, and summarise all that it holds. Pairs that it has are skipped."""

import argparse
import contextlib
import itertools
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "python"))

from tests.support.harness.launchers import fork_server

from . import engine_pairs, program_pairs, runner, summary
from .pair import Pair

PARTS: dict[str, Callable[[argparse.Namespace, program_pairs.Launcher], Iterable[Pair]]] = {
    "engine-healthy": lambda args, _: engine_pairs.healthy(args.seed, args.healthy),
    "engine-bugs": lambda args, _: engine_pairs.faults(args.seed, args.jobs),
    "engine-setups": lambda args, _: engine_pairs.setups(args.seed),
    "thorough": lambda args, _: engine_pairs.with_and_without_stirring(args.seed + 1),
    "pytorch-healthy": lambda args, launcher: program_pairs.labelled("rounding", args.seed, launcher),
    "pytorch-bugs": lambda args, launcher: program_pairs.labelled("bug", args.seed, launcher),
    "pytorch-setups": lambda args, launcher: program_pairs.setups(args.seed, launcher),
    "scale": lambda args, launcher: program_pairs.scaled_gradients(args.seed, launcher),
}


def parse_arguments() -> argparse.Namespace:
    flags = argparse.ArgumentParser(prog="python -m bench.verdicts", description=__doc__)
    flags.add_argument("file", metavar="FILE", type=Path, help="the results, as JSON Lines")
    flags.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS), help="with none, only summarise")
    flags.add_argument("--seed", type=int, default=0, help="it picks the shapes too")
    flags.add_argument("--healthy", type=int, default=900, metavar="N", help="healthy pairs on the engine")
    flags.add_argument("--jobs", type=int, default=3, metavar="N", help="engine jobs to plant each fault in")
    flags.add_argument("--trace", choices=["full", "sketch"], default="full", help="give each its own FILE")
    flags.add_argument("--no-rules", action="store_true", help="do not score the other rules")
    flags.add_argument("--keep", type=Path, metavar="DIR", help="keep traces and reports, for bench/same_verdicts.py")
    flags.add_argument("-k", metavar="REGEX", default="", help="only pairs whose id matches")
    flags.add_argument("-j", type=int, default=1, metavar="N", help="pairs to run at once")
    return flags.parse_args()


def read(file: Path) -> list[runner.Record]:
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def run_part(args: argparse.Namespace, part: str, launcher: program_pairs.Launcher) -> None:
    done = {record["id"] for record in summary.having(read(args.file), part=part, seed=args.seed)}
    pairs = [pair for pair in PARTS[part](args, launcher) if pair.id not in done and re.search(args.k, pair.id)]
    pairs = [replace(pair, trace=args.trace) for pair in pairs]
    with_rules = not args.no_rules and args.trace == "full" and part.endswith(("healthy", "bugs"))
    numbers, writing = itertools.count(1), threading.Lock()

    def run_group(group: list[Pair]) -> None:
        for record in runner.judge(group, with_rules, args.keep and args.keep / part):
            with writing, args.file.open("a") as file:
                file.write(json.dumps({"part": part, "seed": args.seed} | record) + "\n")
                print(
                    f"{part} {next(numbers)}/{len(pairs)} {record['id']}: {summary.flaw(record) or 'ok'}",
                    file=sys.stderr,
                )

    with ThreadPoolExecutor(args.j) as pool:
        list(pool.map(run_group, runner.by_reference(pairs)))


def main() -> None:
    args = parse_arguments()
    if args.trace == "sketch":  # as for a large model, of which only a neighbourhood can be recorded again
        os.environ["SHARDCHECK_FULL_MB"] = "0"
    needs_pytorch = any(part.startswith(("pytorch", "scale")) for part in args.parts)
    with fork_server() if needs_pytorch else contextlib.nullcontext() as launcher:
        for part in args.parts:
            run_part(args, part, launcher)
    print(summary.summarise(read(args.file)))


if __name__ == "__main__":
    main()
