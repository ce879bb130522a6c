"""The judge's whole report on small stored pairs. After a correction, run `python -m tests.golden.remake`."""

import json
import re
from pathlib import Path

import pytest

from tests.e2e.diagnosis.test_signatures import SLIPS
from tests.support.harness.run import SHARDCHECK
from tests.support.reports import differences

from .samples import REPORTS, SAMPLES, judge, unpack

EXPECTED = json.loads(REPORTS.read_text())
OTHER_ORDER_OF_SUMS = 1e-4  # relative; each CPU's kernels add up an error in their own order
NOT_FROM_TRACES = {"logged_value_differs", "too_little_compared", "value_missing"}
TESTED_APART = ("resume_", "seam_", "tensor_")  # in tests/e2e/seams and tests/e2e/checkpoints
TESTED_APART += tuple(slip[0].partition(":")[0] for slip in SLIPS)  # in tests/e2e/diagnosis


@pytest.fixture(scope="session")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    unpack(folder)
    return folder


@pytest.mark.parametrize("name", [sample.name for sample in SAMPLES])
def test_the_report_is_the_stored_one(name, traces, monkeypatch):
    assert list(differences(EXPECTED[name], judge(SHARDCHECK, traces / name), OTHER_ORDER_OF_SUMS)) == []
    monkeypatch.setenv("SHARDCHECK_SIMD", "scalar")
    monkeypatch.setenv("SHARDCHECK_MAX_FILES", "0")  # as if there were too many ranks to map their files
    assert list(differences(EXPECTED[name], judge(SHARDCHECK, traces / name), OTHER_ORDER_OF_SUMS)) == []


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_report_shows_what_its_name_says(name):
    report = EXPECTED[name]
    assert name.partition("-")[0] in (report["verdict"], *(finding["kind"] for finding in report["findings"]))


def test_every_answer_and_kind_has_a_sample():
    table = "".join(path.read_text() for path in (Path(__file__).parents[2] / "src/verdict").glob("kind*"))
    kinds = set(re.findall(r'"([a-z0-9_]+)",\s*"', table))
    shown = {finding["kind"] for report in EXPECTED.values() for finding in report["findings"]}
    assert "unexplained" in kinds
    assert {kind for kind in kinds - shown - NOT_FROM_TRACES if not kind.startswith(TESTED_APART)} == set()
    assert {report["verdict"] for report in EXPECTED.values()} == {"rounding", "setup", "bug", "inconclusive"}


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        (1.0, 1.00001, True),
        (1.0, 1.001, False),
        ("off by 1.2e-07", "off by 1.3e-07", True),
        ("off by 1.2e-07", "off by 1.4e-07", False),
        ("at step 1", "at step 2", False),
        ("`layers.0.mlp`", "`layers.1.mlp`", False),
        ({"limit": None}, {}, False),
        (["a"], ["a", "b"], False),
    ],
)
def test_only_the_last_digit_may_differ(old, new, same):
    assert (not list(differences(old, new, OTHER_ORDER_OF_SUMS))) == same
