"""Tests a row's label without shardcheck: plain runs of a healthy pair agree, and those of a faulty one do not.

Those of a `setup` pair differ as they are, and agree once that difference is removed.
Gradients are compared as sorted values, over all steps and ranks, which needs no knowledge of names or layouts.
"""

import collections
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from .case import HERE, command

# The largest relative gap of a healthy pair. `fp64` lifts the program, though libraries keep some sums in fp32;
# `fp32` and `bf16` are for programs that cannot be lifted; `printed` compares the last line of output.
LIMITS = {"fp64": 1e-6, "fp32": 1e-5, "bf16": 1e-2, "printed": 1e-4}
LEFT_OUT = ("--bf16", "--autocast", "--precision=bf16")


def without_copies(ranks):
    """A tensor that several ranks hold alike counts once."""
    counts = collections.Counter()
    for tensors in ranks:
        counts |= collections.Counter(tensor.numpy().tobytes() for tensor in tensors)
    return torch.frombuffer(bytearray(b"".join(counts.elements())), dtype=torch.float64)


def levelled(case):
    """Both commands with no dropout. The proof's flag is taken from the test if that has it, or else given to both."""
    flags = case.proof.split()[1:]
    added = [flag for flag in flags if flag not in case.test.split()]
    kept = ([word for word in line.split() if word not in ("--dropout", *flags)] for line in (case.ref, case.test))
    return [" ".join(words + added) for words in kept]


def run_plainly(line, mode, launcher, variables):
    """The values that the run gave, by the moment at which they were read."""
    words = [word for word in command(line, launcher) if mode not in ("fp64", "fp32") or word not in LEFT_OUT]
    with tempfile.TemporaryDirectory() as scratch:
        path = os.pathsep.join([str(HERE / "plain"), variables["PYTHONPATH"]])
        variables = variables | {"PYTHONPATH": path, "CORPUS_PROOF": mode, "CORPUS_GRADIENTS": scratch}
        done = subprocess.run(
            words, cwd=scratch, env=variables, capture_output=True, text=True, check=True, timeout=600
        )
        ranks = [torch.load(file) for file in Path(scratch).glob("*.gradients")]
    if mode == "printed":
        numbers = re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?", done.stdout.splitlines()[-1])
        return {mode: torch.tensor([float(number) for number in numbers], dtype=torch.float64)}
    moments = {moment for rank in ranks for moment, tensors in rank.items() if tensors}
    return {moment: without_copies(rank[moment] for rank in ranks) for moment in moments}


def gap(ref, test):
    """Zeros, such as a flat shard's padding, change nothing."""
    length = max(len(ref), len(test))

    def ordered(values):
        padded = torch.cat([values, values.new_zeros(length - len(values))])
        return torch.cat([padded.clamp(min=0).sort().values, padded.clamp(max=0).sort().values])

    ref, test = ordered(ref), ordered(test)
    return ((test - ref).norm() / ref.norm()).nan_to_num(1).item()


def largest_gap(lines, *how):
    ref, test = (run_plainly(line, *how) for line in lines)
    return max(gap(ref[moment], test[moment]) for moment in ref.keys() & test.keys())


def prove(case, launcher, variables):
    mode = case.proof.split()[0]
    try:
        worst = largest_gap(levelled(case), mode, launcher, variables | {"CORPUS_NO_DROPOUT": "1"})
        holds, detail = (worst > LIMITS[mode]) == (case.truth == "bug"), f"{case.truth}, {mode}: {worst:.1e}"
        if case.truth == "setup":
            given = largest_gap((case.ref, case.test), mode, launcher, variables)
            holds, detail = holds and given > LIMITS["fp32"], f"{detail}, and {given:.1e} as given"
    except subprocess.CalledProcessError as error:
        return {"outcome": "CRASH", "detail": error.stderr.strip()[-600:]}
    return {"outcome": "proved" if holds else "WRONG LABEL", "detail": detail, "gap": worst}
