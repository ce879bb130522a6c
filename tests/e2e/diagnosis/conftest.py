import json
import shlex
import subprocess

import pytest

from tests.support.harness.case import Run
from tests.support.harness.run import SHARDCHECK

TINY = "--depth 1 --width 8 --heads 2 --vocab 12 --seq 8 --batch 4"


@pytest.fixture
def check(launcher, tmp_path):
    """Checks one of tests/support/programs, and gives the first finding. The HTML report is `report.html`."""

    def run(program, ref, test, *flags):
        ref, test = (
            shlex.join(Run(program, tuple(own.split())).command(launcher, *TINY.split())) for own in (ref, test)
        )
        command = [SHARDCHECK, "check", "--json", "--html", tmp_path / "report.html", "-o", tmp_path / "out"]
        done = subprocess.run([*command, "--steps", "1", *flags, "--ref", ref, "--test", test], capture_output=True)
        report = json.loads(done.stdout)
        assert report.get("verdict") == "bug", report
        return report["findings"][0]

    return run
