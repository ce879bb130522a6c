"""Time `shardcheck logs` on a large Megatron-LM log, beside a Python regular-expression loop.

    python bench/logs.py [--megabytes 1000] [--rounds 3]

Exits 1 if a target is missed: 10 times as fast, 64 MB plus the steps, and linear growth.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

STEP_BYTES = 40
LINE = (
    " [2026-03-01 10:00:00] iteration {:8d}/ 9000000 | consumed samples: {:12d} |"
    " elapsed time per iteration (ms): {:.1f} | learning rate: {:.6E} | global batch size:   512 |"
    " lm loss: {:.6E} | loss scale: 1.0 | grad norm: {:.3f} | number of skipped iterations:   0 |"
    " number of nan iterations:   0 |\n"
)
VALIDATION = " validation loss at iteration {} | lm loss value: 2.500000E+00 | lm loss PPL: 1.218249E+01 | \n"
PATTERN = re.compile(r"iteration\s+(\d+)/.*?lm loss: (\S+) \|.*?grad norm: (\S+) \|")


def write_log(path: Path, megabytes: float) -> int:
    """Write lines whose fields vary in width, as real ones do. Return the count of steps."""
    draw = random.Random(0).uniform
    size = step = 0
    with path.open("w") as out:
        while size < megabytes * 1e6:
            step += 1
            size += out.write(LINE.format(step, 512 * step, draw(900, 1100), 3e-4, draw(2, 3), draw(0, 12)))
            if step % 1000 == 0:
                size += out.write(VALIDATION.format(step))
    return step


def python_loop(path: Path) -> None:
    steps = []
    with path.open() as lines:
        for line in lines:
            found = PATTERN.search(line)
            if found:
                steps.append((int(found[1]), float(found[2]), float(found[3])))
    print(len(steps), "steps")


def measure(command: list[str], steps: int) -> tuple[float, float]:
    """Return the seconds of processor time and the peak megabytes of a command that must report `steps`."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    if f"{steps} steps" not in output:
        raise SystemExit(f"{command[0]} did not read {steps} steps")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--megabytes", type=float, default=1000)
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--shardcheck", default=str(Path(__file__).resolve().parents[1] / "build" / "shardcheck"))
    flags.add_argument("--python-loop", type=Path, help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.python_loop:
        python_loop(args.python_loop)
        return 0

    print("size MB     steps  shardcheck s  peak MB  steps MB  Python s  peak MB  ratio")
    seconds_per_step = []
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "megatron.log"
        for megabytes in args.megabytes / 10, args.megabytes:
            steps = write_log(log, megabytes)
            commands = [args.shardcheck, "logs", str(log)], [sys.executable, __file__, "--python-loop", str(log)]
            rounds = [[measure(command, steps) for command in commands] for _ in range(args.rounds)]
            (ours, peak), (theirs, their_peak) = (min(runs) for runs in zip(*rounds, strict=True))
            held = steps * STEP_BYTES / 1e6
            seconds_per_step.append(ours / steps)
            print(
                f"{megabytes:7.0f} {steps:9d} {ours:13.3f} {peak:8.0f} {held:9.0f}"
                f" {theirs:9.2f} {their_peak:8.0f} {theirs / ours:6.1f}"
            )
    growth = seconds_per_step[1] / seconds_per_step[0]
    print(f"time per step at ten times the size: x{growth:.2f}")
    return int(theirs / ours < 10 or peak > 64 + held or growth > 1.5)


if __name__ == "__main__":
    sys.exit(main())
