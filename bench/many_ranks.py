"""The time and memory of `compare` on simulated ranks, each with 90 weights unless `--layers` says otherwise."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUILD = Path(__file__).resolve().parents[1] / "build"
A_REPLICA = 64  # ranks


def compare(ref: str, test: str, exit_code: int) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MB."""
    started = time.monotonic()
    command = [BUILD / "shardcheck", "compare", ref, test]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if os.waitstatus_to_exitcode(status) != exit_code:
        sys.exit(f"{test} got the wrong verdict")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, peak


flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("ranks", type=int, nargs="*", default=[64, 256, 1024], help="multiples of 64")
flags.add_argument("--layers", type=int, default=80, help="a multiple of 8; a rank's trace has 37 kB for each")
flags.add_argument("--fault", action="store_true", help="one rank has wrong gradients")
args = flags.parse_args()

print("| Ranks | Trace, MB | First run, s | Best of three, s | CPU seconds | Peak memory, MB |")
for ranks in args.ranks:
    with tempfile.TemporaryDirectory() as scratch:
        ref, test, replicas = f"{scratch}/ref", f"{scratch}/test", ranks // A_REPLICA
        size, fault = (str(args.layers), str(replicas)), ["3"] if args.fault else []
        subprocess.run([BUILD / "bench_many_ranks", ref, *size], check=True)
        subprocess.run([BUILD / "bench_many_ranks", test, *size, ref, str(replicas), *fault], check=True)
        os.sync()  # or the writing back competes with the first run
        runs = [compare(ref, test, int(args.fault)) for _ in range(3)]
        seconds, cpu, _ = min(runs)
        peak = max(run[2] for run in runs)
        megabytes = sum(path.stat().st_size for path in Path(test).iterdir()) / 1e6
        print(f"| {ranks} | {megabytes:.0f} | {runs[0][0]:.1f} | {seconds:.1f} | {cpu:.1f} | {peak:.0f} |")
