"""The commands in the pages on resuming, checkpoints and the environment, as written."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.e2e.commands.tool import ROOT, SHARDCHECK, line, report, succeed


@pytest.fixture(autouse=True)
def _project(_in_own_folder, tmp_path, launcher, monkeypatch):
    shutil.copy(Path(__file__).parent / "program.py", "train.py")
    Path("python").write_text(f'#!/bin/sh\nexec {line(*launcher(1))} "$@"\n')
    Path("python").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{SHARDCHECK.parent}:{os.environ['PATH']}")


def follow(page, about=""):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    (command,) = (block for block in blocks if about in block)
    return succeed("-ec", command, program="bash").stdout


def test_resuming():
    assert "resumes after step 2" in follow("resume.md")


def test_checkpoints():
    state = torch.nn.Linear(8, 8).state_dict()
    torch.save({"model": state}, "saved.pt")
    Path("exported").mkdir()
    save_file({name: tensor.bfloat16() for name, tensor in state.items()}, "exported/model.safetensors")
    assert "from fp32 to bf16" in follow("checkpoints.md")


def test_what_changed_is_shown_and_no_secret_is_recorded(monkeypatch):
    secrets = {"HF_TOKEN": "s3cret-a", "NCCL_COMM_KEY": "s3cret-b", "TORCH_PASSWORD": "s3cret-c"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MKL_CBWR", raising=False)
    assert "  changed     MKL_CBWR: unset -> COMPATIBLE\n" in follow("commands.md", "MKL_CBWR")
    assert not [path for path in Path("shardcheck-out").rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]

    Path("train.py").write_text(f"import kernels\n{Path('train.py').read_text()}")
    for name, version in (("ref", "1.0"), ("test", "1.1.0")):
        Path("kernels.py").write_text(f"__version__ = '{version}'")
        succeed("record", "-o", name, "--", "python", "train.py")
    found = report("compare", "ref", "test")
    assert found["verdict"] == "rounding" and {"label": "changed", "text": "kernels: 1.0 -> 1.1.0"} in found["facts"]
