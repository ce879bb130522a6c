"""The GPU sketch kernel beside a device copy and the same sketch in PyTorch.

python -m bench.sketch_kernel [--tune] [--brief]
"""

import functools
import itertools
import statistics
import sys

import torch

from tests.e2e.sketch import kernels

WIDTH = 4096
# Threads in a block, blocks on a multiprocessor, bytes in flight for each thread, and stages.
TUNINGS = [(512, 1, 128, 2), (512, 1, 128, 4), (512, 1, 96, 3), (512, 1, 96, 1), (512, 1, 64, 2), (256, 2, 128, 2)]


def seconds(work, inputs, calls=32):
    """The median of five rounds. Inputs rotate, so that none is still in the cache."""
    rounds = []
    for _ in range(6):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(3_000_000)  # the calls queue up behind it, so Python's share is not timed
        start.record()
        for values in itertools.islice(itertools.cycle(inputs), calls):  # 32 sketches share one kernel that adds up
            work(values)
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) / 1e3 / calls)
    return statistics.median(rounds[1:])


def inputs_of(dtype, megabytes):
    rows = (megabytes << 20) // dtype.itemsize // WIDTH
    return [torch.randn(rows, WIDTH, device="cuda", dtype=dtype) for _ in range(max(2, 512 // megabytes))]


def copy_rate(inputs):
    """In TB/s, counting the bytes read and the bytes written."""
    targets = {id(values): torch.empty_like(values) for values in inputs}
    return 2 * inputs[0].nbytes / seconds(lambda values: targets[id(values)].copy_(values), inputs) / 1e12


def rate(work, inputs, calls=32):
    return inputs[0].nbytes / seconds(work, inputs, calls) / 1e12


def tune():
    """The kernels that are fastest on the hardest case, which is the smallest 16-bit tensor."""
    gpus = {tuning: kernels.Gpu(tuning) for tuning in TUNINGS}
    inputs = inputs_of(torch.bfloat16, 64)
    rates = {tuning: rate(gpu.sketch, inputs) for tuning, gpu in gpus.items()}
    print(", ".join(f"{tuning} {found:.2f}" for tuning, found in rates.items()), flush=True)
    return gpus[max(rates, key=rates.get)]


def in_pytorch(gpu, dtype):
    inputs, eager = inputs_of(dtype, 256), kernels.whole_bands_in_pytorch
    bands = torch.arange(inputs[0].numel() // kernels.BUCKETS, device="cuda")[:, None]
    gpu.sketch(inputs[0])
    for name, work in {"eager": eager, "compiled": torch.compile(eager, dynamic=False)}.items():
        agrees = "the same" if gpu.collect()[1] == int(work(inputs[0], bands)[1]) % 2**64 else "ANOTHER"
        found = rate(functools.partial(work, band=bands), inputs, calls=2)
        print(f"PyTorch, {name}, {dtype}, 256 MB: {found:.3f} TB/s, {agrees} digest", flush=True)


def main():
    if not torch.cuda.is_available():
        sys.exit("the kernel needs a GPU")
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    gpu = tune() if "--tune" in sys.argv else kernels.Gpu()
    print("| Type | MB | Copy, TB/s | Sketch, TB/s | Of copy | Column shard | Unaligned | Of copy |")
    brief = "--brief" in sys.argv
    for dtype, megabytes in itertools.product([torch.bfloat16] if brief else kernels.CODES, (64, 256, 1024)):
        inputs = inputs_of(dtype, megabytes)
        copy, whole = copy_rate(inputs), rate(gpu.sketch, inputs)
        shard = rate(lambda values: gpu.sketch(values, WIDTH, (2 * WIDTH, 1)), inputs)
        unaligned = rate(lambda values: gpu.sketch(values, 3), inputs)
        rates = f"{copy:.2f} | {whole:.2f} | {whole / copy:.1%} | {shard:.2f} | {unaligned:.2f}"
        print(f"| {dtype} | {megabytes} | {rates} | {unaligned / copy:.1%} |", flush=True)
    for dtype in () if brief else (torch.bfloat16, torch.float32):
        in_pytorch(gpu, dtype)


if __name__ == "__main__":
    main()
