"""What checking costs, each figure beside its baseline. The programs use the GPU if there is one.

    healthy   a `check` over three plain steps of both its commands
    bug       the same, until a fault is named and placed
    steps     recorded steps with sketches, beside plain ones
    disk      the size of a check's output folder
    sizes     sketches beside a full trace
    resnet    `compare` on ResNet-18, two micro-batches against one
    gpu       `steps`, `healthy` and `bug` at 1.1 billion weights, and the kernel on unaligned shards

Flags that are not listed here go to `check`.
"""

import argparse
import contextlib
import json
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BENCH = Path(__file__).resolve().parents[1]
SHARDCHECK = BENCH.parent / "build" / "shardcheck"
LLAMA, BILLION = BENCH / "cost" / "llama.py", BENCH / "billion_model.py"
RENDEZVOUS = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
RESNET = [sys.executable, "-m", "bench.resnet", "--small", "--fp32"]
STEPS = 20
IN_TURNS = "--in-turns"  # among a model's flags: a host's speed drifts, so plain and recorded steps alternate
LATER_STEPS = ("step 2", "the clip's step", "the bypassed step and the ledger")
BUG, SETUP = 1, 3  # exit codes


class Pair(NamedTuple):
    ref: list
    test: list
    fault: list  # more words for the test


class Run(NamedTuple):
    seconds: float
    cpu: float
    done: subprocess.CompletedProcess


def pair_of(words):
    if words[:1] == ["tp"]:
        ranks = [sys.executable, "-m", "torch.distributed.run", *RENDEZVOUS, "--nproc-per-node", "2"]
        return Pair([sys.executable, BILLION, *words[1:]], [*ranks, BILLION, *words[1:]], ["--fault-layer", "13"])
    ref = [sys.executable, LLAMA, "--size", *words]
    return Pair(ref, [*ref, "--accum", "2"], ["--fault"])


def run(*command, exit_code=0):
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=BENCH.parent)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != exit_code:
        raise RuntimeError(f"{joined(command)} ended with {done.returncode}:\n{done.stderr}{done.stdout}")
    return Run(time.monotonic() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done)


def joined(command):
    return shlex.join(map(str, command))


def megabytes(folder, pattern="*"):
    return sum(path.lstat().st_size for path in Path(folder).rglob(pattern)) / 1e6


def check(folder, ref, test, flags, exit_code=0):
    command = SHARDCHECK, "check", "--json", "-o", folder, "--ref", joined(ref), "--test", joined(test), *flags
    checked = run(*command, exit_code=exit_code)
    report = json.loads(checked.done.stdout)
    launches = sum(line.startswith("[") for line in checked.done.stderr.splitlines())
    found = [f"{one['kind']} at {one['tensor']}" for one in report["findings"][:1]]
    print(report["verdict"], *found, f"{launches} launches", f"{megabytes(folder):.0f} MB", sep=", ")
    return checked


def healthy(folder, pair, flags, exit_code=0):
    plain = [run(*command, "--steps", "3") for command in (pair.ref, pair.test)]
    checked = check(folder, pair.ref, pair.test, flags, exit_code)
    for name, field in {"by the clock": 0, "in CPU time": 1}.items():
        baseline = sum(one[field] for one in plain)
        print(f"{checked[field] / baseline:.2f} times plain {name}: {checked[field]:.1f} s against {baseline:.1f}")


def bug(folder, pair, flags):
    healthy(folder, pair._replace(test=pair.test + pair.fault), flags, exit_code=BUG)


def disk(folder, pair, flags):
    check(folder, pair.ref, pair.test, flags)


def steps_of(*command):
    return [json.loads(line) for line in run(*command).done.stdout.splitlines() if line.startswith('{"step"')]


def record(folder, command, *flags):
    return steps_of(SHARDCHECK, "record", "-o", folder, "--steer", *flags, "--", *command)


def next_report(process):
    line = next((line for line in process.stdout if line.startswith(b"{")), None)
    if line is None and process.wait():
        raise RuntimeError(f"{joined(process.args)} ended with {process.returncode}")
    return line and json.loads(line)


def in_turns(*commands):
    """The steps of commands that run side by side, but take each step one after the other."""
    with contextlib.ExitStack() as undo:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        taken = {undo.enter_context(subprocess.Popen(command, **pipes)): [] for command in commands}
        for process in taken:
            undo.callback(process.terminate)
        for process in taken:
            next_report(process)  # it is ready
        for _ in range(STEPS + 2):
            for process, own in taken.items():
                process.stdin.write(b"\n")
                own += filter(None, [next_report(process)])
        return list(taken.values())


