"""Shows what a change to the judge does to its reports. Exits 1 if any differs.

    python -m bench.same_verdicts FOLDER --old OLD/build/shardcheck    judge every pair of traces with two builds
    python -m bench.same_verdicts FOLDER --run OTHER                   compare the reports that two runs kept

FOLDER and OTHER are written by `python -m bench.verdicts --keep`, or by `check -o`.
"""

import argparse
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support import reports
from tests.support.harness.run import SHARDCHECK

Report = dict[str, Any]
CACHE = ".verdicts"
WIDTH = 400  # of a line that shows a difference


def parse_arguments() -> argparse.Namespace:
    flags = argparse.ArgumentParser(
        prog="python -m bench.same_verdicts", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("folder", metavar="FOLDER", type=Path)
    against = flags.add_mutually_exclusive_group(required=True)
    against.add_argument("--old", type=Path, metavar="EXECUTABLE", help=f"its reports are kept in FOLDER/{CACHE}")
    against.add_argument("--run", type=Path, metavar="OTHER", help="a later run with the same seed")
    flags.add_argument("--new", type=Path, default=SHARDCHECK, metavar="EXECUTABLE", help="default: this tree's")
    flags.add_argument("-k", metavar="REGEX", default="", help="only pairs whose path under FOLDER matches")
    flags.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth of those")
    flags.add_argument("--lines", type=int, default=3, metavar="N", help="differences to show for each pair")
    return flags.parse_args()


def chosen(paths: Iterator[Path], args: argparse.Namespace) -> list[Path]:
    names = sorted(path.relative_to(args.folder) for path in paths)
    return [name for name in names if re.search(args.k, str(name))][:: args.every]


def tests_under(folder: Path) -> Iterator[Path]:
    """Later rounds count too, but for a test's own twin and the single steps that share out a loss gap."""
    for first_rank in folder.rglob("test*/rank0.jsonl"):
        if not re.search(r"-twin|-share", first_rank.parent.name):
            yield first_rank.parent


def judged_twice(args: argparse.Namespace) -> Iterator[tuple[Path, Report, Report]]:
    cache = args.folder / CACHE / hashlib.sha256(args.old.read_bytes()).hexdigest()[:16]
    cache.mkdir(parents=True, exist_ok=True)
    for name in chosen(tests_under(args.folder), args):
        test = args.folder.resolve() / name
        homes = [home for home in (test.parent, test.parent.parent / "stored") if (home / "ref").is_dir()]
        if not homes:
            print(f"{name}: no reference beside it, or in ../stored", file=sys.stderr)
            continue
        ref, twins = reports.traces_for(test, homes[0])
        written = [(trace, max(file.stat().st_mtime_ns for file in trace.iterdir())) for trace in (ref, test, *twins)]
        kept = cache / hashlib.sha256(repr(written).encode()).hexdigest()
        if not kept.exists():
            kept.write_text(json.dumps(reports.compare(args.old, ref, test, twins)))
        yield name, json.loads(kept.read_text()), reports.compare(args.new, ref, test, twins)


def run_twice(args: argparse.Namespace) -> Iterator[tuple[Path, Report, Report]]:
    for name in chosen(args.folder.glob("*/*/*.json"), args):
        if (args.run / name).exists():
            old, new = (reports.without_paths(json.loads((run / name).read_text())) for run in (args.folder, args.run))
            yield name, old, new
        else:
            print(f"{name}: not in {args.run}", file=sys.stderr)


def main() -> None:
    args = parse_arguments()
    total = different = other_verdict = 0
    for name, old, new in judged_twice(args) if args.old else run_twice(args):
        lines = list(reports.differences(old, new))
        total += 1
        different += bool(lines)
        other_verdict += old.get("verdict") != new.get("verdict")
        if lines:
            print(f"{name}: {len(lines)} differ", *(line[:WIDTH] for line in lines[: args.lines]), sep="\n    ")
    print(f"{total} pairs: {different} reports differ, {other_verdict} of them in the verdict")
    sys.exit(different > 0 or total == 0)


if __name__ == "__main__":
    main()
