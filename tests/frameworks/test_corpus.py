"""A few rows of bench/corpus, its tables' form, and its grading. `python -m bench.corpus` runs every row."""

import re

import pytest

from bench.corpus import environments, proof, score
from bench.corpus.case import PROGRAMS, Case, all_cases
from tests.support.harness.run import SHARDCHECK

CASES = {case.id: case for case in all_cases()}
QUICK = ("sweep/mixtral-accum", "sweep/bert-bias_twice")


@pytest.fixture(scope="module")
def entry():
    with environments.entered("transformers") as entered:
        yield entered


@pytest.mark.parametrize("name", QUICK)
def test_the_label_holds_and_the_answer_is_right(entry, name):
    assert proof.prove(CASES[name], *entry)["outcome"] == "proved"
    result = score.check(CASES[name], *entry, SHARDCHECK)
    assert result["outcome"] == "right", result


def test_every_row_can_be_run():
    assert len(CASES) == len(all_cases())
    for case in CASES.values():
        assert case.environment in environments.ENVIRONMENTS and case.proof in ("", *proof.LIMITS), case
        assert set(re.findall(r"\w+\.py", f"{case.ref} {case.test}")) <= PROGRAMS.keys(), case
        assert case.truth in ("rounding", "setup", "bug") and re.compile(case.place), case


def report(verdict, behind=None, tensor=None):
    findings = [{"class": "bug", "tensor": tensor}] if tensor else []
    return {"verdict": verdict, "findings": findings, "after_alignment": behind and report(behind)}


@pytest.mark.parametrize(
    ("accept", "given", "outcome"),
    [
        ("bug", report("bug", tensor="head"), "right"),
        ("bug", report("bug", tensor="embedding"), "MISPLACED"),
        ("bug", report("setup", "rounding"), "FALSE ROUNDING"),
        ("setup>rounding", report("rounding"), "FALSE ROUNDING"),
        ("setup>rounding", report("setup", "inconclusive"), "INCONCLUSIVE"),
        ("setup", report("setup", "inconclusive"), "right"),
        ("rounding", report("bug", tensor="head"), "FALSE BUG"),
        ("rounding", report("setup", "rounding"), "WRONG VERDICT"),
        ("rounding", {"failure": {}}, "CRASH"),
    ],
)
def test_grades(accept, given, outcome):
    assert score.grade(Case("table", "name", "torch", "", "", accept, place="^head$"), given) == outcome
