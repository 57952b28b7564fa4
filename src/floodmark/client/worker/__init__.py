"""A consumer that runs a handler in parallel and commits only what is finished.

`schedule` decides what may run and what may be committed, with no I/O. `dispatch` puts a lock and
the rules for failures around it. `polling` feeds it from one thread, `runners` drain it, and
`commits` tells the group. `lifecycle` starts and ends them all. Whatever may block on the cluster
or the inbox, such as `starting` a partition, runs in the `background`. `queue` has what
differs in a share group.
"""

from floodmark.client.worker.health import Health
from floodmark.client.worker.options import Retry
from floodmark.client.worker.worker import Worker

__all__ = ["Health", "Retry", "Worker"]
