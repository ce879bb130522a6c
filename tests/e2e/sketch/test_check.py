"""`check` and `compare` with sketches, on the built-in engine and on PyTorch programs."""

import json
import os
import shlex
import subprocess

import pytest
from safetensors import safe_open

from tests.support.harness import run
from tests.support.harness.case import Shape
from tests.support.harness.cases import BY_ID

JOB = (
    f"{shlex.quote(str(run.SHARDCHECK))} train --hidden-size 64 --num-layers 3 --num-attention-heads 4 --seq-length 16"
    " --vocab-size 512 --global-batch-size 4 --micro-batch-size 2 --hidden-dropout 0 --attention-dropout 0"
    " --use-cpu-initialization --clip-grad 0.5"
)
TP = "--tensor-model-parallel-size 2"
ZERO = "--data-parallel-size 2 --use-distributed-optimizer"


def shardcheck(*words, full_megabytes=0):
    """With no room for a full trace, `auto` keeps sketches, and a closer look keeps only a neighbourhood."""
    environment = os.environ | {"SHARDCHECK_FULL_MB": str(full_megabytes)}
    command = [run.SHARDCHECK, words[0], "--json", *words[1:]]
    return json.loads(subprocess.run(command, capture_output=True, env=environment, check=False).stdout)


def check(folder, layout, *flags, job=JOB, **limit):
    return shardcheck("check", "-o", folder, "--ref", job, "--test", f"{job} {layout}", *flags, **limit)


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("precision", ["", "--bf16"])
@pytest.mark.parametrize("layout", [f"{TP} --sequence-parallel", f"{TP} {ZERO}"])
def test_a_healthy_layout_is_rounding_from_sketches_alone(layout, precision, tmp_path):
    report = check(tmp_path, layout, job=f"{JOB} {precision}")
    assert (report["verdict"], report["evidence"]) == ("rounding", "sketches"), report["summary"]
    assert not (tmp_path / "test-closer").exists()


