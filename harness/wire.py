"""Re-exported from `floodmark.testing`, where it is internal."""

from floodmark.testing.wire import Connection, HungUp

__all__ = ["Connection", "HungUp"]
