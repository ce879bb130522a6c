"""Checks a graphed Llama against the same program run eagerly. Exit 0 if the healthy pairs are `rounding`, and a
batch that is never copied into the graph is not.

    python bench/graphs.py LLAMA.py [FLAGS...]

LLAMA.py takes `--graph`, `--warm-up` and `--fault stale-input`. Without a GPU the graphs are the tests' stand-in.
"""

import shlex
import sys
from pathlib import Path

import torch

import shardcheck

STAND_IN = Path(__file__).resolve().parents[1] / "tests/support/programs/cuda_graphs.py"
CASES = {
    "--graph from-start": {"rounding"},
    "--graph after-warm-up": {"rounding"},
    "--graph backward-only": {"rounding"},
    "--graph after-warm-up --warm-up 5 --fault stale-input": {"setup", "bug"},
}


def main(*program):
    on_gpu, right = torch.cuda.is_available(), 0
    print(torch.cuda.get_device_name() if on_gpu else "no GPU: graphs are emulated")
    for flags, accepted in CASES.items():
        test = [sys.executable, *([] if on_gpu else [STAND_IN]), *program, *shlex.split(flags)]
        verdict = shardcheck.check([sys.executable, *program], test)
        right += verdict.verdict in accepted
        print("right" if verdict.verdict in accepted else "WRONG", flags, verdict.verdict, verdict.summary, sep="  ")
    return right != len(CASES)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
