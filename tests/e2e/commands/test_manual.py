"""The manual's commands, as written. `train.py` is a test program, and its launchers go through the fork server."""

import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

from .tool import ROOT, SHARDCHECK, succeed, write_launchers


@pytest.fixture(autouse=True)
def _project(_in_own_folder, tmp_path, launcher, monkeypatch):
    shutil.copytree(ROOT / "tests" / "support" / "programs", tmp_path, dirs_exist_ok=True)
    shutil.copy("mlp.py", "train.py")
    write_launchers(tmp_path / "bin", launcher)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{SHARDCHECK.parent}:{os.environ['PATH']}")


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    assert len(found) >= 3
    return found


@pytest.mark.parametrize("page", ["commands.md", "ci.md"])
def test_shell_examples(page):
    for block in blocks(page, "sh"):
        succeed("-ec", block, program="bash")


def test_python_examples():
    names = {}
    for block in blocks("python.md", "python"):
        exec(block, names)
    names["test_tensor_parallel_matches_one_gpu"]()
    assert names["verdict"] and "ROUNDING" in Path("report.html").read_text()


def test_the_example_workflow():
    steps = yaml.safe_load((ROOT / "examples" / "workflow.yml").read_text())["jobs"]["shardcheck"]["steps"]
    for step in steps:
        if "name" in step:
            succeed("-ec", step["run"], program="bash", env={"GITHUB_STEP_SUMMARY": "summary.md"})
    assert Path("summary.md").read_text().count("### ROUNDING") == 2
    assert all(list(Path().glob(pattern)) for pattern in steps[-1]["with"]["path"].split())
