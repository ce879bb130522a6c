"""Time the comparison kernel and the matrix product beside PyTorch, and print Markdown tables.

Exits 1 if a target is missed: 60% of a plain read, 20 times assert_close, 80% of torch.mm.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

TYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
COMPARISONS = [(name, 4096) for name in TYPES] + [("bf16", 64), ("bf16", 0)]  # 0: all in one row
PRODUCTS = [
    ("fp32", 1024, 1024, 1024, "NN"),
    ("fp64", 1024, 1024, 1024, "NN"),
    ("fp32", 256, 2048, 512, "NT"),
    ("fp32", 256, 512, 2048, "NN"),
    ("fp32", 2048, 512, 256, "TN"),
    ("fp32", 32, 50304, 64, "NT"),
    ("fp32", 32, 64, 50304, "NN"),
    ("fp32", 50304, 64, 32, "TN"),
    ("fp32", 32, 32, 32, "NT"),
]
ASSERT_CLOSE_BYTES = 64 << 20  # it is too slow, and needs too much memory, for the whole tensor


def best_time(call: Callable[[], object], at_least: int = 3) -> float:
    times: list[float] = []
    while len(times) < at_least or sum(times) < 0.1:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def ours(options: argparse.Namespace, *words: object) -> list[float]:
    environment = {**os.environ, "SHARDCHECK_THREADS": str(options.threads)}
    output = subprocess.check_output([options.program, *map(str, words)], env=environment)
    return [float(word) for word in output.split()]


@functools.cache
def assert_close_speed(name: str) -> float:
    ref = torch.rand(ASSERT_CLOSE_BYTES // TYPES[name].itemsize).to(TYPES[name])
    test = ref.clone()
    return 2e-9 * ASSERT_CLOSE_BYTES / best_time(lambda: torch.testing.assert_close(test, ref), at_least=2)


def comparisons(options: argparse.Namespace) -> bool:
    print("| Type | Row length | GB/s | Of a plain read | Times `assert_close` |\n|---|---|---|---|---|")
    size, met = options.megabytes << 20, True
    for name, columns in COMPARISONS:
        count = size // TYPES[name].itemsize
        shape = (count // columns, columns) if columns else (1, count)
        runs = [ours(options, "diff", name, *shape) for _ in range(options.rounds)]
        speed, read = (2e-9 * size / min(times) for times in zip(*runs, strict=True))
        gain = speed / assert_close_speed(name)
        print(f"| {name} | {columns or 'one row'} | {speed:.1f} | {speed / read:.0%} | {gain:.0f} |", flush=True)
        met &= speed >= 0.6 * read and gain >= 20
    print(f"\nOne call on 64 values: {1e9 * ours(options, 'diff', 'fp32', 1, 64)[0]:.0f} ns\n")
    return met


def products(options: argparse.Namespace) -> bool:
    print("| Type | m x n x k | Form | GFLOP/s | Of `torch.mm` |\n|---|---|---|---|---|")
    met = True
    for name, m, n, k, form in PRODUCTS:
        a = torch.rand(k, m).T if form[0] == "T" else torch.rand(m, k)
        b = torch.rand(n, k).T if form[1] == "T" else torch.rand(k, n)
        out = torch.empty(m, n, dtype=TYPES[name])
        multiply = functools.partial(torch.mm, a.to(TYPES[name]), b.to(TYPES[name]), out=out)
        runs = [(ours(options, "matmul", name, m, n, k, form)[0], best_time(multiply)) for _ in range(options.rounds)]
        mine, theirs = (min(times) for times in zip(*runs, strict=True))
        print(
            f"| {name} | {m} x {n} x {k} | {form} | {2e-9 * m * n * k / mine:.0f} | {theirs / mine:.0%} |",
            flush=True,
        )
        met &= theirs >= 0.8 * mine
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=Path(__file__).parents[1] / "build" / "bench_kernels")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=256, help="of each tensor; keep it above the caches")
    parser.add_argument("--only", choices=["diff", "matmul"])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    simd = subprocess.check_output([options.program, "simd"], text=True).strip()
    print(f"{simd}, {options.threads} threads, PyTorch {torch.__version__}\n")
    tables = {"diff": comparisons, "matmul": products}
    met = [table(options) for name, table in tables.items() if options.only in (None, name)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
