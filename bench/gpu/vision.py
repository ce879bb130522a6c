"""Checks timm's convolutional models in another memory layout, healthy and with a gradient that is 10% too large.

    python -m bench.gpu.vision VISION.py

VISION.py takes a model's name, `--channels-last`, `--accum` and `--scale`.
"""

import shlex

from .rows import PYTHON, Row, check_all, parser

CONVNEXT, MOBILENET, FAULTY = "convnext_atto", "mobilenetv3_small_050", "stages.2.blocks.3.mlp.fc1"
CASES = (
    (CONVNEXT, "--accum 2", "rounding", ""),
    (CONVNEXT, "--channels-last", "rounding", ""),
    (CONVNEXT, f"--channels-last --scale {FAULTY}=1.1", "bug", FAULTY),
    (MOBILENET, "--channels-last", "rounding", ""),
)

flags = parser(__doc__)
flags.add_argument("program")
args = flags.parse_args()
start = shlex.join([PYTHON, args.program])
rows = [Row(f"{model} {more}", f"{start} {model}", f"{start} {model} {more}", *right) for model, more, *right in CASES]
check_all(args, rows)
