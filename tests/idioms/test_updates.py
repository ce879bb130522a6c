import json
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.harness.run import SHARDCHECK, describe

PROGRAM = str(Path(__file__).with_name("updates.py"))


@pytest.mark.parametrize(
    ("both", "test", "verdict", "phase"),
    [
        ("StochasticAdamW bf16 1e-4", "", "rounding", None),
        ("StochasticAdamW bf16 1e-3 default-generator", "", "rounding", None),
        ("StochasticAdamW bf16 1e-4", "own-seed", "bug", "update"),
        ("QuantisedAdamW fp32 1e-3", "", "rounding", None),
        ("QuantisedAdamW fp32 1e-3", "long-step", "bug", "update"),
        ("Langevin fp32 1e-3", "", "inconclusive", "update"),
    ],
)
def test_an_inexact_update(launcher, tmp_path, both, test, verdict, phase):
    ref, test = (shlex.join([*launcher(n), PROGRAM, *more.split()]) for n, more in ((1, both), (2, f"{both} {test}")))
    command = [SHARDCHECK, "check", "--json", "-o", tmp_path / "out", "--ref", ref, "--test", test]
    report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    assert report.get("verdict") == verdict, describe(report)
    if phase:
        assert report["findings"][0]["phase"] == phase
    else:
        assert any("could hide" in note for note in report["notes"])
