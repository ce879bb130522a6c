"""Judges the stored traces again and writes reports.json. Read its diff: each change must be a correction."""

import argparse
import json
import lzma
import re
import shlex
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tests.support.harness.case import Run
from tests.support.harness.launchers import fork_server
from tests.support.harness.run import SHARDCHECK

from .samples import REPORTS, SAMPLES, TRACES, judge, unpack

TINY = "--depth 1 --width 8 --heads 2 --vocab 12 --seq 8 --batch 4 --steps 4 --clip 0"
TINY_FOR = {"llama": "--width 16 --heads 4", "mlp": "--batch 8"}
TINY_ENGINE = (
    "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --vocab-size 16 --global-batch-size 2 "
    "--micro-batch-size 2 --make-vocab-size-divisible-by 1 --hidden-dropout 0 --attention-dropout 0 "
    "--use-cpu-initialization"
)


def command(program, flags, shardcheck, launcher):
    if program == "engine":
        return shlex.join([str(shardcheck), "train", *TINY_ENGINE.split(), *flags.split()])
    tiny = f"{TINY} {TINY_FOR.get(program, '')}"
    return shlex.join(Run(program, tuple(flags.split())).command(launcher, *tiny.split()))


def record(samples, folder, shardcheck, launcher):
    """Keeps the first round of each check. Samples with the same reference record it once."""
    stored = {}
    for sample in samples:
        ref = command(sample.program, sample.both, shardcheck, launcher)
        test = command(sample.program, f"{sample.both} {sample.test}", shardcheck, launcher)
        output, key = folder / "output" / sample.name, (ref, sample.check)
        flags = ["--steps", "1", "--no-pin", "--trace", "full", *sample.check.split(), "-o", output]
        done = subprocess.run(
            [shardcheck, "check", "--ref", stored.get(key, ref), "--test", test, *flags], capture_output=True, text=True
        )
        if done.returncode == 2:
            print(f"{sample.name}: not recorded\n{done.stderr}")
            continue
        home = stored.setdefault(key, output)
        shutil.rmtree(folder / sample.name, ignore_errors=True)
        for trace in (home / "ref", *home.glob("twin[0-9]"), output / "test"):
            shutil.copytree(trace, folder / sample.name / trace.name)
        print(sample.name, "recorded", flush=True)


def pack(folder):
    """No dates and no owners. The long dictionary stores a shared reference once."""
    with lzma.open(TRACES, "wb", preset=9) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        for file in (file for sample in SAMPLES for file in sorted((folder / sample.name).glob("*/*"))):
            member = tarfile.TarInfo(str(file.relative_to(folder)))
            member.size = file.stat().st_size
            with file.open("rb") as content:
                archive.addfile(member, content)


def main():
    flags = argparse.ArgumentParser(prog="python -m tests.golden.remake", description=__doc__)
    flags.add_argument("--record", metavar="REGEX", help="first record these samples anew, which needs PyTorch")
    flags.add_argument("--shardcheck", type=Path, default=SHARDCHECK, help="the executable; default: this tree's")
    args = flags.parse_args()
    shardcheck = args.shardcheck.resolve()
    with tempfile.TemporaryDirectory(dir=SHARDCHECK.parent) as scratch:  # so paths to the programs name no machine
        folder = Path(scratch)
        if TRACES.exists():
            unpack(folder)
        if args.record:
            with fork_server() as launcher:
                record([s for s in SAMPLES if re.search(args.record, s.name)], folder, shardcheck, launcher)
            pack(folder)
        judged = {s.name: judge(shardcheck, folder / s.name) for s in SAMPLES if (folder / s.name).exists()}
    REPORTS.write_text(json.dumps(judged, indent=1) + "\n")


if __name__ == "__main__":
    main()
