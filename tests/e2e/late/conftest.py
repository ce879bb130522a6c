from pathlib import Path

import pytest

from tests.e2e.commands.tool import line


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def program(launcher):
    """The shell line that runs program.py on some ranks."""
    return lambda flags="", ranks=2: f"{line(*launcher(ranks), Path(__file__).parent / 'program.py')} {flags}"
