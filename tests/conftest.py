import pytest

from tests.support.harness.launchers import fork_server


@pytest.fixture(scope="session")
def launcher():
    """Maps a number of ranks to the start of a command that runs a script on them, with PyTorch already imported."""
    with fork_server() as launch:
        yield launch
