from tests.e2e.capture.conftest import bench

__all__ = ["bench"]
