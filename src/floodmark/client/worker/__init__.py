"""A consumer that runs a handler in parallel and commits only what is finished.

`schedule` decides what may run and what may be committed, with no I/O. `dispatch` puts a lock and
the rules for failures around it. `polling` feeds it from one thread, and `runners` drain it.
"""

from floodmark.client.worker.health import Health
from floodmark.client.worker.options import Retry
from floodmark.client.worker.worker import Worker

__all__ = ["Health", "Retry", "Worker"]
