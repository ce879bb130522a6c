"""The ledger of buffers and untrained models: a difference is never `rounding`, and a right layout always is."""

import json
import random
from pathlib import Path

import pytest

from tests.e2e.capture.conftest import SHARDCHECK

PIECES = Path(__file__).with_name("pieces.py").read_text()
FAULTS = {
    "average": ["idle", "twice", "value", "cast"],
    "teacher": ["value", "order", "cast"],
    "statistics": ["idle", "twice", "value"],
    "counter": ["idle", "twice", "value"],
    "queue": ["idle", "twice", "value", "order"],
    "table": ["value", "order", "cast"],
    "phases": ["value"],
    "mask": ["idle", "twice"],
    "slow": ["idle", "twice"],
}


def job(pieces, seed=0, **options):
    return f"{PIECES}\nrun({pieces!r}, {seed}, **{options!r})"


def stored(bench, test, ranks=1):
    """Against the reference that this test's first check recorded."""
    command = " ".join(bench.command(test, ranks))
    done = bench.run([SHARDCHECK, "check", "--ref", "out", "--test", command, "-o", f"out{bench.count}", "--json"])
    return json.loads(done.stdout)


@pytest.mark.parametrize("seed", range(3))
def test_a_difference_in_any_piece_of_state_is_found(bench, seed):
    choose = random.Random(seed)
    pieces = sorted(FAULTS)[seed::3]
    healthy = bench.check(job(pieces, seed), job(pieces, seed, leftover=True), ranks=1)
    assert (healthy["verdict"], healthy["coverage"]["uncompared"]) == ("rounding", []), healthy["summary"]
    for piece in pieces:
        fault = choose.choice(FAULTS[piece])
        found = stored(bench, job(pieces, seed, faults={piece: fault}))
        assert found["verdict"] == "inconclusive", (piece, fault, found["summary"])
        assert all(piece in name.lower() for name in found["coverage"]["uncompared"] or ["none"]), found["summary"]


def test_state_that_follows_the_layout_is_rounding(bench):
    pieces = [*FAULTS, "cache", "meter"]
    verdict = bench.check(job(pieces), job(pieces, wrap=True, average_on="rank 0", leftover=True))
    assert verdict["verdict"] == "rounding", verdict["summary"]
    for options in ({"average_on": "shards"}, {"average_on": "stages"}, {"micro_batches": 2}):
        verdict = stored(bench, job(pieces, **options), ranks=2)
        assert verdict["verdict"] == "rounding", (options, verdict["summary"])
    verdict = stored(bench, job(pieces, average_on="stages", micro_batches=2, faults={"average": "twice"}), ranks=2)
    assert verdict["verdict"] == "inconclusive", verdict["summary"]


def test_an_average_of_other_starting_weights_hides_no_verdict(bench):
    verdict = bench.check(job(["average", "counter"]), job(["average", "counter"], seed=6), ranks=1)
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == ("setup", "rounding"), verdict["summary"]


def test_state_that_cannot_be_read_is_named(bench):
    source = """
        model = network()
        scripted, lazy = torch.jit.script(nn.BatchNorm1d(3)), nn.LazyLinear(3)
        model[1].register_buffer("sparse", torch.eye(5).to_sparse())
        model[1].register_buffer("endless", torch.full((4, 4), -torch.inf).triu(1))
        model[1].register_buffer("freed", torch.ones(8))
        model[1].freed.untyped_storage().resize_(0)
        train(model)
    """
    verdict = bench.check(source, source, ranks=1)
    assert (verdict["verdict"], verdict["coverage"]["uncompared"]) == ("inconclusive", ["1.freed"])
    assert "its memory was freed" in verdict["summary"]