def test_auto_keeps_a_small_trace_in_full_and_sketches_are_smaller(tmp_path):
    assert check(tmp_path / "full", TP, full_megabytes=100)["evidence"] == "tensors"
    assert check(tmp_path / "sketch", TP, "--trace", "sketch", full_megabytes=100)["evidence"] == "sketches"
    assert size(tmp_path / "sketch/test") < size(tmp_path / "full/test") / 4
    with safe_open(tmp_path / "sketch/test/rank0.step2.safetensors", "numpy") as file:
        assert (1, 1026) in {file.get_tensor(key).shape for key in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize(
    ("layout", "kind", "phase"),
    [(TP, "input_grad_not_reduced", "backward"), (TP, "local_head_index", "forward"), (ZERO, "stale_params", "update")],
)
def test_a_closer_look_places_a_fault_as_a_full_trace_does(layout, kind, phase, tmp_path):
    job, faulty = f"{JOB} --position-embedding-type alibi", f"{layout} --fault {kind} --fault-layer 1"
    wanted = check(tmp_path / "full", faulty, "--trace", "full", job=job)["findings"][0]
    report = check(tmp_path / "sketch", faulty, job=job)
    assert (report["verdict"], report["evidence"]) == ("bug", "sketches")
    assert (report["findings"][0]["phase"], report["findings"][0]["tensor"]) == (phase, wanted["tensor"])
    assert size(tmp_path / "sketch/test-closer") < size(tmp_path / "full/test")
    assert shardcheck("compare", tmp_path / "sketch", tmp_path / "sketch/test")["verdict"] == "bug"


def test_other_starting_weights_are_pinned(tmp_path):
    report = check(tmp_path, TP, job=JOB.replace("--use-cpu-initialization", ""))
    assert (report["verdict"], report["findings"][0]["kind"]) == ("setup", "init_by_layout")
    assert (report["after_alignment"]["verdict"], report["evidence"]) == ("rounding", "sketches")


def test_a_fault_behind_other_weights_gets_a_closer_look_too(tmp_path):
    faulty = f"{TP} --fault input_grad_not_reduced --fault-layer 1"
    first = check(tmp_path, faulty, job=JOB.replace("--use-cpu-initialization", ""))["findings"][0]
    assert (first["class"], first["kind"], first["phase"]) == ("bug", "input_grad_not_reduced", "backward")


def test_a_reference_keeps_only_outlines_of_its_starting_weights(tmp_path):
    job = f"{JOB} --vocab-size 16384"
    assert check(tmp_path / "outlines", TP, job=job)["verdict"] == "rounding"
    assert check(tmp_path / "weights", TP, "--trace", "sketch+weights", job=job)["verdict"] == "rounding"
    table = 16384 * 64 * 4
    assert size(tmp_path / "weights/ref") - size(tmp_path / "outlines/ref") > 0.9 * table


@pytest.mark.parametrize(("trace", "aligned"), [("sketch", "inconclusive"), ("sketch+weights", "rounding")])
def test_a_stored_reference_can_pin_only_weights_that_it_kept(trace, aligned, tmp_path):
    job = JOB.replace("--use-cpu-initialization", "")
    check(tmp_path / "stored", "", "--trace", trace, job=job)
    report = shardcheck("check", "-o", tmp_path / "out", "--ref", tmp_path / "stored", "--test", f"{job} {TP}")
    assert (report["verdict"], report["after_alignment"]["verdict"]) == ("setup", aligned)
    assert ("sketch+weights" in json.dumps(report["after_alignment"])) == (trace == "sketch")


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("llama_sliced-tp2-healthy", "bf16"),  # fused in the test alone
        ("gpt-zero2-healthy", "fp32"),  # flat shards
        ("llama-fsdp2-healthy", "bf16"),  # declared shards
        ("gpt-tp2-recompute-healthy", "fp32"),
        ("gpt-zero2-grad_norm_partial", "fp32"),
        ("gpt-recompute-recompute_mismatch", "bf16"),
        ("gpt-tp2-dropout_seed_wrong_group", "fp32"),
        ("llama-fsdp2-optimizer_sees_shard", "bf16"),
    ],
)
def test_programs_get_their_labels_from_sketches(name, precision, launcher, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCHECK_FULL_MB", "0")
    case, shape = BY_ID[name], Shape(precision)
    report = run.check(case, shape, launcher, tmp_path)
    assert (run.grade(case, shape, report), report["evidence"]) == ("ok", "sketches"), run.describe(report)
    assert case.verdict != "rounding" or not (tmp_path / "test-closer").exists()


def test_of_many_ranks_the_first_damaged_one_is_named(tmp_path):
    job = f"{JOB} --global-batch-size 40"
    assert check(tmp_path, "--data-parallel-size 20", job=job)["verdict"] == "rounding"
    for rank in (19, 7):
        path = tmp_path / f"test/rank{rank}.jsonl"
        path.write_text(path.read_text().replace('"event"', '"event', 5))
        assert shardcheck("compare", tmp_path, tmp_path / "test")["failure"]["file"].endswith(path.name)


def test_sketches_are_judged_only_against_their_own_reference(tmp_path):
    check(tmp_path / "one", TP)
    check(tmp_path / "other", TP, job=f"{JOB} --seed 7")
    assert "not made for this" in shardcheck("compare", tmp_path / "other", tmp_path / "one/test")["failure"]["message"]


def test_a_damaged_sketch_is_refused(tmp_path):
    check(tmp_path, TP)
    path = tmp_path / "test/rank1.step2.safetensors"
    data = bytearray(path.read_bytes())
    data[-3000] ^= 1
    path.write_bytes(data)
    assert "corrupt" in shardcheck("compare", tmp_path, tmp_path / "test")["failure"]["message"]


def test_wrong_calls_say_what_to_do(tmp_path):
    assert "`sketch`" in check(tmp_path, TP, "--trace", "small")["failure"]["hint"]
    assert "--steer" in shardcheck("record", "-o", tmp_path, "--trace", "sketch", "--", "true")["failure"]["hint"]
