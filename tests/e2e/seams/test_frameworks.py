"""Resuming under the guard, and with frameworks that take long to import: SHARDCHECK_ALL_FRAMEWORKS=1 runs these."""

import os
from pathlib import Path

import pytest

from tests.e2e.commands.levels import LEVELS, need_level
from tests.e2e.commands.tool import line, report, snapshot, succeed
from tests.support.harness.launchers import fork_server, torchrun

from .test_seams import cause, check, seams

pytestmark = pytest.mark.skipif(not os.environ.get("SHARDCHECK_ALL_FRAMEWORKS"), reason="slow")
HERE = Path(__file__).parent
KINDS = {"moments": "resume_optimizer_state", "schedule": "resume_schedule", "batch": "resume_batch"}


@pytest.fixture(scope="module")
def command():
    with fork_server(HERE / "preload.py") as launch:
        yield lambda name, flags="": f"{line(*launch(1), HERE / name)} {flags}"


def resumed(job, stop=2, flags=""):
    return f"{job} --stop {stop} && {job} --resume {flags}"


def last_weights(script):
    return succeed("-c", script, program="bash").stdout.split()[-1]


@pytest.mark.parametrize("level", LEVELS)
def test_the_checkpoint_passes_through_the_guard(level):
    Path("work").mkdir()
    Path("work/saved.pt").write_text("a week of training")
    before, job = snapshot(Path("work")), line(*torchrun(1), HERE / "program.py")
    succeed("record", "-o", "ref", "--steer", "--", "sh", "-c", job)
    test = f"cd work; {job} --stop 1 && {job} --resume --save 2 --steps 2 --rebuild 2 && {job} --resume"
    succeed("record", "-o", "test", "--steer", "--ref", "ref", "--", "sh", "-c", test, env=need_level(level))
    found = report("compare", "ref", "test")
    assert (found["verdict"], len(seams(found)), snapshot(Path("work"))) == ("rounding", 2, before)


def test_trainer(command):
    job = command("with_trainer.py", "--dropout")
    assert check(job, resumed(job))["verdict"] == "rounding"
    for lost, kind in KINDS.items():
        assert cause(check("shardcheck-out", resumed(job, flags=f"--lose {lost}"), "-o", lost))[:2] == ("bug", kind)


def test_trainer_restores_its_generators_too_late(command):
    """It fetches the first batch before that, so a data set that draws random numbers gives other samples."""
    job = command("with_trainer.py", "--augment")
    assert cause(check(job, resumed(job))) == ("bug", "resume_random_state", 3)
    assert last_weights(job) != last_weights(resumed(job))


def test_lightning(command):
    pytest.importorskip("lightning")
    job = command("with_lightning.py")
    assert check(job, resumed(job), "--steps", 6)["verdict"] == "rounding"
    assert check("shardcheck-out", f"{job} --stop 2 --again", "-o", "again")["verdict"] == "rounding"
    for lost in ("moments", "schedule"):
        found = check("shardcheck-out", resumed(job, flags=f"--lose {lost}"), "-o", lost)
        assert cause(found)[:2] == ("bug", KINDS[lost])
    assert cause(check("shardcheck-out", resumed(job, 3), "-o", "within"))[:2] == ("bug", "resume_batch")
    assert last_weights(job) == last_weights(resumed(job)) != last_weights(resumed(job, 3))


def test_distributed_checkpoint(launcher):
    one, two = (f"{line(*launcher(ranks), HERE / 'program.py')} --dcp --layout fsdp" for ranks in (1, 2))
    assert check(one, f"{one} --stop 2 && {two} --resume")["verdict"] == "rounding"
    for lost, kind in KINDS.items():
        found = check("shardcheck-out", f"{two} --stop 2 && {one} --resume --lose {lost}", "-o", lost)
        assert cause(found)[:2] == ("bug", kind)
