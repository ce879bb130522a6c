"""Traces of every released format, as that release wrote them. Never record these again."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.harness.run import SHARDCHECK

EVIDENCE = dict.fromkeys(("format1", "format2"), "4 gradients and their updates over 2 steps")
EVIDENCE["format3"] = "each of 2 ran alone in one more step"


@pytest.mark.parametrize("sample", sorted(Path(__file__).parent.glob("format*")), ids=lambda path: path.name)
def test_a_stored_pair_is_still_judged_whole(sample):
    command = [SHARDCHECK, "compare", "--json", sample / "ref", sample / "test", "--twin", sample / "twin1"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["verdict"] == "rounding"
    assert report["coverage"] == {"parameters": 1, "unmatched": [], "uncompared": []}
    assert EVIDENCE[sample.name] in str(report["facts"])
