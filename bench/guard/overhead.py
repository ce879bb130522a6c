"""python bench/guard/overhead.py: the time that each level of guard adds to a launch, against `--no-guard`."""

import os
import statistics
import subprocess
import sys
import time

from jobs import project

REPEATS, TARGET_SECONDS = 21, 0.2
ENGINE = "shardcheck train --num-layers 1 --hidden-size 64 --num-attention-heads 2 --seq-length 8 --vocab-size 256"
COMMAND = f"""python -c 'open("last.pt", "w")' && {ENGINE}"""
LEVELS = ("overlay", "landlock", "redirect")


def seconds(level: str) -> float:
    flags = () if level else ("--no-guard",)
    command = ["shardcheck", "record", "-o", "out", "--steer", *flags, "--", COMMAND]
    started = time.perf_counter()
    subprocess.run(command, env=os.environ | {"SHARDCHECK_GUARD": level}, capture_output=True, check=True)
    return time.perf_counter() - started


with project():
    rounds = [{level: seconds(level) for level in ("", *LEVELS)} for _ in range(REPEATS)]
added = {level: statistics.median(times[level] - times[""] for times in rounds) for level in LEVELS}
print(f"no guard  {statistics.median(times[''] for times in rounds):.3f} s")
for level in LEVELS:
    print(f"{level:9} {added[level]:+.3f} s")
sys.exit(max(added.values()) >= TARGET_SECONDS)
