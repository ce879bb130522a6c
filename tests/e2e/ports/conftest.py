import json
import shlex
import subprocess

import pytest

from tests.support.harness.case import PROGRAMS
from tests.support.harness.run import SHARDCHECK


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


def shardcheck(folder, *words):
    done = subprocess.run([SHARDCHECK, *words, "--json"], cwd=folder, capture_output=True, text=True, timeout=200)
    return json.loads(done.stdout)


def answer_of(report):
    """`setup>rounding`, or for a bug its kind, layer, sequence and position."""
    if report.get("verdict") != "bug":
        return ">".join(part.get("verdict", "error") for part in (report, report.get("after_alignment")) if part)
    first = report["findings"][0]
    return first["kind"], first["tensor"], *first.get("token", {}).values()


@pytest.fixture
def check(launcher, tmp_path):
    def run(ref, test, script=PROGRAMS / "lm.py"):
        ref, test = (shlex.join([*launcher(1), str(script), *flags.split()]) for flags in (ref, test))
        return shardcheck(tmp_path, "check", "--ref", ref, "--test", test)

    return run
