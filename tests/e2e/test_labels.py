"""Proves the label of each case without shardcheck: in fp64, rounding is too small to be taken for anything else."""

import functools
import json
import math
import shlex
import subprocess

import pytest

from tests.support.harness.case import Shape
from tests.support.harness.cases import BY_ID, CASES

SAME, DIFFERENT = 1e-10, 1e-8


@pytest.fixture(scope="module")
def gap(launcher, tmp_path_factory):
    """The largest relative difference between two runs' losses and unclipped gradient norms."""
    path = tmp_path_factory.mktemp("labels") / "results.json"

    @functools.cache
    def results(run, precision, steps):
        path.unlink(missing_ok=True)
        command = run.command(launcher, *Shape(precision).flags(), "--steps", str(steps), "--results", str(path))
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert done.returncode == 0, done.stderr
        return [value for step in json.loads(path.read_text()) for value in step.values()]

    def difference(a, b):
        if a == b:
            return 0.0
        return abs(a - b) / max(abs(a), abs(b)) if math.isfinite(a - b) else math.inf

    def between(case, *runs):
        # Master weights change nothing in fp64. Those pairs share one layout, so rounding cannot part them in bf16.
        precision = "bf16" if "master_precision" in (case.kind, case.behind) else "fp64"
        # The last checked update shows in the loss of the step after it.
        first, second = (results(run, precision, case.steps + 1) for run in runs)
        return max(difference(a, b) for a, b in zip(first, second, strict=True))

    return between


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_label(case, gap):
    if case.verdict == "rounding":
        assert gap(case, case.ref, case.test) < SAME
        return
    assert gap(case, case.ref, case.test) > DIFFERENT
    if case.verdict == "bug":
        repaired = case.test.without_fault()
        assert gap(case, case.test, repaired) > DIFFERENT
        if case.behind:
            assert gap(case, case.ref, repaired) > DIFFERENT
        else:
            assert gap(case, case.ref, repaired) < SAME


def test_a_local_loss_changes_the_log(launcher):
    commands = BY_ID["gpt-logged_value_differs-healthy"].commands(launcher, Shape("fp64"))
    ref, test = (subprocess.check_output(shlex.split(command), text=True).split() for command in commands)
    loss = ref.index("loss") + 1
    assert float(test[loss]) < 0.75 * float(ref[loss])


def test_ids_are_unique():
    assert len(BY_ID) == len(CASES)
