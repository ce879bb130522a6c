"""What recording costs on 1.1 billion parameters, and whether `check` is right there. It needs a GPU.

python bench/billion.py cost|size|healthy|fault [flags of billion_model.py]
"""

import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SHARDCHECK = str(HERE.parent / "build" / "shardcheck")
MODEL = [str(HERE / "billion_model.py"), *sys.argv[2:]]
PLAIN = [sys.executable, *MODEL]


def steps_of(command):
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"step"')]


def record(folder, *flags):
    return steps_of([SHARDCHECK, "record", "-o", folder, "--steer", *flags, "--", *PLAIN])


def megabytes(folder, pattern="rank*"):
    return sum(path.stat().st_size for path in Path(folder).glob(pattern)) / 1e6


def cost(scratch):
    """Step 8 tests the clipping, and so waits for the GPU once more."""
    ref, plain = f"{scratch}/ref", None
    runs = {
        "plain": lambda: steps_of(PLAIN),
        "reference": lambda: record(ref, "--steps", "8", "--trace", "sketch"),
        "twin": lambda: record(f"{scratch}/twin", "--ref", ref, "--twin", "1"),
        "test": lambda: record(f"{scratch}/test", "--ref", ref),
    }
    for name, run in runs.items():
        steps = run()
        seconds = [step["seconds"] for step in steps]
        usual = statistics.median(seconds[2:7])
        plain = plain or usual
        print(
            f"{name:10} steps 1, 2 and 8: {seconds[0]:.2f}, {seconds[1]:.3f} and {seconds[7]:.3f} s;",
            f"others {usual:.4f} s,",
            f"{usual / plain:.3f} times plain; GPU memory {max(step['bytes'] for step in steps) / 1e9:.3f} GB",
            flush=True,
        )


def size(scratch):
    """One full step is recorded. Each further one adds as much again, less the starting weights."""
    full, ref, test = (f"{scratch}/{name}" for name in ("full", "ref", "test"))
    seconds = record(full, "--steps", "1", "--trace", "full")[0]["seconds"]
    weights = megabytes(full, "*step2*")
    print(f"full: step 1 takes {seconds:.1f} s; 3 steps are {weights + 3 * (megabytes(full) - weights):.0f} MB")
    record(ref, "--trace", "sketch")
    record(test, "--ref", ref)
    print(f"sketches of 3 steps: the reference {megabytes(ref):.0f} MB, the test {megabytes(test):.1f} MB")


def check(scratch, *fault):
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    test = [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node", "2", *MODEL, *fault]
    started = time.monotonic()
    command = [SHARDCHECK, "check", "-o", scratch, "--trace", "sketch", "--ref", shlex.join(PLAIN)]
    subprocess.run([*command, "--test", shlex.join(test)], check=False)
    print(f"the check took {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    parts = {"cost": cost, "size": size, "healthy": check, "fault": lambda folder: check(folder, "--fault-layer", "13")}
    with tempfile.TemporaryDirectory() as folder:
        parts[sys.argv[1]](folder)
