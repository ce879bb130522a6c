"""`audit` on 1.1 billion weights and two ranks: two faults, and the time of a clean one. It needs a GPU.

python bench/audit_gpu.py [flags of billion_model.py]

`--layers 2 --width 512 --vocabulary 500 --length 64` rehearses it on a CPU.
"""

import json
import subprocess
import sys
import tempfile
import time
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


def audit(wanted, place, *fault):
    with tempfile.TemporaryDirectory() as folder:
        output, seconds = timed(
            [HERE.parent / "build" / "shardcheck", "audit", "--json", "-o", folder, "--", *MODEL, *fault]
        )
    report = json.loads(output)
    print(
        *fault or ["healthy"], f"in {seconds:.0f} s:", report.get("verdict"), report.get("summary") or report["failure"]
    )
    return report.get("verdict") == wanted and place in report["summary"], seconds


plain = min(timed(MODEL, check=True)[1] for _ in range(2))  # the first also reads PyTorch from the disk
clean, seconds = audit("consistent", "")
print(f"a plain launch of ten steps takes {plain:.0f} s, and a clean audit {seconds / plain:.1f} times that")
found = [audit("bug", "`layers.1.", flag, "1")[0] for flag in ("--fault-layer", "--leak-layer")]
sys.exit(not (clean and all(found) and seconds <= LONGEST * plain))
