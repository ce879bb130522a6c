"""What slurm.py and gpu.py share."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKPOINTS = ("run/last.pt", "run/best.pt")


@contextlib.contextmanager
def project() -> Iterator[Path]:
    """Works in a new folder with the program."""
    os.environ["PATH"] = f"{HERE.parents[1]}/build:{Path(sys.executable).parent}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copy(HERE / "train.py", folder)
        yield Path(folder)


def case(name: str, script: str, steered: bool = True) -> bool:
    """Whether the script succeeds and, if it is steered, leaves the checkpoints as they were."""
    os.makedirs("run", exist_ok=True)
    for path in CHECKPOINTS:
        Path(path).write_text("real")
    started = time.monotonic()
    done = subprocess.run(["bash", "-ec", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    kept = all(Path(path).exists() and Path(path).read_bytes() == b"real" for path in CHECKPOINTS)
    passed = done.returncode == 0 and kept == steered
    print(f"{'ok' if passed else 'FAILED':7}{time.monotonic() - started:5.0f} s  {name}", flush=True)
    if not passed or "-v" in sys.argv:
        print(f"exit {done.returncode}; checkpoints kept: {kept}\n{done.stdout[-3000:]}", flush=True)
    return passed
