"""A launch that fails after a verdict was reached. The built-in engine stands in for the user's program."""

import json
import shlex
import subprocess

import pytest

from tests.support.harness.run import SHARDCHECK

JOB = (
    f"{shlex.quote(str(SHARDCHECK))} train --num-layers 1 --hidden-size 64 --num-attention-heads 2 --seq-length 8 "
    "--vocab-size 256 --global-batch-size 2 --hidden-dropout 0 --attention-dropout 0 --use-cpu-initialization"
)
FAULT = "--tensor-model-parallel-size 2 --fault input_grad_not_reduced --fault-layer 0"


def check(folder, test, *flags):
    command = [SHARDCHECK, "check", "--json", "--ref", JOB, "--test", test, *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(("trace", "difference", "code"), [("sketch", FAULT, 1), ("full", "--norm-epsilon 1e-3", 3)])
def test_the_first_verdict_stands(tmp_path, trace, difference, code):
    test = f"mkdir only-once && {JOB} {difference}"
    exit_code, report = check(tmp_path, test, "--trace", trace, "--allow-write", ".")
    assert exit_code == code
    assert "did not finish" in json.dumps([report["notes"], report["after_alignment"]])


def test_a_failure_before_any_verdict_is_an_error(tmp_path):
    exit_code, report = check(tmp_path, "exit 1")
    assert (exit_code, "verdict" in report) == (2, False)
