from tests.e2e.capture.conftest import bench  # noqa: F401
