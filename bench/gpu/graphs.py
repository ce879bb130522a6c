"""Checks a graphed Llama against the same program run eagerly.

    python -m bench.gpu.graphs LLAMA.py [FLAGS...]

LLAMA.py takes `--graph`, `--warm-up` and `--fault stale-input`.
"""

import argparse
import shlex

from .rows import PYTHON, Row, check_all, parser

CASES = {
    "--graph from-start": "rounding",
    "--graph after-warm-up": "rounding",
    "--graph backward-only": "rounding",
    "--graph after-warm-up --warm-up 5": "rounding",
    "--graph after-warm-up --warm-up 5 --fault stale-input": "setup.*|bug",
}

flags = parser(__doc__)
flags.add_argument("program", nargs=argparse.REMAINDER)
args = flags.parse_args()
eager = shlex.join([PYTHON, *args.program])
check_all(args, [Row(words, eager, f"{eager} {words}", accept) for words, accept in CASES.items()])
