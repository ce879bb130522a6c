"""Unchanged programs that run the real ONNX Runtime."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness.run import SHARDCHECK

from .conftest import answer_of, shardcheck

SCRIPT = Path(__file__).with_name("session.py")


@pytest.mark.parametrize(
    ("ref", "test", "answer"),
    [
        ("--generate sample", "--read onnx --generate sample", "rounding"),
        ("", "--read onnx --fault stale", ("stale_weight", "blocks.1.up", 0, 0)),
        ("", "--read onnx --fault interleaved", ("rotary_layout", "blocks.0.attention", 0, 1)),
        ("--read onnx", "--read cache", "rounding"),
    ],
)
def test_a_language_model(check, ref, test, answer):
    report = check(ref, test)
    assert answer_of(report) == answer, report


@pytest.fixture(scope="module")
def exported(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    subprocess.run([*launcher(1), SCRIPT, "torch", "export"], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize(
    ("ref", "test", "answer"),
    [
        ("torch", "right alone", "rounding"),
        ("right", "right bound", "rounding"),
        ("torch", "stale", ("stale_weight", "2")),
        ("torch", "right other", "setup>inconclusive"),
        ("torch", "torch prepared", "inconclusive"),
        ("torch train", "torch train prepared", "rounding"),
    ],
)
def test_another_model(launcher, exported, ref, test, answer):
    def command(flags):
        return shlex.join([*([sys.executable] if "alone" in flags else launcher(1)), str(SCRIPT), *flags.split()])

    report = shardcheck(exported, "check", "--ref", command(ref), "--test", command(test))
    assert answer_of(report) == answer, report


def test_a_watched_program_computes_the_same_bits(launcher, exported):
    command = [*launcher(1), SCRIPT, "right"]
    plain, watched = (
        subprocess.run([*start, *command], cwd=exported, check=True, capture_output=True).stdout
        for start in ([], [SHARDCHECK, "record", "-o", "watched", "--"])
    )
    assert plain and watched.startswith(plain)
    assert '"class":"Relu"' in (exported / "watched" / "rank0.jsonl").read_text().replace(" ", "")
