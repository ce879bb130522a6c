"""The bypassed step, in which each repeated block runs alone."""

import json
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support.harness.run import SHARDCHECK, describe

PROGRAM = str(Path(__file__).with_name("program.py"))
NOT_TESTED = "the blocks were not tested one by one"


@pytest.fixture
def check(launcher, tmp_path):
    """One report for each test, which adds its words to the reference's and runs on two ranks."""

    def run(both, *tests, flags=()):
        ref, others = (shlex.join([*launcher(ranks), PROGRAM, *both.split()]) for ranks in (1, 2))
        command = [SHARDCHECK, "check", "--json", "-o", tmp_path / "out", *flags, "--ref", ref]
        command += [word for test in tests for word in ("--test", f"{others} {test}")]
        reports = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
        return reports["tests"] if len(tests) > 1 else reports

    return run


def blocks_of(report):
    return next((fact["text"] for fact in report["facts"] if fact["label"] == "blocks"), "")


def assert_healthy(report):
    assert report["verdict"] == "rounding", describe(report)
    assert blocks_of(report).startswith("each of 12 ran alone"), report["notes"]
    assert report["resolution"]["between_blocks"] > report["resolution"]["median"]


def assert_found(report, place="parts.7"):
    assert report["verdict"] == "bug", describe(report)
    assert report["findings"][0]["tensor"].startswith(place), describe(report)


@pytest.mark.parametrize("style", ["plain", "keyword", "two-streams", "stages"])
def test_blocks_are_found_however_they_are_joined(check, style):
    healthy, scaled = check(style, "", "factor")
    assert_healthy(healthy)
    assert_found(scaled, "parts.7.down.weight")
    assert scaled["findings"][0]["factor"] == pytest.approx(1.025, abs=0.006)


@pytest.mark.parametrize(("variant", "fault"), [("recompute", "slope"), ("reentrant", "slope"), ("compiled", "factor")])
def test_the_test_may_run_its_blocks_another_way(check, variant, fault):
    healthy, faulty = check("plain", variant, f"{variant} {fault}")
    assert_healthy(healthy)
    assert_found(faulty)


def test_sketches_show_it_too(check):
    healthy, faulty = check("plain", "", "slope", flags=["--trace", "sketch"])
    assert_healthy(healthy)
    assert_found(faulty)


def test_a_late_fault_is_placed_inside_a_block_that_sketches_saw_from_outside(check, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCHECK_FULL_MB", "0")
    report = check("plain", "late")
    assert_found(report, "parts.7.down")
    assert (report["findings"][0]["phase"], report["findings"][0]["step"]) == ("forward", 2)
    lines = map(json.loads, (tmp_path / "out/ref/rank0.jsonl").read_text().splitlines())
    outputs = Counter(line["step"] for line in lines if line.get("phase") == "forward")
    assert (outputs[1], outputs[2]) == (3 + 3 * 12, 3 + 12)


def test_blocks_are_tested_alone_behind_other_weights_and_data(check):
    healthy, faulty = check("plain", "other-seed", "other-seed factor")
    assert healthy["verdict"] == "setup"
    assert_healthy(healthy["after_alignment"])
    assert_found(faulty, "parts.7.down.weight")


def test_what_a_block_hands_to_its_neighbours_is_compared(check):
    reports = check("plain", "long-output", "long-input-gradient", flags=["--trace", "sketch"])
    for report, phase in zip(reports, ["forward", "backward"], strict=True):
        assert_found(report)
        assert report["findings"][0]["phase"] == phase
        assert report["findings"][0]["factor"] == pytest.approx(1.05, abs=0.006)


def test_the_ordinary_steps_alone_pass_these_faults_and_say_so(check):
    for report in check("plain", "factor", "slope", flags=["--no-bypass"]):
        assert report["verdict"] == "rounding", describe(report)
        assert NOT_TESTED in str(report["notes"])


@pytest.mark.parametrize(
    ("both", "test", "reason"),
    [
        ("plain", "breaks", "in the test, the program failed in that step"),
        ("plain short", "", "in the reference, the program ended before"),
        ("never-called", "", "it calls no repeated modules"),
        ("plain", "sum-outside", "built or joined differently"),
    ],
)
def test_where_it_cannot_work_the_report_says_why(check, both, test, reason):
    report = check(both, test)
    assert report["verdict"] == "rounding", describe(report)
    assert any(note.startswith(NOT_TESTED) and reason in note for note in report["notes"]), report["notes"]
    assert "over 3 steps" in str(report["facts"])


def test_a_factor_that_only_some_gradients_have_is_settled_in_fp32(check):
    report = check("plain", "long-input-gradient", flags=["--no-bypass"])
    assert_found(report)
    assert "in fp32" in str(report["facts"])
