import pytest

from tests.e2e.commands.tool import line
from tests.e2e.late.conftest import _in_own_folder  # noqa: F401


@pytest.fixture(autouse=True)
def _forked_python(tmp_path, launcher, monkeypatch):
    """It has PyTorch imported already."""
    python = tmp_path / "forked-python"
    python.write_text(f'#!/bin/sh\nexec {line(*launcher(1))} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("SHARDCHECK_PYTHON", str(python))
