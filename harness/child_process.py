"""Re-exported from `floodmark.testing`, where it is internal."""

from floodmark.testing.child_process import ChildProcess

__all__ = ["ChildProcess"]
