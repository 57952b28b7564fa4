"""The moments at which a fault does most harm. One at a random time would seldom hit them."""

from collections.abc import Callable, Sequence
from functools import partial

from floodmark.cluster.records import PartitionState
from floodmark.partition.partition import Partition
from tests.simulation.cluster import Cluster
from tests.simulation.machine import Machine

_BEFORE_SYNC = "between a write and its sync"
_AMID_FILES = "amid a change of files"
_APPEND = "between an append and its acknowledgement"
_COMMIT = "between a commit and its reply"
_STORE_COMMIT = "between a change in the store and its news"
_ELECTION = "between an election and the first fetch"
_RECOVERY = "between a recovery and the first fetch"

MOMENTS = (_BEFORE_SYNC, _AMID_FILES, _APPEND, _COMMIT, _STORE_COMMIT, _ELECTION, _RECOVERY)

STATE_WRITE = "between a write of delivery state and its commit"
STATE_COMMIT = "between a commit of delivery state and its reply"
LETTER = "between a dead letter and its write of state"

#: A queue's workload says when these have come.
QUEUE_MOMENTS = (STATE_WRITE, STATE_COMMIT, LETTER)

_DISK_CALLS = {
    _BEFORE_SYNC: ("sync", "sync_directory", "sync_filesystem"),
    _AMID_FILES: ("rename", "remove", "truncate"),
}

Strike = Callable[[Machine], None]


class Moments:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._random = cluster.random
        self._waiting: dict[str, list[Strike]] = {m: [] for m in (*MOMENTS, *QUEUE_MOMENTS)}
        cluster.on_state.append(self._note_state)
        cluster.on_leadership.append(partial(self._note_leader, _ELECTION))
        cluster.on_append.append(partial(self._note_leader, _APPEND))
        cluster.on_commit.append(partial(self._note_leader, _COMMIT))
        cluster.on_recovery.append(partial(self._reach, _RECOVERY))

    def wait_for(self, moment: str, strike: Strike) -> None:
        """Call `strike` with a machine that is in the midst of it, or was an instant ago."""
        if lag_s := self._random.choice((0.0, 0.0, 0.02, 0.2)) * self._random.random():
            strike = partial(self._after, lag_s, strike)
        self._waiting[moment].append(strike)
        if moment in _DISK_CALLS:
            machine = self._random.choice(list(self._cluster.machines.values()))
            machine.disk.step = partial(self._note_call, machine)

    def is_awaited(self, moment: str) -> bool:
        return bool(self._waiting[moment])

    def reach_one(self, moment: str, nodes: Sequence[int]) -> None:
        machines = self._cluster.machines
        if self._waiting[moment] and (machine := machines.get(self._random.choice(nodes))):
            self._reach(moment, machine)

    def _after(self, lag_s: float, strike: Strike, machine: Machine) -> None:
        self._cluster.later(lag_s, partial(strike, machine))

    def _note_call(self, machine: Machine, call: str, path: str) -> None:
        for moment, calls in _DISK_CALLS.items():
            if call in calls:
                self._reach(moment, machine)

    def _note_state(self, old: PartitionState | None, new: PartitionState) -> None:
        if old and (old.isr, old.leader) != (new.isr, new.leader):
            self._reach_partition(_STORE_COMMIT, new)

    def _note_leader(self, moment: str, replica: Partition) -> None:
        if replica.is_leader:
            self._reach_partition(moment, replica.state)

    def _reach_partition(self, moment: str, state: PartitionState) -> None:
        if self._waiting[moment]:
            node = self._random.choice((state.leader, self._random.choice(state.replicas)))
            if machine := self._cluster.machines.get(node):
                self._reach(moment, machine)

    def _reach(self, moment: str, machine: Machine) -> None:
        if self._waiting[moment]:
            self._waiting[moment].pop(0)(machine)
