"""Re-exported from `floodmark.testing`, where it is internal."""

from floodmark.testing.ports import HOST, free_port

__all__ = ["HOST", "free_port"]
