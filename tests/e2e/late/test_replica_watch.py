"""`record --watch-replicas`: a verdict from one run."""

from pathlib import Path

import pytest

from tests.e2e.commands.tool import failure, report, run, succeed

from .test_from_step import TP2

GRID = f"{TP2} --data-parallel-size 2"


def watch(command, every=5):
    return report("record", "-o", "watch", "--watch-replicas", every, "--", command)


def cause(verdict):
    finding = verdict["findings"][0]
    return verdict["verdict"], finding["step"], finding["phase"]


@pytest.mark.parametrize("flags", ["", "--bf16 --use-distributed-optimizer --sequence-parallel"])
def test_a_healthy_engine_run_is_never_rounding(flags):
    verdict = watch(f"{GRID} {flags}")
    assert (verdict["verdict"], verdict["findings"]) == ("inconclusive", [])
    assert "equal through step 30" in verdict["summary"]


def test_engine_faults():
    assert cause(watch(f"{GRID} --fault replica_init_differs")) == ("bug", 1, "init")
    assert cause(watch(f"{GRID} --fault dp_grad_not_synced --fault-step 12", every=1)) == ("bug", 12, "update")
    verdict = watch(f"{GRID} --sequence-parallel --fault replicated_grad_not_reduced --fault-step 12")
    assert cause(verdict) == ("bug", 15, "update")
    assert "steps 11 to 15" in verdict["summary"]
    assert report("show", "watch") == verdict


def test_a_job_that_was_killed_still_has_its_verdict():
    verdict = watch(f"{GRID} --fault dp_grad_not_synced --fault-step 12")
    hashes = Path("watch/rank2.replicas.jsonl")
    whole = hashes.read_bytes()
    hashes.write_bytes(whole[:-100])
    assert report("show", "watch")["findings"] == verdict["findings"]
    hashes.write_bytes(whole.replace(b'"trained": "', b'"trained": "1'))
    assert "one hash for each weight" in failure("show", "watch")["message"]
    hashes.unlink()
    assert "rank 2 are missing" in failure("show", "watch")["message"]


def test_it_does_not_go_with_steering():
    assert "--steer" in failure("record", "-o", "watch", "--watch-replicas", 5, "--steer", "--", GRID)["hint"]


def test_the_program_trains_to_the_same_bits(program):
    plain = succeed("-c", program(), program="bash").stdout
    watched = run("record", "-o", "watch", "--watch-replicas", 5, "--", program())
    assert "weights" in plain
    assert watched.stdout.startswith(plain)
    assert "stayed equal through step 20" in watched.stdout
    assert sum(path.stat().st_size for path in Path("watch").glob("rank*")) < 10_000


@pytest.mark.parametrize(
    ("flags", "tensor", "step"),
    [
        ("--fault not-synced --at 12", "3.weight", 15),
        ("--fault one-bit --at 7 --closure", "0.weight", 10),
        ("--fault one-bit --at 1 --layout ddp", "0.weight", 1),
        ("--fault one-bit --at 1 --layout dtensor", "extra", 1),
    ],
)
def test_copies_that_part(program, flags, tensor, step):
    verdict = watch(program(flags))
    assert cause(verdict) == ("bug", step, "update")
    assert (verdict["findings"][0]["tensor"], verdict["findings"][0]["ranks"]) == (tensor, [0, 1])


@pytest.mark.parametrize("layout", ["apart", "late-gather"])
def test_weights_that_only_look_like_parted_copies(program, layout):
    verdict = watch(program(f"--layout {layout} --at 12"), every=1)
    assert (verdict["verdict"], verdict["findings"]) == ("inconclusive", [])
    assert ("stayed equal" in verdict["summary"]) == (layout == "late-gather")


def test_weights_that_are_averaged_now_and_then(program):
    verdict = watch(program("--fault not-synced --at 9 --average-every 4"), every=1)
    assert cause(verdict) == ("inconclusive", 9, "update")
