import itertools

import pytest


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes to a new file, whose name says nothing of its format."""
    numbers = itertools.count()

    def write(content):
        path = tmp_path / f"log{next(numbers)}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
