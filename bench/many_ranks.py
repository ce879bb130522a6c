"""The time and memory of `compare` on 64 to 1,024 simulated ranks: python bench/many_ranks.py"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUILD = Path(__file__).resolve().parents[1] / "build"


def compare(ref: str, test: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MB."""
    started = time.monotonic()
    command = [BUILD / "shardcheck", "compare", ref, test]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{test} did not get `rounding`")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, peak


print("| Ranks | Trace, MB | First run, s | Best of three, s | CPU seconds | Peak memory, MB |")
with tempfile.TemporaryDirectory() as scratch:
    ref = f"{scratch}/ref"
    subprocess.run([BUILD / "bench_many_ranks", ref], check=True)
    for replicas in (1, 4, 16):
        test = f"{scratch}/test{replicas}"
        subprocess.run([BUILD / "bench_many_ranks", test, ref, str(replicas)], check=True)
        os.sync()  # or the writing back competes with the first run
        runs = [compare(ref, test) for _ in range(3)]
        seconds, cpu, _ = min(runs)
        peak = max(run[2] for run in runs)
        size = sum(path.stat().st_size for path in Path(test).iterdir()) / 1e6
        print(f"| {64 * replicas} | {size:.0f} | {runs[0][0]:.1f} | {seconds:.1f} | {cpu:.1f} | {peak:.0f} |")
