"""A seeded part of bench/verdicts, and the benchmark's own scoring. tests/e2e/engine tries every fault at one shape."""

import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.verdicts import engine_pairs, program_pairs, rules, runner, summary
from bench.verdicts.__main__ import read, run_part
from bench.verdicts.pair import Pair
from tests.support.harness.cases import BY_ID

ROOT = Path(__file__).resolve().parents[2]
SEED = 7


def judged(pairs, with_rules=False):
    return [record for group in runner.by_reference(pairs) for record in runner.judge(group, with_rules)]


def test_random_healthy_layouts_are_rounding():
    records = judged(engine_pairs.healthy(SEED, 25))
    assert len(records) == 25 and {"fp32", "bf16"} <= {record["precision"] for record in records}
    assert [(r["test"], r["said"]) for r in records if r["verdict"] != "rounding"] == []


def test_faults_in_a_random_job_are_found_and_placed():
    records = judged(pair for pair in engine_pairs.faults(SEED, 1) if pair.precision == "fp32")
    assert len(records) > 25
    assert [(r["id"], r["verdict"], r["said"]) for r in records if r["verdict"] != "bug"] == []
    assert [(r["id"], r["said"]) for r in records if not r["placed"]] == []


def test_stirring_finds_what_zero_biases_hide():
    pairs = engine_pairs.with_and_without_stirring(SEED)
    records = judged(pair for pair in pairs if pair.kind == "bias_added_n_times" and pair.precision == "bf16")
    assert {record["thorough"]: record["verdict"] for record in records} == {True: "bug", False: "rounding"}


def test_small_factors_on_the_gradients_are_found(launcher):
    wanted = ("gpt-tp2 +0.0001 fp32", "gpt-tp2 +0.007 bf16")
    records = judged(pair for pair in program_pairs.scaled_gradients(SEED, launcher) if pair.id in wanted)
    assert [(r["named"], r["error"]) for r in records] == [
        (True, pytest.approx(1e-4, rel=0.05)),
        (True, pytest.approx(7e-3, rel=0.3)),
    ]


def test_the_other_rules_pass_a_rerun_and_see_what_they_can():
    fault = next(pair for pair in engine_pairs.faults(SEED, 1) if pair.kind == "input_grad_not_reduced")
    rerun, faulty = judged([replace(fault, test=fault.ref), fault], with_rules=True)
    assert list(rerun["alarms"].values()) == [False] * 4
    assert [rule for rule, alarm in faulty["alarms"].items() if not alarm] == ["losses_within_5%"]


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_the_copy_of_assert_close_agrees_with_pytorch(precision, dtype):
    draw, outcomes = np.random.default_rng(SEED), set()
    for size in np.logspace(-7, -1, 40):
        ref = torch.tensor(draw.normal(size=50)).to(dtype)
        test = (ref * torch.tensor(1 + size * draw.normal(size=50))).to(dtype)
        try:
            torch.testing.assert_close(test, ref)
            fails = False
        except AssertionError:
            fails = True
        assert rules.fails_assert_close(ref.double().numpy(), test.double().numpy(), precision) == fails
        outcomes.add(fails)
    assert outcomes == {True, False}


def test_one_missed_pair_costs_its_kind():
    def record(kind, verdict, phase):
        pair = Pair(kind, "engine", "fp32", "", "", "bug", kind, lambda phase, _: phase == "grad")
        finding = {"class": verdict, "kind": kind, "phase": phase, "tensor": "w", "step": 1, "what": ""}
        report = {"verdict": verdict, "findings": [finding], "after_alignment": None}
        return runner.record_of(pair, report) | {"part": "engine-bugs"}

    records = [record("a", "bug", "grad"), record("a", "setup", "grad"), record("b", "bug", "loss")]
    text = summary.summarise(records)
    assert "| fp32 | 1 of 2 | 0 of 1 | 1 of 1 |" in text
    assert "| a fp32 | `setup` |" in text and "| b fp32 | wrong place |" in text


def test_a_run_resumes_where_it_stopped(tmp_path):
    file = tmp_path / "results.jsonl"
    for wanted in ("hidden_default fp32", "hidden_default"):
        args = Namespace(file=file, seed=SEED, k=wanted, j=1, no_rules=True, trace="full", keep=None)
        run_part(args, "engine-setups", None)
    assert [(r["id"], r["named"]) for r in read(file)] == [("hidden_default fp32", True), ("hidden_default bf16", True)]


def test_the_manual_explains_every_kind():
    kinds = set(re.findall(r'\w, "(\w+)",', (ROOT / "src/verdict/kind_table.h").read_text()))
    rows = set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/findings.md").read_text(), re.MULTILINE))
    assert len(kinds) > 46 and kinds <= rows


@pytest.mark.parametrize(
    "name",
    [
        "job0 mean_of_means mb 1 fp32",  # a masked token, among rows that lie two apart in the reference
        "job0 input_grad_not_reduced tp 4 sp fp32",  # one bias's wrong gradient is nearly another's right one
        "job0 fused_weight_split_wrong tp 2 bf16",  # the stirred bias makes up most of the wrong output
    ],
)
def test_look_alikes_in_a_fresh_model_do_not_mislead(name):
    [record] = judged(pair for pair in engine_pairs.faults(12, 1, engine_pairs.FRESH) if pair.id == name)
    assert summary.flaw(record) is None, record["said"]


@pytest.mark.parametrize(
    ("name", "trace", "verdict"),
    [
        ("gpt-sp2-fp8-healthy", "full", "inconclusive"),  # one value lies on an edge of fp8
        ("llama-tp2-replicated_grad_not_reduced", "full", "bug"),  # norms of 4 values look alike by chance
        ("gpt-tp2-clip_threshold", "sketch", "setup"),  # a sketch's norm is no round number
    ],
)
def test_chance_does_not_mislead(name, trace, verdict, launcher, monkeypatch):
    monkeypatch.setenv("SHARDCHECK_FULL_MB", "0")
    [record] = judged([replace(program_pairs.pair(BY_ID[name], "fp32", 21, launcher), trace=trace)])
    # Another CPU's last bits may miss the edge.
    assert summary.flaw(record) is None or record["verdict"] == verdict == "inconclusive", record["said"]
