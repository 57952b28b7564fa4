"""A run in which a share group takes the messages as jobs. It is used as a `Run` is."""

from floodmark.verify.queue.run import QueueRun

__all__ = ["QueueRun"]
