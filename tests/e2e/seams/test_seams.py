"""A test that stops and resumes, against a reference that trains straight on."""

import sys
from pathlib import Path

import pytest

from tests.e2e.commands.tool import line, report, succeed

PROGRAM = Path(__file__).parent / "program.py"


@pytest.fixture
def train(launcher):
    return lambda flags="", ranks=1: f"{line(*launcher(ranks), PROGRAM)} {flags}"


def check(ref, test, *flags, **options):
    return report("check", "--ref", ref, "--test", test, *flags, **options)


def seams(verdict):
    return [fact["text"].partition(";")[0] for fact in verdict["facts"] if fact["label"] == "seam"]


def cause(verdict):
    return verdict["verdict"], verdict["findings"][0]["kind"], verdict["findings"][0]["step"]


EVERYTHING = "--dropout --norm --scaler --average"
FAULTS = {
    "weight": ("resume_weights", 3, "was not loaded"),
    "optimizer": ("resume_optimizer_state", 3, "moments were lost"),
    "bits": ("resume_optimizer_state", 3, "`exp_avg` has other values"),
    "count": ("resume_optimizer_state", 3, "step count is 3, and 2"),
    "schedule": ("resume_schedule", 4, "gone back to step 2"),
    "scaler": ("resume_loss_scale", 3, "loss scale is 256, and 512"),
    "buffer": ("resume_buffers", 3, "`norm.running_mean`"),
    "average": ("resume_buffers", 3, "`Model.up.weight`"),
    "random": ("resume_random_state", 3, "PyTorch's random state"),
    "batch": ("resume_batch", 3, "batch of step 2 is repeated"),
}


def test_each_part_of_the_state_is_compared(train):
    def resumed(lost):
        return f"{train(f'{EVERYTHING} --stop 2')} && {train(f'{EVERYTHING} --resume --lose={lost}')}"

    found = check(train(EVERYTHING), resumed(""))
    assert (found["verdict"], seams(found)) == ("rounding", ["the test resumes after step 2"])
    assert report("compare", "shardcheck-out", "shardcheck-out/test")["facts"] == found["facts"][:-1]
    assert not Path("saved.pt").exists()
    for lost, (kind, step, words) in FAULTS.items():
        succeed("record", "-o", "test", "--steer", "--ref", "shardcheck-out", "--", "sh", "-c", resumed(lost))
        found = report("compare", "shardcheck-out", "test")
        assert cause(found) == ("bug", kind, step) and words in found["summary"], found["summary"]


def test_the_program_itself_resumes_exactly(train):
    def last_weights(command):
        return succeed("-c", command, program="bash").stdout.split()[-1]

    straight = last_weights(train(f"{EVERYTHING} --save 2"))
    assert last_weights(train(f"{EVERYTHING} --resume")) == straight
    assert last_weights(train(f"{EVERYTHING} --resume --lose random")) != straight


def test_master_weights(train):
    assert check(train("--masters"), train("--masters --rebuild 2"), "--steps", 4)["verdict"] == "rounding"
    found = check("shardcheck-out", train("--masters --rebuild 2 --lose masters"), "-o", "lost")
    assert cause(found) == ("bug", "resume_master_weights", 3)


def test_a_schedule_that_is_lost_but_level_is_not_rounding(train):
    found = check(train("--constant"), train("--constant --rebuild 2 --lose schedule"))
    assert cause(found) == ("inconclusive", "resume_schedule", 3)


def test_the_layout_may_change(train):
    first, second = train("--dcp --layout fsdp --stop 2", 2), train("--dcp --resume")
    found = check(train(), f"{first} && {second}")
    assert (found["verdict"], seams(found)) == ("rounding", ["the test resumes after step 2, from 2 ranks to 1"])
    split = f"{train('--stop 2')} && {train('--resume --layout tp', 2)}"
    assert check("shardcheck-out", split, "-o", "split")["verdict"] == "rounding"
    found = check("shardcheck-out", f"{split} --lose shards", "-o", "split")
    assert cause(found) == ("bug", "resume_optimizer_state", 3)


@pytest.mark.parametrize(
    ("parts", "after"),
    [
        (["--stop 5", "--resume"], [5]),
        (["--save 2", "--resume"], [2]),  # the first process trains on to its end
        (["--crash 4", "--resume"], [4]),
        (["--stop 1", "--resume --stop 4", "--resume"], [1, 4]),
    ],
)
def test_seams_are_found_wherever_they_lie(train, parts, after):
    found = check(train(), "; ".join(map(train, parts)) + "; touch done", "--no-guard", "--twins", 0)
    assert (found["verdict"], seams(found)) == ("rounding", [f"the test resumes after step {n}" for n in after])
    assert not Path("done").exists()


def test_a_seam_out_of_reach_is_never_rounding(train):
    Path("job.sh").write_text(f"{train('--stop 40')}\n{train('--steps 50 --resume --lose optimizer')}\n")
    assert cause(check(train("--steps 50"), "sh job.sh"))[:2] == ("inconclusive", "seam_not_compared")
    assert cause(check(train("--steps 50"), "sh job.sh", "--from-step", 39)) == ("bug", "resume_optimizer_state", 41)
    assert cause(check(train(), train("--rebuild 3")))[:2] == ("inconclusive", "seam_not_compared")
    assert cause(check(train(), train("--rebuild 5 --lose batch"), "--seams", 1)) == ("bug", "resume_batch", 6)


def test_other_ways_to_resume_late(train):
    assert check(train(), train("--reload 5"), "--twins", 0)["verdict"] == "rounding"
    found = check("shardcheck-out", train("--reload 5 --lose optimizer"), "-o", "same-model")
    assert cause(found) == ("bug", "resume_optimizer_state", 6)
    parts = train("--stop 4"), train("--resume --lose batch")
    Path("drive.py").write_text(f"import subprocess\nfor part in {parts}: subprocess.run(part, shell=True)")
    assert cause(check("shardcheck-out", line(sys.executable, "drive.py"), "-o", "driven")) == (
        "bug",
        "resume_batch",
        5,
    )


@pytest.mark.parametrize("script", ["{job} && python evaluate.py", "if false; then {job} --resume; else {job}; fi"])
def test_a_command_that_never_resumes_is_checked_as_usual(train, script):
    Path("job.sh").write_text(script.format(job=train("--steps 50")))
    assert check(train("--steps 50"), "sh job.sh", "--twins", 0)["verdict"] == "rounding"
    assert not Path("shardcheck-out/test-seams").exists()
