"""The capture's front door, once PyTorch is imported. docs/capture.md has the map of what lies behind it."""

from .pytorch import install, tap

__all__ = ["install", "tap"]
