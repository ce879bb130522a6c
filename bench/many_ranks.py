"""The time and memory of `compare` on 64 to 1,024 simulated ranks: python bench/many_ranks.py"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUILD = Path(__file__).resolve().parents[1] / "build"

print("| Ranks | Trace, MB | Seconds | CPU seconds | Peak memory, MB |")
with tempfile.TemporaryDirectory() as scratch:
    ref = f"{scratch}/ref"
    subprocess.run([BUILD / "bench_many_ranks", ref], check=True)
    for replicas in (1, 4, 16):
        test = f"{scratch}/test{replicas}"
        subprocess.run([BUILD / "bench_many_ranks", test, ref, str(replicas)], check=True)
        started = time.monotonic()
        command = [BUILD / "shardcheck", "compare", ref, test]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds = time.monotonic() - started
        if status:
            sys.exit(f"{64 * replicas} ranks did not get `rounding`")
        size = sum(path.stat().st_size for path in Path(test).iterdir()) / 1e6
        peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        print(f"| {64 * replicas} | {size:.0f} | {seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {peak:.0f} |")
