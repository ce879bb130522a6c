"""The adapter on the real `megatron-core`, on the CPU with gloo."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness.launchers import fork_server
from tests.support.harness.run import SHARDCHECK

HERE = Path(__file__).resolve().parent
SAME_START = "--use-cpu-initialization --make-vocab-size-divisible-by 64"
TP = "--tensor-model-parallel-size 2 --make-vocab-size-divisible-by 32"
PP = "--pipeline-model-parallel-size 2"
SHARDED = "--use-distributed-optimizer"


def check(folder, *words):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHON": sys.executable}
    command = [SHARDCHECK, "check", "--json", "--steps", "2", "--timeout", "200", "-o", folder, *words]
    report = json.loads(subprocess.run(command, capture_output=True, env=environment, check=False).stdout)
    assert "failure" not in report, report
    return report


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    """Checks a layout against one rank with the same `flags` and `both` changes, which is recorded only once."""
    references = {}

    def command(program, ranks, flags, *changes):
        planted = [HERE / "planted.py", ",".join(filter(None, changes))] if any(changes) else []
        return shlex.join(map(str, [*launch(ranks), HERE / "on_cpu.py", *planted, HERE / program, *flags.split()]))

    def run(flags, layout, changes="", both="", ranks=2, program="gpt.py"):
        folder = tmp_path_factory.mktemp("megatron")
        ref = references.get((program, flags, both)) or command(program, 1, flags, both)
        references.setdefault((program, flags, both), folder)
        return check(folder, "--ref", ref, "--test", command(program, ranks, f"{flags} {layout}", both, changes))

    with fork_server(HERE / "on_cpu.py") as launch:
        yield run


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


@pytest.mark.parametrize(
    ("precision", "layout", "changes"),
    [
        ("--bf16", f"{TP} --sequence-parallel", "sequence_parallel_norm"),
        ("--bf16", SHARDED, ""),
        ("", SHARDED, ""),
        ("--fp16 --initial-loss-scale 2097152", TP, ""),  # the first steps overflow
    ],
)
def test_a_healthy_layout_is_rounding(compare, precision, layout, changes):
    report = compare(f"{SAME_START} {precision}", layout, changes)
    assert (report["verdict"], report["coverage"]["parameters"]) == ("rounding", 1), report


@pytest.mark.parametrize(
    ("flags", "layout", "expected"),
    [
        ("--num-layers 4 --bf16", f"{PP} --num-virtual-stages-per-pipeline-rank 2", ["init_by_layout"]),
        (
            "--swiglu --hidden-dropout 0.1",
            "--tensor-model-parallel-size 2",
            ["vocab_padding", "init_by_layout", "dropout_streams"],
        ),
    ],
)
def test_only_rounding_lies_behind_a_healthy_set_up_difference(compare, flags, layout, expected):
    report = compare(flags, layout)
    assert (report["verdict"], kinds(report)) == ("setup", expected), report
    assert report["after_alignment"]["verdict"] == "rounding", report


@pytest.mark.parametrize(
    ("precision", "layout", "changes", "place"),
    [
        ("--bf16", TP, "input_grad_not_reduced", r"backward decoder.layers.1.mlp.linear_fc1"),
        ("--bf16", TP, "bias_added_n_times", r"forward decoder.layers.1.mlp.linear_fc2"),
        ("--bf16", SHARDED, "grad_wrong_divisor", r"grad .*"),
        ("", PP, "tied_grad_not_synced", r"grad embedding.word_embeddings.weight"),  # behind other weights
    ],
)
def test_a_planted_fault_is_placed(compare, precision, layout, changes, place):
    report = compare(f"{SAME_START} {precision}", layout, changes)
    assert report["verdict"] == "bug", report
    assert re.fullmatch(place, "{phase} {tensor}".format(**report["findings"][0])), report


def test_a_rank_that_gets_no_tokens_has_no_wrong_batch(compare):
    report = compare(f"{SAME_START} --bf16", f"{TP} {PP}", "input_grad_not_reduced", ranks=4)
    assert (report["verdict"], report["findings"][0]["kind"]) == ("bug", "input_grad_not_reduced"), report


def test_shards_that_begin_as_their_whole_does_are_other_weights(compare):
    report = compare("--make-vocab-size-divisible-by 64", TP, both="gpu_streams")
    assert (report["verdict"], kinds(report)) == ("setup", ["init_by_layout"]), report
    assert report["after_alignment"]["verdict"] == "rounding", report


def test_experts_that_each_rank_draws_from_one_seed_are_a_set_up_difference(compare):
    report = compare("--num-experts 4 --use-cpu-initialization", "--expert-model-parallel-size 2")
    assert (report["verdict"], kinds(report)) == ("setup", ["init_by_layout"]), report
    assert report["after_alignment"]["verdict"] == "rounding", report


@pytest.mark.parametrize(
    ("layout", "ranks", "answers"), [("", 2, ["rounding"]), ("--tp 2 --seed 1", 4, ["setup", "rounding"])]
)
def test_megatron_fsdp(compare, layout, ranks, answers):
    report = compare("", layout, ranks=ranks, program="with_fsdp.py")
    assert [part["verdict"] for part in (report, report.get("after_alignment")) if part] == answers, report


def test_megatron_fsdps_own_doubled_gradient_is_found(compare):
    """With only the optimizer sharded, release 0.16.1 adds the ranks' mean to a buffer that still holds its own."""
    report = compare("", "--strategy optim", program="with_fsdp.py")
    assert (report["verdict"], report["findings"][0]["phase"]) == ("bug", "grad"), report


def test_megatrons_own_label_smoothing_bug_is_found(compare):
    report = compare(SAME_START, TP, both="label_smoothing")
    assert (report["verdict"], report["findings"][0]["phase"]) == ("bug", "loss"), report


def test_one_list_of_flags_gives_both_commands_under_torchrun(tmp_path):
    program = [HERE / "on_cpu.py", HERE / "gpt.py", *SAME_START.split()]
    report = check(tmp_path, "--dp", "2", "--twins", "0", "--", *program)
    assert report["verdict"] == "rounding", report
    events = map(json.loads, (tmp_path / "test/rank1.jsonl").read_text().splitlines())
    assert [event["max_norm"] for event in events if event["event"] == "clip"] == [1, 1]
