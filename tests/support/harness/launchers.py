"""Two ways to start a script on some ranks. A launcher maps a number of processes to the start of a command."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HARNESS = Path(__file__).resolve().parent
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def torchrun(processes):
    """The real thing, which pays for importing PyTorch in every process."""
    if processes == 1:
        return [sys.executable]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node", str(processes)]


@contextlib.contextmanager
def fork_server(*preloads, variables=None):
    """Start a fork server, and give its launcher. `preloads` are scripts that it runs first, with `variables` set."""
    with tempfile.TemporaryDirectory() as folder:
        socket = os.path.join(folder, "socket")
        with subprocess.Popen(
            [sys.executable, HARNESS / "server.py", socket, *preloads],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ONE_THREAD | (variables or {}),
        ) as server:
            if server.stdout.readline() != b"ready\n":
                raise RuntimeError("the fork server did not start; its error is above")
            yield lambda processes: [sys.executable, "-S", "-E", str(HARNESS / "client.py"), socket, str(processes)]
