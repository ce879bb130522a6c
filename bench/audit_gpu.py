"""`audit` on 1.1 billion weights and two ranks: two faults, and the time of a clean one. It needs a GPU.

python bench/audit_gpu.py [flags of billion_model.py]

`--layers 2 --width 512 --vocabulary 500 --length 64` rehearses it on a CPU. While the faults run, so do the small
healthy programs of gpu_kernels.py.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
# Both ranks fit on one GPU of 80 GB in fp32, where attention with shared keys keeps its whole matrix of scores.
MODEL = [*TORCHRUN, str(HERE / "billion_model.py"), "--rows", "2", "--length", "1024", *sys.argv[1:]]
LONGEST = 3  # times a plain launch


def timed(command, check=False):
    started = time.monotonic()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=check).stdout
    return output, time.monotonic() - started


def audit(name, command, wanted="consistent", place=""):
    with tempfile.TemporaryDirectory() as folder:
        output, seconds = timed([HERE.parent / "build" / "shardcheck", "audit", "--json", "-o", folder, "--", *command])
    report = json.loads(output)
    lines = [f"{name} in {seconds:.0f} s: {report.get('verdict')}, {report.get('summary') or report['failure']}"]
    lines += [f"{probe['name']} {probe['outcome']}: {probe['text']}" for probe in report.get("probes", ())]
    print("\n    ".join(lines + report.get("notes", [])), flush=True)
    return report.get("verdict") == wanted and place in report["summary"], seconds


# The first also reads PyTorch from the disk.
steps, plain = min((timed(MODEL, check=True) for _ in range(2)), key=lambda launch: launch[1])
print("plain steps:", *(f"{json.loads(line)['seconds']:.2f}" for line in steps.splitlines() if line[:1] == "{"), "s")
clean, seconds = audit("healthy", MODEL)
print(f"a plain launch of ten steps takes {plain:.0f} s, and a clean audit {seconds / plain:.1f} times that")
with ThreadPoolExecutor() as pool:
    kinds = ("convolutions", "recurrent", "attention")
    small = pool.map(lambda kind: audit(kind, [sys.executable, HERE / "gpu_kernels.py", kind]), kinds)
    found = [audit(flag, [*MODEL, flag, "1"], "bug", "`layers.1.") for flag in ("--fault-layer", "--leak-layer")]
sys.exit(not (clean and all(right for right, _ in (*found, *small)) and seconds <= LONGEST * plain))
