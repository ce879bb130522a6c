"""A few rows of bench/corpus, its tables' form, and its grading. `python -m bench.corpus` runs every row."""

import re
from dataclasses import replace

import pytest

from bench.corpus import environments, proof, score
from bench.corpus.case import PROGRAMS, Case, all_cases
from tests.support.harness.run import SHARDCHECK

CASES = {case.id: case for case in all_cases()}
QUICK = (
    "sweep/mixtral-accum",
    "sweep/bart-input_detached",  # one branch of three, behind a tied table that two lookups share
    "sweep/codegen-off_by_one-autocast",  # right rows in a wrong order, which move what follows only a little
    "sweep/deberta_v2-input_grad_doubled-bf16",  # too faint for any weight's limit in bf16
)


@pytest.fixture(scope="module")
def entry():
    with environments.entered("transformers") as entered:
        yield entered


@pytest.mark.parametrize(("accept", "outcome"), [("rounding", "proved"), ("bug", "WRONG LABEL")])
def test_plain_runs_tell_a_wrong_label(entry, accept, outcome):
    assert proof.prove(replace(CASES[QUICK[0]], accept=accept), *entry)["outcome"] == outcome


@pytest.mark.parametrize("name", QUICK)
def test_the_answer_is_right(entry, name):
    result = score.check(CASES[name], *entry, SHARDCHECK)
    assert result["outcome"] == "right", result


def test_deepspeeds_muon_is_right_until_it_loses_its_momentum():
    with environments.entered("deepspeed") as entered:
        report = score.check(CASES["frameworks/ds_muon-forgets"], *entered, SHARDCHECK)["report"]
    assert [(found["class"], found["step"], found["phase"]) for found in report["findings"]] == [("bug", 2, "update")]


def test_every_row_can_be_run():
    assert len(CASES) == len(all_cases())
    for case in CASES.values():
        assert case.environment in environments.ENVIRONMENTS and case.proof.split()[0] in proof.LIMITS, case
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
