"""Faults drawn from a seed, for a cluster that the run started itself.

One strikes at a time, and all replicas are in sync again before the next. So none of them excuses
the loss of an acknowledged message.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from floodmark.verify.queue import QueueRun
from floodmark.verify.run import Run

BROKERS = 3
#: How many kinds of fault a queue gets.
QUEUE_FAULTS = 11

_REST_S = (1.0, 2.0)
# On both sides of a broker's session time-out.
_HOLD_S = (1.0, 4.5)


class Faultable(Protocol):
    """What is needed of `floodmark.testing.Cluster`."""

    @property
    def node_ids(self) -> Sequence[int]: ...
    def leader_of(self, topic: str, partition: int, /) -> int: ...
    def coordinator_of(self, group: str, /) -> int: ...
    def wait_until_in_sync(self) -> None: ...
    def kill(self, node: int, /) -> None: ...
    def restart(self, *nodes: int) -> None: ...
    def pause(self, node: int, /) -> None: ...
    def resume(self, node: int, /) -> None: ...
    def power_cut(self, *nodes: int) -> None: ...
    def wipe(self, node: int, /) -> None: ...
    def stall_replication(self, node: int, /) -> None: ...
    def drop_next_ack(self, topic: str, /) -> None: ...
    def drop_next_reply(self, api: str, /) -> None: ...
    def fail_next(self, api: str, error: str, /) -> None: ...
    def force_rebalance(self, group: str, /) -> None: ...


class Chaos:
    def __init__(
        self, cluster: Faultable, run: Run, seed: int, wait: Callable[[float], bool]
    ) -> None:
        """`wait` sleeps for up to that many seconds, and says whether the load is to go on."""
        self._cluster = cluster
        self._run = run
        self._random = random.Random(seed)
        self._wait = wait
        self._partition = 0
        self._hold_s = 0.0

    def strike_until_the_end(self) -> None:
        """Leaves the cluster whole."""
        for fault in self._faults():
            if not self._wait(self._random.uniform(*_REST_S)):
                return
            self._partition = self._random.randrange(self._run.plan.partitions)
            self._hold_s = self._random.uniform(*_HOLD_S)
            fault()
            self._cluster.wait_until_in_sync()

    def _faults(self) -> Iterator[Callable[[], None]]:
        """Each kind comes once before any comes again."""
        faults: list[Callable[[], None]] = [
            partial(self._take_down_leader, "Kill", self._cluster.kill),
            self._kill_coordinator,
            self._pause_leader,
            partial(self._take_down_leader, "Cut the power of", self._cluster.power_cut),
            self._cut_all_power,
            partial(self._take_down_leader, "Wipe the disk of", self._cluster.wipe),
            self._kill_leader_ahead_of_followers,
            self._drop_acknowledgement,
            self._refuse_produce,
        ]
        if isinstance(self._run, QueueRun):
            faults += (partial(self._drop_reply, api) for api in ("ShareFetch", "ShareAcknowledge"))
        else:
            faults.append(self._rebalance)
        while True:
            self._random.shuffle(faults)
            yield from faults

    def _leader(self) -> tuple[int, str]:
        node = self._cluster.leader_of(self._run.topic, self._partition)
        return node, f"broker {node}, the leader of partition {self._partition}"

    def _restart_later(self, *nodes: int) -> None:
        self._wait(self._hold_s)
        which = f"broker {nodes[0]}" if len(nodes) == 1 else "every broker"
        self._run.mark(f"Restart {which}", repair=True)
        self._cluster.restart(*nodes)

    def _take_down_leader(self, action: str, fault: Callable[[int], None]) -> None:
        node, name = self._leader()
        self._run.mark(f"{action} {name}")
        fault(node)
        self._restart_later(node)

    def _kill_coordinator(self) -> None:
        node = self._cluster.coordinator_of(self._run.group)
        self._run.mark(f"Kill broker {node}, the group's coordinator")
        self._cluster.kill(node)
        self._restart_later(node)

    def _cut_all_power(self) -> None:
        self._run.mark("Cut the power of every broker")
        self._cluster.power_cut()
        self._restart_later(*self._cluster.node_ids)

    def _pause_leader(self) -> None:
        node, name = self._leader()
        self._run.mark(f"Pause {name}")
        self._cluster.pause(node)
        self._wait(self._hold_s)
        self._run.mark(f"Resume broker {node}", repair=True)
        self._cluster.resume(node)

    def _kill_leader_ahead_of_followers(self) -> None:
        leader, name = self._leader()
        followers = [node for node in self._cluster.node_ids if node != leader]
        self._run.mark(f"Stall both followers for a second, then kill {name}")
        for node in followers:
            self._cluster.stall_replication(node)
        self._wait(1)
        self._cluster.kill(leader)
        for node in followers:
            self._cluster.resume(node)
        self._restart_later(leader)

    def _drop_acknowledgement(self) -> None:
        self._run.mark("Drop an acknowledgement")
        self._cluster.drop_next_ack(self._run.topic)

    def _drop_reply(self, api: str) -> None:
        self._run.mark(f"Drop the reply to a {api} request")
        self._cluster.drop_next_reply(api)

    def _refuse_produce(self) -> None:
        self._run.mark("Refuse a Produce request with NOT_ENOUGH_REPLICAS")
        self._cluster.fail_next("Produce", "NOT_ENOUGH_REPLICAS")

    def _rebalance(self) -> None:
        self._run.mark("Force the group to rebalance")
        self._cluster.force_rebalance(self._run.group)
