"""`check` on the labelled pairs. `python -m tests.support.harness.run` runs every one in every precision."""

import pytest

from tests.support.harness import run
from tests.support.harness.case import Shape
from tests.support.harness.cases import CASES, TENSOR_PARALLEL

# Found and placed, but under another name.
MISNAMED = {"moe-ep2-exchange_wrong_axis-experts"}


def chosen():
    """Tensor parallelism in both precisions, the rest in one each; those that share a reference stay together."""
    pairs = []
    for number, case in enumerate(CASES):
        precisions = [precision for precision in ("fp32", "bf16") if precision in case.precisions]
        pairs += [
            (case, precision)
            for precision in (precisions if case in TENSOR_PARALLEL else [precisions[number % len(precisions)]])
        ]
    pairs.sort(key=lambda pair: (pair[1], pair[0].ref.program, pair[0].ref.flags))
    return [pytest.param(case, precision, id=f"{case.id}-{precision}") for case, precision in pairs]


@pytest.fixture(scope="module")
def stored():
    return {}


@pytest.mark.parametrize(("case", "precision"), chosen())
def test_the_verdict_its_place_and_its_kind(case, precision, launcher, stored, tmp_path):
    shape = Shape(precision, width=32)
    report = run.check(case, shape, launcher, tmp_path / "out", stored=stored)
    outcome = run.grade(case, shape, report)
    assert outcome == "ok" or (outcome == "wrong kind" and case.id in MISNAMED), run.describe(report)
