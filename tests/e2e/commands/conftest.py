import pytest

from .tool import PROGRAMS, line


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tiny(launcher):
    """The shell line that runs programs/tiny.py on some ranks."""
    return lambda *flags, ranks=1: line(*launcher(ranks), PROGRAMS / "tiny.py", *flags)
