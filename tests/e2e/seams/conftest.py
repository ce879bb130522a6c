from tests.e2e.late.conftest import _in_own_folder  # noqa: F401