def steps(folder, pair, _flags):
    """Each step of a default check has some work of its own. More are recorded, for the median of ordinary ones."""
    command = [word for word in (*pair.ref, "--steps", str(STEPS + 2)) if word != IN_TURNS]
    runs = {
        "reference": ("--steps", str(STEPS), "--trace", "sketch"),
        "twin": ("--ref", f"{folder}/reference", "--twin", "1"),
        "test": ("--ref", f"{folder}/reference"),
    }
    alone = None if IN_TURNS in pair.ref else steps_of(*command)
    for name, flags in runs.items():
        recorded = [SHARDCHECK, "record", "-o", f"{folder}/{name}", "--steer", *flags, "--", *command]
        both = (alone, steps_of(*recorded)) if alone else in_turns([*command, IN_TURNS], [*recorded, IN_TURNS])
        plain, seconds = ([step["seconds"] for step in taken] for taken in both)
        ratios = [own / other for own, other in zip(seconds, plain, strict=False)]
        low, usual, high = statistics.quantiles(ratios[1 : STEPS - 1])
        later = dict(zip(LATER_STEPS, [ratios[1], *ratios[STEPS - 1 :]], strict=False))
        memory = [max(step.get("bytes", 0) for step in taken) / 1e9 for taken in both]
        print(
            f"{name:10} step 1: {seconds[0] - plain[0]:.2f} s more than plain's {plain[0]:.2f}",
            f"ordinary: {usual:.2f} times plain's {statistics.median(plain[1:]):.3f} s",
            f"half within {low:.2f} to {high:.2f}",
            "in a default check: " + ", ".join(f"{kind} {ratio:.2f}" for kind, ratio in later.items()),
            f"their mean: {statistics.mean(later.values()):.2f}",
            *([f"GPU memory {memory[1]:.3f} GB against {memory[0]:.3f}"] if memory[0] else []),
            sep="; ",
            flush=True,
        )


def sizes(folder, pair, _flags):
    """One full step is recorded. Each further one adds as much again, less the starting weights."""
    full, ref, test = (f"{folder}/{name}" for name in ("full", "ref", "test"))
    seconds = record(full, pair.ref, "--steps", "1", "--no-bypass", "--trace", "full")[0]["seconds"]
    weights = megabytes(full, "*step2*")
    print(f"full: step 1 takes {seconds:.1f} s; 3 steps are {weights + 3 * (megabytes(full) - weights):.0f} MB")
    record(ref, pair.ref, "--no-bypass", "--trace", "sketch")
    record(test, pair.test, "--no-bypass", "--ref", ref)
    print(f"sketches: the reference {megabytes(ref, 'rank*'):.1f} MB, the test {megabytes(test, 'rank*'):.1f} MB")


def resnet(folder, _pair, flags):
    check(folder, RESNET, [*RESNET, "--accum", "2"], ["--no-pin", "--trace", "full", *flags], exit_code=SETUP)
    compared = run(SHARDCHECK, "compare", folder, f"{folder}/test", exit_code=SETUP)
    print(f"compare: {compared.seconds:.1f} s, {compared.cpu:.1f} CPU s")


def unaligned(_folder, _pair, _flags):
    print(run(sys.executable, "-m", "bench.sketch_kernel", "--brief").done.stdout, end="")


def gpu_rows(size):
    """A row has 1,024 tokens. The kernel comes last, since only it cannot be rehearsed on a CPU."""
    for_checks = f"{size} --autocast --rows 8"
    rows = [
        (steps, f"{size} --rows 2 {IN_TURNS}"),
        (steps, f"{size} --rows 16"),
        (healthy, for_checks),
        (bug, for_checks),
    ]
    return [*rows, (unaligned, size)]


def main():
    works = {work.__name__: work for work in (healthy, bug, steps, disk, sizes, resnet)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=[*works, "gpu"])
    parser.add_argument("--model", help="a size of cost/llama.py, or `tp` for billion_model.py; then its flags")
    args, flags = parser.parse_known_args()
    model = args.model or {"disk": "134m --autocast", "gpu": "1b"}.get(args.what, "deep")
    failed = False
    if args.what in ("gpu", "steps"):  # so that no run reads its libraries from a cold disk; no kernel is kept
        with tempfile.TemporaryDirectory() as folder:
            command = [word for word in pair_of(model.split()).ref if word != IN_TURNS]
            record(folder, command, "--steps", "1", "--no-bypass", "--trace", "sketch")
    for work, words in gpu_rows(model) if args.what == "gpu" else [(works[args.what], model)]:
        if args.what == "gpu":
            print(f"\n{work.__name__}: {words}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                work(folder, pair_of(words.split()), flags)
            except RuntimeError as error:  # time on a GPU is scarce, so the other rows go on
                print(error)
                failed = True
    return int(failed)


sys.exit(main())
