"""What `check --tp` launches, and what it says of bad input."""

import json
import os
import subprocess

import pytest

from tests.support.harness.run import SHARDCHECK

# Stands for Python: it fails with the words that a test chooses.
INTERPRETER = '#!/bin/sh\necho "$SAYS"\nexit 1\n'
SMALL_JOB = ["train", "--vocab-size", "64", "--hidden-size", "8", "--seq-length", "4"]
SCHEDULE = "--micro-batch-size 2 --step-batch-size-schedule 0:8"
NESTED_CONTEXT = "--context-parallel-size 4 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2"
DEEP_EP = (
    "--expert-model-parallel-size 2 --moe-token-dispatcher-type flex --moe-enable-deepep "
    "--overlap-moe-expert-parallel-comm --delay-wgrad-compute"
)


@pytest.fixture
def check(tmp_path):
    (tmp_path / "pretrain_gpt.py").touch()
    (tmp_path / "python").write_text(INTERPRETER)
    (tmp_path / "python").chmod(0o755)

    def run(*words, says=""):
        environment = os.environ | {"PYTHON": str(tmp_path / "python"), "SAYS": says}
        command = [SHARDCHECK, "check", "--json", *words]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 2
        return json.loads(done.stdout)["failure"] | {"progress": done.stderr}

    return run


def launched(failure):
    """The ranks and flags of the launch that failed."""
    line = next(line for line in failure["progress"].splitlines() if line.startswith("[1/"))
    return int(line.split("--nproc-per-node ")[1].split()[0]), line.partition("pretrain_gpt.py")[2].strip()


@pytest.mark.parametrize(
    ("layout", "flags", "ref", "ranks", "test"),
    [
        ("--tp 2 --sp", "--bf16", "--bf16", 2, "--bf16 --tensor-model-parallel-size 2 --sequence-parallel"),
        ("--tp 2", "--tensor-model-parallel-size=8", "", 2, "--tensor-model-parallel-size 2"),
        ("--dp 4", "--micro-batch-size 2", "--micro-batch-size 2 --global-batch-size 8", 4, None),
        (
            "",
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 --lr 1",
            "--lr 1",
            2,
            "--num-layers-per-virtual-pipeline-stage 1 --lr 1 --pipeline-model-parallel-size 2",
        ),
        ("", "--expert-model-parallel-size 4", "", 4, "--expert-model-parallel-size 4"),
        ("--dp 2", SCHEDULE, SCHEDULE, 2, None),
        (
            "--tp 2",
            "--distribute-saved-activations",
            "",
            2,
            "--distribute-saved-activations --tensor-model-parallel-size 2",
        ),
        ("", NESTED_CONTEXT, "", 4, NESTED_CONTEXT),
        ("", DEEP_EP, "--moe-token-dispatcher-type alltoall", 2, DEEP_EP),
    ],
)
def test_the_reference_gets_the_flags_without_the_layout(check, tmp_path, layout, flags, ref, ranks, test):
    words = [*layout.split(), "--", "pretrain_gpt.py", *flags.split()]
    assert launched(check(*words)) == (1, ref)
    record = [SHARDCHECK, "record", "--steer", "-o", tmp_path / "stored", "--", SHARDCHECK, *SMALL_JOB]
    subprocess.run(record, capture_output=True, check=True)
    assert launched(check("--ref", "stored", *words)) == (ranks, test or ref)


@pytest.mark.parametrize(
    ("flag", "limited"), [("--bf16", True), ("--use-megatron-fsdp", False), ("--use-torch-fsdp2", False)]
)
def test_only_fsdp_gets_more_than_one_connection(check, flag, limited):
    assert ("CUDA_DEVICE_MAX_CONNECTIONS" in check("--dp", "2", "--", "pretrain_gpt.py", flag)["progress"]) == limited


def test_a_flags_value_stays_one_word_of_text(check, tmp_path):
    check("--tp", "2", "--", "pretrain_gpt.py", "--data-path", "a b; touch made $(touch made)")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("words", "message", "hint"),
    [
        ("--tp 2", "go with a Megatron-LM program", "-- pretrain_gpt.py"),
        ("--tp 2 --test x -- pretrain_gpt.py", "no `--test`", "-- pretrain_gpt.py"),
        ("--tp 2 -- python pretrain_gpt.py", "no Python program", "PYTHON"),
        ("--tp 2 -- elsewhere/pretrain_gpt.py", "no such program", "checkout"),
        ("--tp 0 -- pretrain_gpt.py", "from 1 to 64", "2"),
        ("--tp 16 --pp 16 -- pretrain_gpt.py", "256 ranks", "record"),
        ("--sp -- pretrain_gpt.py", "only one", "--tp 2"),
        ("-- pretrain_gpt.py", "no parallel layout", "--tp 2"),
        ("--tp 4 -- pretrain_gpt.py --num-attention-heads 6", "no multiple of 4", "change"),
        ("--dp 2 -- pretrain_gpt.py --micro-batch-size 2 --global-batch-size 2", "no multiple of 4", "change"),
        ("-- pretrain_gpt.py --tensor-model-parallel-size two", "cannot be `two`", "whole number"),
    ],
)
def test_a_wrong_call_is_refused_before_any_launch(check, tmp_path, words, message, hint):
    failure = check(*words.split())
    assert message in failure["message"] and hint in failure["hint"]
    assert not (tmp_path / "shardcheck-out").exists()


@pytest.mark.parametrize(
    ("says", "hint"),
    [
        ("pretrain_gpt.py: error: unrecognized arguments: --layernorm-epsilon 1.0", "no such flag"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "free the GPU"),
        ("AssertionError: sequence parallel not supported by torch LayerNorm", "Transformer Engine"),
        ("ModuleNotFoundError: No module named 'megatron'", "checkout"),
    ],
)
def test_a_known_failure_gets_its_cause_and_remedy(check, says, hint):
    failure = check("--tp", "2", "--", "pretrain_gpt.py", says=says)
    assert says in failure["message"] and hint in failure["hint"]


def test_an_unknown_version_runs_with_a_warning(check, tmp_path):
    (tmp_path / "megatron/core").mkdir(parents=True)
    (tmp_path / "megatron/core/package_info.py").write_text("\nMAJOR = 3\nMINOR = 1\n")
    failure = check("--tp", "2", "--", "pretrain_gpt.py")
    assert "Megatron-LM 3.1 is untested" in failure["progress"] and launched(failure) == (1, "")
