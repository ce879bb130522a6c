"""`--from-step epoch-end`, and what only shows there."""

import json
import shlex
from pathlib import Path

import pytest

import shardcheck
from tests.e2e.commands.tool import ENGINE, failure, line, report, succeed

EPOCH_END = ("--from-step", "epoch-end")


@pytest.fixture
def job(launcher):
    return lambda flags="", ranks=1: f"{line(*launcher(ranks), Path(__file__).parent / 'epochs.py')} {flags}"


def check(ref, test, *flags):
    return report("check", "--ref", ref, "--test", test, *flags)


def first(verdict):
    return verdict["verdict"], verdict["findings"][0]["kind"], verdict["findings"][0]["step"]


@pytest.mark.parametrize("loop", ["plain", "ahead", "stream", "by-hand"])
def test_a_short_last_step_is_found(job, loop):
    verdict = check(job(f"--loop {loop}"), job(f"--loop {loop} --accum 2 --fault short-step"), *EPOCH_END)
    assert (verdict["verdict"], verdict["findings"][0]["step"]) == ("bug", 5), verdict["summary"]
    assert report("show", "shardcheck-out/ref")["from_step"] == 4


def test_the_report_says_whether_an_epoch_ended(job):
    for flags, told in (((), True), (EPOCH_END, False)):
        verdict = check(job(), job("--accum 2"), *flags)
        assert verdict["verdict"] == "rounding"
        assert any("no epoch ended" in note for note in verdict["notes"]) == told


@pytest.mark.parametrize("flags", ["--accum 2", "--loop ahead", "--workers 1"])
def test_a_watched_job_foresees_the_end(job, flags):
    plain = succeed("-c", job(flags), program="bash").stdout
    assert succeed("record", "-o", "late", *EPOCH_END, "--", job(flags)).stdout == plain
    assert report("show", "late")["from_step"] == 4
    events = map(json.loads, Path("late/rank0.jsonl").read_text().splitlines())
    assert {line["step"]: line["number"] for line in events if line["event"] == "epoch"} == {1: 1, 2: 1, 3: 2}


def test_where_it_cannot_the_message_says_why(job):
    assert "`--from-step 4`" in failure("record", "-o", "late", *EPOCH_END, "--", job("--loop stream"))["hint"]
    for command, words in (
        (job("--loop endless"), "shows no epochs"),
        (job("--loop stream --epochs 1"), "before an epoch was seen to end"),
        (ENGINE, "has no epochs"),
    ):
        assert words in str(failure("check", "--ref", command, "--test", command, *EPOCH_END))
    assert "`epoch-end`" in failure("check", "--ref", "a", "--test", "b", "--from-step", "end")["message"]


def test_epochs_in_one_order(job):
    shuffled = job("--sampler random")
    verdict = shardcheck.check(
        shuffled, shlex.split(job("--sampler no-set-epoch", 2)), from_step="epoch-end", output="a"
    )
    assert (verdict.verdict, verdict.findings[0].kind, verdict.findings[0].step) == ("bug", "data_repeats", 6)
    for sampler in ("distributed", "in-order"):
        verdict = check("a", job(f"--sampler {sampler}", 2), *EPOCH_END)
        assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == ("setup", "rounding")
        assert [finding["kind"] for finding in verdict["findings"]] == ["data_order"]


def test_a_fault_of_both_runs_is_a_note(job):
    verdict = check(job("--sampler no-set-epoch"), job("--sampler no-set-epoch", 2), *EPOCH_END)
    assert verdict["verdict"] == "rounding"
    assert any("in both runs the sampler shuffles" in note for note in verdict["notes"])
