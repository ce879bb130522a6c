"""What a `check` costs, over three plain steps of both commands: a small, deep Llama of transformers in bf16.

    python -m bench.cost healthy     two micro-batches against one
    python -m bench.cost bug         until a factor on one gradient is named and placed
    python -m bench.cost disk        the same Llama at 134 million weights: the size of the output folder
    python -m bench.cost resnet      `compare` on ResNet-18, two micro-batches against one

Words after the first go to `check`. It uses the GPU if there is one.
"""

import json
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SHARDCHECK = HERE.parents[1] / "build" / "shardcheck"
LLAMA = f"{sys.executable} {HERE / 'llama.py'}"
RESNET = f"{sys.executable} -m bench.resnet --small --fp32"


def timed(*commands: list[str | Path]) -> tuple[float, float, subprocess.CompletedProcess[str]]:
    """Seconds, CPU seconds, and how the last command ended."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    done = [subprocess.run(command, capture_output=True, text=True, check=False) for command in commands][-1]
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done


def check(folder: str, ref: str, test: str, verdict: str, *flags: str) -> tuple[float, float, int]:
    seconds, cpu, done = timed([SHARDCHECK, "check", "--json", "-o", folder, "--ref", ref, "--test", test, *flags])
    report = json.loads(done.stdout)
    if report.get("verdict") != verdict:
        sys.exit(f"expected `{verdict}`:\n{done.stderr}{done.stdout}")
    print(done.stderr, *(f"{one['kind']} at {one['tensor']}" for one in report["findings"][:1]), file=sys.stderr)
    return seconds, cpu, sum(line.startswith("[") for line in done.stderr.splitlines())


def beside_plain(folder: str, test: str, verdict: str, flags: list[str]) -> None:
    plain, plain_cpu, done = timed(*([*shlex.split(command), "--steps", "3"] for command in (LLAMA, test)))
    if done.returncode:
        sys.exit(done.stderr)
    seconds, cpu, launches = check(folder, LLAMA, test, verdict, *flags)
    print(f"plain: {plain:.1f} s, {plain_cpu:.1f} CPU s")
    print(f"check: {seconds:.1f} s, {cpu:.1f} CPU s, {launches} launches")
    print(f"ratio: {seconds / plain:.2f} by the clock, {cpu / plain_cpu:.2f} in CPU time")


def main(folder: str, what: str = "", *flags: str) -> None:
    if what == "healthy":
        beside_plain(folder, f"{LLAMA} --accum 2", "rounding", list(flags))
    elif what == "bug":
        beside_plain(folder, f"{LLAMA} --accum 2 --fault", "bug", list(flags))
    elif what == "disk":
        check(folder, f"{LLAMA} --large", f"{LLAMA} --large --accum 2", "rounding", *flags)
        print(f"{sum(path.lstat().st_size for path in Path(folder).rglob('*')) / 1e6:.0f} MB")
    elif what == "resnet":
        check(folder, RESNET, f"{RESNET} --accum 2", "setup", "--no-pin", "--trace", "full")
        seconds, cpu, _ = timed([SHARDCHECK, "compare", folder, f"{folder}/test"])
        print(f"compare: {seconds:.1f} s, {cpu:.1f} CPU s")
    else:
        sys.exit(__doc__)


with tempfile.TemporaryDirectory() as scratch:
    main(scratch, *sys.argv[1:])
