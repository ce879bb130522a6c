"""Logs of real jobs. They are not part of the project, so these tests skip where they are absent."""

import csv
import os
import subprocess
import sys

import pytest

from tests.unit.logs.support import SHARDCHECK, SHARED, judge, needs_shared, read, refusal, run

pytestmark = needs_shared


def rows(name):
    if SHARED is None:
        return [{}]
    with (SHARED / name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


@pytest.mark.parametrize("row", rows("public/MANIFEST.tsv"), ids=lambda row: row.get("file"))
def test_public_log_reads_as_its_manifest_says(row):
    log = read(SHARED / "public" / row["file"])
    finite = [step for step in log["steps"] if isinstance(step["loss"], (int, float))]
    assert (log["format"], len(finite)) == (row["format"], int(row["steps"]))
    assert any(step["grad_norm"] is not None for step in log["steps"]) == (row["has_grad_norm"] == "yes")
    for end, step in zip(("first", "last"), finite[:1] + finite[-1:], strict=False):
        assert step["step"] == int(row[f"{end}_step"])
        assert step["loss"] == pytest.approx(float(row[f"{end}_loss"]), rel=1e-8)


@pytest.mark.parametrize("row", rows("pairs/PAIRS.tsv"), ids=lambda row: row.get("test"))
def test_pair_with_a_known_truth(row):
    assert judge(SHARED / "pairs" / row["ref"], SHARED / "pairs" / row["test"])["verdict"] in row["accept"].split(",")


# These pairs have no checked truth. Each verdict is what the two files support (model-labelled).
PUBLIC = {
    "megatron_bigscience-deepspeed-on.out": "inconclusive",  # parts at step 3; its DeepSpeed file is not logged
    "megatron_lockclock-tp2pp2dp4.log": "setup",  # pipeline stages seed their own weights
    "megatron_attnbench-torch.out": "rounding",  # equal for three steps; parts in a spike that both have
    "megatron_attnbench-sink-nan.out": "bug",
    "tfevents_attnbench-flash.tfevents": "rounding",  # one run in two formats
    "megatron_primus-triton-on.txt": "rounding",
    "golden_tp1pp2-gb200.json": "inconclusive",  # a gap at step 1, and no configuration
    "golden_tp1pp4-h100.json": "inconclusive",
    "golden_old-tp4-distopt.json": "rounding",
    "torchtitan_attnres-fsdp2pp4.log": "bug",  # one checkpoint, nearly one loss, and 900 times the gradient norm
    "nemo_qwen32b-32gpu.log": "setup",  # another count of virtual stages deals the layers to other seeds
    "csv_deepspeed-bf16-master.csv": "inconclusive",
    "csv_llmc-2gpu.csv": "inconclusive",
}


@pytest.mark.parametrize("row", rows("public/PAIRS.tsv"), ids=lambda row: row.get("test"))
def test_public_pair(row):
    assert judge(SHARED / "public" / row["ref"], SHARED / "public" / row["test"])["verdict"] == PUBLIC[row["test"]]


@pytest.mark.parametrize(
    "name", ["minimal_single_layer", "no_layernorm", "linear_attention", "fixed_weights", "attention_heads_test"]
)
def test_the_six_experiments_differ_by_padding_alone(name):
    single, padded, split = (SHARED / "six" / f"{name}_{side}.log" for side in ("single", "single_padded", "tp"))
    verdict = judge(single, split)
    assert (verdict["verdict"], verdict["findings"][0]["kind"]) == ("setup", "vocab_padding")
    assert b"+0.002541" in run(single, split).stdout
    assert judge(padded, split)["verdict"] == "rounding"


@pytest.mark.parametrize(
    ("name", "error"),
    [("no_layernorm_as_written", "--layernorm-epsilon"), ("vocab_parallel_only", "ZeroDivisionError")],
)
def test_the_experiments_that_crash_are_quoted(name, error):
    for side in "single", "tp":
        assert error in refusal(SHARED / "six" / f"{name}_{side}.log")


@pytest.mark.parametrize("folder", ["failing", "passing"])
def test_files_in_the_shapes_that_people_post(folder):
    command = [sys.executable, SHARED / "ordinary" / "score.py", SHARED / "ordinary" / folder]
    done = subprocess.run(command, env={**os.environ, "PATH": str(SHARDCHECK.parent)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
