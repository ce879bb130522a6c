"""`--from-step`: verdicts about later steps, in the program's own numbering."""

import pytest

from tests.e2e.commands.tool import ENGINE, failure, report, succeed

JOB = f"{ENGINE} --hidden-size 32 --seq-length 16 --train-iters 30 --lr 1e-3 --global-batch-size 4 --micro-batch-size 2"
TP2 = f"{JOB} --tensor-model-parallel-size 2"
LATE_FAULT = f"{TP2} --fault input_grad_not_reduced --fault-step 20"


def check(ref, test, first, *flags):
    return report("check", "--ref", ref, "--test", test, "--from-step", first, *flags)


def cause(verdict):
    return verdict["verdict"], verdict["findings"][0]["kind"], verdict["findings"][0]["step"]


@pytest.mark.parametrize("both", ["", "--bf16", "--fp16 --loss-scale 128", "--optimizer sgd"])
def test_a_healthy_engine_pair_is_rounding(both):
    layout = "--data-parallel-size 2 --use-distributed-optimizer"
    assert check(f"{JOB} {both}", f"{TP2} {both} {layout}", 25)["verdict"] == "rounding"


def test_an_engine_fault_shows_from_its_step_on():
    assert check(JOB, LATE_FAULT, 17)["verdict"] == "rounding"
    found = check(JOB, LATE_FAULT, 19)
    assert cause(found) == ("bug", "input_grad_not_reduced", 20)
    assert "step 20" in found["summary"]
    assert report("compare", "shardcheck-out", "shardcheck-out/test")["findings"] == found["findings"]
    assert report("show", "shardcheck-out/test")["from_step"] == 19


def test_a_stored_reference_sets_the_step():
    succeed("record", "-o", "ref", "--steer", "--from-step", 19, "--", JOB)
    succeed("record", "-o", "test", "--steer", "--ref", "ref", "--", LATE_FAULT)
    assert cause(report("compare", "ref", "test"))[::2] == ("bug", 20)
    assert cause(report("check", "--ref", "ref", "--test", LATE_FAULT))[::2] == ("bug", 20)
    assert "begins at step 19" in failure("check", "--ref", "ref", "--test", TP2, "--from-step", 5)["message"]
    succeed("record", "-o", "early", "--steer", "--", TP2)
    assert "begins at step 1," in failure("compare", "ref", "early")["message"]


def test_free_runs_that_have_drifted_are_neither_setup_nor_bug():
    for name, command in (("ref", JOB), ("again", JOB), ("test", TP2)):
        succeed("record", "-o", name, "--from-step", 20, "--", command)
    assert cause(report("compare", "ref", "test"))[::2] == ("inconclusive", 20)
    assert report("compare", "ref", "again")["verdict"] == "rounding"


def test_a_job_that_ends_too_early(program):
    for job in (JOB, program(ranks=1)):
        refusal = failure("check", "--ref", job, "--test", job, "--from-step", 99)
        assert "ended before optimizer step 99" in str(refusal)


@pytest.mark.parametrize(("both", "layout"), [("", "ddp"), ("--closure", "by-hand"), ("", "by-hand --by-tensor")])
def test_a_healthy_pytorch_pair_is_rounding(program, both, layout):
    assert check(program(both, ranks=1), program(f"{both} --layout {layout}"), 20)["verdict"] == "rounding"


def test_late_pytorch_faults(program):
    found = check(program(ranks=1), program("--fault not-synced"), 19)
    assert cause(found)[::2] == ("bug", 20)
    assert found["findings"][0]["tensor"] == "3.weight"
    for fault, phase in (("schedule", "update"), ("epoch", "input")):
        found = report("check", "--ref", "shardcheck-out", "--test", program(f"--fault {fault}"), "-o", fault)
        assert (*cause(found)[::2], found["findings"][0]["phase"]) == ("setup", 20, phase)
        assert found["after_alignment"]["verdict"] == "rounding"


def test_other_starting_weights_leave_nothing_in_the_optimizer(program):
    found = check(program(ranks=1), program("--seed 1"), 10)
    assert (found["verdict"], found["after_alignment"]["verdict"]) == ("setup", "rounding")


def test_weights_that_the_program_moves_itself_are_not_judged(program):
    found = check(program(ranks=1), program("--fault rescales --at 5"), 10, "--no-pin")
    assert found["verdict"] == "inconclusive"
    assert "outside its optimizer" in found["summary"]


def test_a_buffer_that_has_drifted_proves_no_bug(program):
    found = check(program("--balance 0.01", ranks=1), program("--balance 0.011", ranks=1), 10)
    assert found["verdict"] == "inconclusive"
    assert "`Sequential.balance`" in found["summary"]


def test_sketches_give_the_same_step():
    assert cause(check(JOB, LATE_FAULT, 19, "--trace", "sketch")) == ("bug", "input_grad_not_reduced", 20)


def test_watching_from_a_later_step_changes_nothing(program):
    plain = succeed("-c", program(), program="bash").stdout
    assert "weights" in plain
    assert succeed("record", "-o", "late", "--from-step", 20, "--", program()).stdout == plain
    assert report("show", "late")["from_step"] == 20
