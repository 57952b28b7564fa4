"""How far a group is behind: the one computation for the commands, console, metrics and audit.

Every partition of a group's topics counts, whether or not the group has committed there. What is
not known is None, and so is any sum that it would be part of. No I/O.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from floodmark.admin.offsets import Offsets, Partition


class Lag(NamedTuple):
    #: Offsets that the log has, from the group's position up to the high watermark.
    waiting: int
    #: Offsets from the group's committed one on that the log no longer has.
    deleted: int = 0


class Deliveries(NamedTuple):
    """What a queue's coordinator says of one partition. Apache Kafka tells only the first."""

    #: Offsets up to the high watermark that are not finished, whether or not the log has them.
    unfinished: int | None = None
    in_flight: int | None = None
    redelivered: int | None = None
    archiving: int | None = None


class Queue(NamedTuple):
    """What a share group has besides its start offsets."""

    #: It lacks the partitions in which the queue has no state yet.
    deliveries: Mapping[Partition, Deliveries]
    members: int
    #: Whether it will begin at the end of such a partition.
    skips_backlog: bool = False
    is_read_committed: bool = True
    #: Whether the broker tells all of `Deliveries`, and exact start offsets, as Floodmark does.
    is_exact: bool = True


class GroupOffsets(NamedTuple):
    #: For a queue, its start offsets.
    committed: Offsets
    #: The topics that its members read, in which it may never have committed.
    subscribed: Collection[str] = ()
    queue: Queue | None = None

    @property
    def topics(self) -> list[str]:
        return sorted({*(topic for topic, _ in self.committed), *self.subscribed})


def lag_of(committed: int | None, start: int | None, end: int | None) -> Lag | None:
    """A group with no offset has the whole log before it.

    An offset past the end belongs to another log, as after a restore, and says nothing of how much
    of this one was read.
    """
    if start is None or end is None:
        return None
    start = min(start, end)  # They were asked for one after the other.
    position = start if committed is None else committed
    if position > end:
        return None
    return Lag(end - max(position, start), max(start - position, 0))


def total(lags: Iterable[Lag | None]) -> Lag | None:
    waiting = deleted = 0
    for lag in lags:
        if lag is None:
            return None
        waiting, deleted = waiting + lag.waiting, deleted + lag.deleted
    return Lag(waiting, deleted)


class Logs:
    """Where the partitions of some topics start and end, as far as their leaders told.

    `partition_counts` lacks a topic that does not exist, and has None for one that may not be
    described. `ends` are asked for after the groups' offsets, or those could seem to be past them.
    """

    def __init__(
        self, partition_counts: Mapping[str, int | None], starts: Offsets, ends: Offsets
    ) -> None:
        self.starts, self.ends = starts, ends
        self._partition_counts = partition_counts
        self._unread: dict[str, Lag | None] = {}

    def partitions(self, topics: Iterable[str]) -> list[Partition]:
        counts = self._partition_counts
        return [(topic, index) for topic in topics for index in range(counts.get(topic) or 0)]

    def lag(self, partition: Partition, committed: int | None) -> Lag | None:
        return lag_of(committed, self.starts.get(partition), self.ends.get(partition))

    def lag_in(self, group: GroupOffsets, partition: Partition) -> Lag | None:
        """A queue finishes its records in any order, so its lag is the number that are left."""
        queue, position = group.queue, group.committed.get(partition)
        if queue is None:
            return self.lag(partition, position)
        if partition not in queue.deliveries:
            return self._lag_at_first(group, partition)
        whole, behind = self.lag(partition, None), self.lag(partition, position)
        unfinished = queue.deliveries[partition].unfinished
        if whole is None or behind is None or unfinished is None:
            return None
        if not (behind.deleted and unfinished):
            return Lag(unfinished)
        # Some of the deleted offsets may have been finished, so this is the least that it lost.
        deleted = min(max(unfinished - whole.waiting, int(queue.is_exact)), behind.deleted)
        return Lag(unfinished - deleted, deleted)

    def position(self, group: GroupOffsets, partition: Partition) -> int | None:
        """The first offset that the group needs. None stands for the start of the log."""
        if group.queue and self.lag_in(group, partition) == Lag(0):
            return self.ends[partition]
        return group.committed.get(partition)

    def unread(self, topic: str) -> Lag | None:
        """The lag of a group that has read nothing of the topic."""
        if topic not in self._unread:
            lags = (self.lag(partition, None) for partition in self.partitions([topic]))
            self._unread[topic] = total(lags) if self._partition_counts.get(topic) else None
        return self._unread[topic]

    def by_topic(self, group: GroupOffsets) -> dict[str, Lag | None]:
        """The work is linear in the group's offsets, however many partitions its topics have."""
        lags = {t: self.unread(t) for t in group.topics if t in self._partition_counts}
        if group.queue and group.queue.skips_backlog:
            lags = {topic: lag and Lag(0) for topic, lag in lags.items()}
        for partition in group.queue.deliveries if group.queue else group.committed:
            if so_far := lags.get(partition[0]):
                whole, own = self._lag_at_first(group, partition), self.lag_in(group, partition)
                read = whole and own and Lag(own.waiting - whole.waiting, own.deleted)
                lags[partition[0]] = total([so_far, read])
        return lags

    def _lag_at_first(self, group: GroupOffsets, partition: Partition) -> Lag | None:
        whole = self.lag(partition, None)
        return Lag(0) if whole and group.queue and group.queue.skips_backlog else whole
