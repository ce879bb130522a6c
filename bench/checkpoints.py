"""Time `shardcheck compare` on two large checkpoints, beside reading their files.

    python bench/checkpoints.py [--gigabytes 5] [--folder DIR] [--cold] [FORM...]

The reference is a Hugging Face folder in bf16.
Exits 1 if a target is missed: under 500 MB, and half the speed of reading.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

SHARDCHECK = Path(__file__).resolve().parents[1] / "build" / "shardcheck"
FORMS = ("shards", "renamed", "distributed", "pt")
WIDTH = 4096


def write(form: str, path: Path, gigabytes: float) -> None:
    """In a process of its own: a child's peak memory starts from its parent's."""
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    warnings.simplefilter("ignore")
    table = int(gigabytes * 1e8) // WIDTH  # a fifth of all
    layers = round(gigabytes * 0.8e9 / (2 * WIDTH**2))
    values = torch.randn(WIDTH**2 + 2 * WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    prefix = "blocks" if form == "renamed" else "layers"
    state = {f"{prefix}.{n}.weight": values[n : n + WIDTH**2].view(WIDTH, WIDTH).clone() for n in range(layers)}
    state[f"{prefix}.table"] = values[WIDTH : WIDTH + WIDTH**2].view(WIDTH, WIDTH).repeat(table // WIDTH + 1, 1)
    path.mkdir()
    if form == "pt":
        torch.save(state, path / "model.pt")
    elif form == "distributed":
        dcp.save(state, checkpoint_id=path, no_dist=True)
    else:
        count = 2 if form == "reference" else 3
        where = {name: f"model-{n % count + 1:05d}-of-{count:05d}.safetensors" for n, name in enumerate(state)}
        for file in set(where.values()):
            save_file({name: state[name] for name in state if where[name] == file}, path / file)
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))


def forget(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(files: list[Path]) -> tuple[float, float]:
    """Seconds on the clock, and on a core."""
    buffer, started, used = bytearray(1 << 20), time.perf_counter(), time.process_time()
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - started, time.process_time() - used


def compare(ref: Path, test: Path) -> tuple[float, float, float]:
    """The same, and the peak of the largest process in MB."""
    started, environment = time.perf_counter(), os.environ | {"SHARDCHECK_PYTHON": sys.executable}
    child = subprocess.Popen([SHARDCHECK, "compare", ref, test], stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = status
    if status:
        sys.exit(f"`compare` did not say rounding for {test}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=FORMS, help=f"of the test: {', '.join(FORMS)}")
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--folder", help="where the files go, until it ends")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache before each pass")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    args, missed = parser.parse_args(), False
    if args.write:
        write(args.forms[0], args.write, args.gigabytes)
        return 0

    def make(form: str, folder: str) -> Path:
        path = Path(folder, form)
        subprocess.run([sys.executable, __file__, form, "--write", path, f"--gigabytes={args.gigabytes}"], check=True)
        return path

    print("| Test | GB in both | Reading, s (CPU) | `compare`, s (CPU) | Its speed | Peak, MB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory(dir=args.folder) as outer:
        ref = make("reference", outer)
        for form in args.forms:
            with tempfile.TemporaryDirectory(dir=outer) as inner:
                test = make(form, inner)
                files, rounds = [*ref.iterdir(), *test.iterdir()], []
                for _ in range(args.rounds):
                    forget(files if args.cold else [])
                    reading = read(files)
                    forget(files if args.cold else [])
                    rounds.append((*reading, *compare(ref, test)))
                reading, reading_used, seconds, used, peak = map(statistics.median, zip(*rounds, strict=True))
                size = sum(path.stat().st_size for path in files) / 1e9
            times = f"{reading:.1f} ({reading_used:.1f}) | {seconds:.1f} ({used:.1f})"
            print(f"| {form} | {size:.1f} | {times} | {reading / seconds:.0%} | {peak:.0f} |", flush=True)
            missed |= peak >= 500 or seconds > 2 * reading
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
