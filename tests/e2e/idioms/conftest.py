import json
import shlex
import subprocess

import pytest

from tests.support.harness.run import SHARDCHECK


@pytest.fixture
def check(request, launcher, tmp_path):
    """Checks the test module's PROGRAM on two ranks against one, and gives the report."""

    def run(*words, both="", test=""):
        ref, test = (
            shlex.join([*launcher(n), request.module.PROGRAM, *words, *more.split()])
            for n, more in ((1, both), (2, f"{both} {test}"))
        )
        command = [SHARDCHECK, "check", "--json", "-o", tmp_path / "out", "--ref", ref, "--test", test]
        return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)

    return run
