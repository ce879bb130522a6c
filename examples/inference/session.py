"""ONNX Runtime reads the lines of text.txt, a few tokens and then one at a time. PyTorch is never imported."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="from export.py")
parser.add_argument("--fault", choices=["positions"], help="count decoded tokens from one too far")
args = parser.parse_args()

PREFILL = 12
tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
session = onnxruntime.InferenceSession(args.folder / "model.onnx")
rows = [tokenizer.encode(line).ids for line in Path(__file__).with_name("text.txt").read_text().splitlines()]
width = max(map(len, rows))
ids = np.array([[0] * (width - len(row)) + row for row in rows])
mask = np.array([[0] * (width - len(row)) + [1] * len(row) for row in rows])
positions = (mask.cumsum(1) - 1).clip(0)

cache = {x.name: np.zeros((len(rows), x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]}
for start, end in zip([0, *range(PREFILL, width)], range(PREFILL, width + 1), strict=True):
    given = positions[:, start:end] + (args.fault == "positions" and start > 0)
    feeds = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end], "position_ids": given}
    logits, *present = session.run(None, feeds | cache)
    cache = dict(zip(cache, present, strict=True))
