"""Is `check` right on deep models in 16-bit types, and how small a fault does it find? Exits 1 on a wrong answer.

healthy: kernels and layouts that only round differently.  faults: the three of model.py, and a factor.
smallest: the least factor on one gradient that is found, by depth and type.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.support.harness.launchers import fork_server
from tests.support.harness.run import SHARDCHECK, describe, first_cause

PROGRAM = str(Path(__file__).with_name("model.py"))
FAULTS = ["--fault future-token", "--fault key-position", "--fault softmax-scale"]
FACTORS = (1.0001, 1.001, 1.003, 1.005, 1.01, 1.015, 1.02, 1.03, 1.05, 1.1)
ANY_MODEL = ["--eager", "--accumulate --recompute", "--layout ddp --eager", "--layout fsdp"]
LIKE_LLAMA = [*ANY_MODEL, "--layout tp --eager"]
# A reference's flags, and what each of its tests adds.
HEALTHY = {
    "--model llama": [*LIKE_LLAMA, "--compile"],
    "--model llama --type autocast --layers 32 --seed 1": LIKE_LLAMA,
    "--model qwen3 --layers 28 --seed 2": ANY_MODEL,
    "--model olmo2 --type autocast --seed 3": ANY_MODEL,
    "--model gpt2 --layers 24 --seed 4": ANY_MODEL,
    "--model gpt_neox --type fp16 --layers 16 --seed 5": ANY_MODEL,
    "--model mixtral --layers 16 --seed 6": ANY_MODEL,
    "--model bert --type autocast --layers 12 --seed 7": ANY_MODEL,
    "--model smollm2": ["--eager", "--accumulate --recompute", "--layout tp --eager"],
    "--model smollm2 --type autocast --seed 1": ["--eager", "--layout fsdp"],
    "--model gpt2-trained --seed 2": ["--eager", "--accumulate"],
    "--model bert-trained --type autocast --seed 3": ["--eager", "--accumulate"],
}
FAULTY = {  # and the layer that must be named
    ("--model llama", 11): [*FAULTS, "--scale 1.02", "--layout tp --fault softmax-scale"],
    ("--model llama --type autocast --layers 32 --seed 1", 16): [*FAULTS, "--layout ddp --scale 1.02"],
    ("--model smollm2", 15): [*FAULTS, "--scale 1.03"],
}
Report = dict[str, Any]


class Reference:
    """Recorded by its first check, and stored for the others."""

    def __init__(self, args: argparse.Namespace, launcher: Callable[[int], list[str]], flags: str) -> None:
        self.args, self.launcher, self.flags = args, launcher, f"{flags} {args.flags}".strip()
        self.folder = args.keep / re.sub(r"\W+", "-", self.flags).strip("-")

    def command(self, added: str = "") -> str:
        return f"{shlex.join([*self.launcher(2 if '--layout' in added else 1), PROGRAM])} {self.flags} {added}"

    def check(self, added: str) -> Report:
        stored = next((twin.parent for twin in sorted(self.folder.glob("*/twin1"))), None)
        output = self.folder / re.sub(r"\W+", "-", added).strip("-")
        output.parent.mkdir(parents=True, exist_ok=True)
        ref = self.command() if stored in (None, output) else stored
        command = [SHARDCHECK, "check", "--ref", ref, "--test", self.command(added), "-o", output, "--json"]
        done = subprocess.run([*command, "--trace", self.args.trace], capture_output=True, text=True, check=False)
        (output / "report.json").write_text(done.stdout)
        return json.loads(done.stdout)


def healthy(ref: Reference, tests: list[str]) -> Iterator[tuple[bool, str]]:
    for added in tests:
        report = ref.check(added)
        bypassed = any(fact["label"] == "blocks" for fact in report.get("facts", []))
        yield (
            report.get("verdict") == "rounding" and bypassed,
            f"{added}: {describe(report)}{'' if bypassed else ', no bypass'}",
        )


def faulty(ref: Reference, tests: list[str], layer: int) -> Iterator[tuple[bool, str]]:
    for added in tests:
        report = ref.check(added)
        placed = re.search(rf"\.{layer}\b", first_cause(report).get("tensor") or "")
        yield report.get("verdict") == "bug" and bool(placed), f"{added}: {describe(report)}"


def smallest(ref: Reference) -> Iterator[tuple[bool, str]]:
    yield ref.check("--eager").get("verdict") == "rounding", "with no fault"
    missed, found = -1, len(FACTORS)
    while found - missed > 1:
        middle = (missed + found) // 2
        is_found = ref.check(f"--eager --scale {FACTORS[middle]}").get("verdict") == "bug"
        missed, found = (missed, middle) if is_found else (middle, found)
    yield found < len(FACTORS), f"found from {FACTORS[found]}" if found < len(FACTORS) else "none found"


def parse_arguments() -> argparse.Namespace:
    flags = argparse.ArgumentParser(
        prog="python -m bench.depth", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("part", choices=["healthy", "faults", "smallest"])
    flags.add_argument("-k", metavar="REGEX", default="", help="only references whose flags match")
    flags.add_argument("-j", type=int, default=1, metavar="N", help="references at once")
    flags.add_argument("--flags", default="", help="for every run of model.py, such as a width or another seed")
    flags.add_argument("--trace", default="sketch", choices=["sketch", "full"], help="large models get sketches")
    flags.add_argument("--keep", type=Path, metavar="DIR", help="keep the traces, and reuse the references there")
    return flags.parse_args()


def main() -> None:
    args = parse_arguments()
    kept, args.keep = args.keep, args.keep or Path(tempfile.mkdtemp())
    types = ("bf16", "autocast", "fp16", "fp32")
    jobs: list[tuple[Any, ...]] = {
        "healthy": [(flags, healthy, tests) for flags, tests in HEALTHY.items()],
        "faults": [(flags, faulty, tests, layer) for (flags, layer), tests in FAULTY.items()],
        "smallest": [(f"--layers {layers} --type {kind}", smallest) for layers in (4, 22, 48) for kind in types],
    }[args.part]

    def run(job: tuple[Any, ...]) -> list[bool]:
        flags, part, *rest = job
        ref, outcomes = Reference(args, launcher, flags), []
        for right, text in part(ref, *rest):
            print(f"{'ok' if right else 'WRONG':5} {ref.flags} | {text}", flush=True)
            outcomes.append(right)
        if not kept:
            shutil.rmtree(ref.folder)
        return outcomes

    with fork_server(PROGRAM) as launcher, ThreadPoolExecutor(args.j) as pool:
        outcomes = [one for some in pool.map(run, [job for job in jobs if re.search(args.k, job[0])]) for one in some]
    print(f"{sum(outcomes)} of {len(outcomes)} right")
    sys.exit(not all(outcomes))


main()
