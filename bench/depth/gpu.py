"""Are faults in the middle layer of a large Llama found in 16 bits, on one rank and on two? Exits 1 on a wrong answer.

    python -m bench.depth.gpu [-j N] [--layer L] LLAMA.py [FLAGS...]

LLAMA.py takes `--type`, `--attn`, `--fault`, `--scale` and `--fsdp`. Each reference is recorded once, and then stored.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.harness.launchers import fork_server
from tests.support.harness.run import SHARDCHECK, describe, first_cause

KINDS = ["bf16", "amp", "bf16 --in-fp32"]  # a type, and flags of `check`
FAULTS = ["--fault future-token", "--fault key-position", "--fault softmax-scale"]
HEALTHY = "--attn eager"


def tests_of(lifted: bool, layer: int) -> list[tuple[int, str]]:
    """Ranks and flags. FSDP replaces the weights that `--scale` hooks, so a factor is planted under DDP."""
    scale = f"--scale layers.{layer}.mlp.down={1.001 if lifted else 1.02}"
    faults = [] if lifted else FAULTS
    return [(1, scale), *((1, f) for f in faults), (2, scale), (2, "--fsdp"), *((2, f"--fsdp {f}") for f in faults)]


def check(args: argparse.Namespace, launcher: Callable[[int], list[str]], kind: str, ranks: int, added: str) -> bool:
    own_type, *flags = kind.split()
    stored = args.keep / re.sub(r"\W+", "-", kind)
    ref, test = (shlex.join([*launcher(count), *args.program, "--type", own_type]) for count in (1, ranks))
    output = stored if added == HEALTHY else re.sub(r"[^\w/]+", "-", f"{stored} {ranks} {added}")
    words = ["--ref", ref if added == HEALTHY else stored, "--test", f"{test} {added}", "-o", output, *flags]
    started = time.monotonic()
    done = subprocess.run([SHARDCHECK, "check", "--json", *words], capture_output=True, text=True, check=False)
    report = json.loads(done.stdout)
    if "--fault" in added or "--scale" in added:
        right = report.get("verdict") == "bug" and f".{args.layer}." in f"{first_cause(report).get('tensor')}."
    else:
        right = report.get("verdict") == "rounding"
    took = time.monotonic() - started
    print(f"{'ok' if right else 'WRONG':5} {took:3.0f} s  {kind} | {ranks} x {added}: {describe(report)}", flush=True)
    return right


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    flags.add_argument("-j", type=int, default=1, metavar="N", help="checks at once; at 1.1B each takes 17 to 60 GB")
    flags.add_argument("--layer", type=int, default=11, help="the middle one")
    flags.add_argument("-k", default="", metavar="REGEX", help="only the lines that match, and their references")
    flags.add_argument("--keep", type=Path, metavar="DIR", help="keep the traces and reports")
    flags.add_argument("program", nargs=argparse.REMAINDER)
    args = flags.parse_args()
    every = [(kind, *test) for kind in KINDS for test in tests_of("--in-fp32" in kind, args.layer)]
    rest = sorted((job for job in every if re.search(args.k, "{} | {} x {}".format(*job))), key=lambda job: job[1])
    first = list(dict.fromkeys((kind, 1, HEALTHY) for kind, *_ in rest))
    # A process that has asked CUDA for its devices cannot fork.
    server = fork_server(args.program[0], variables={"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
    with tempfile.TemporaryDirectory() as folder, server as launcher, ThreadPoolExecutor(args.j) as pool:
        args.keep = args.keep or Path(folder)
        outcomes = [one for jobs in (first, rest) for one in pool.map(lambda job: check(args, launcher, *job), jobs)]
    print(f"{sum(outcomes)} of {len(outcomes)} right")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
