"""Re-exported from `floodmark.testing`, where it is internal."""

from floodmark.testing.waiting import wait_until

__all__ = ["wait_until"]
