"""A queue's jobs by what they wait for: the one computation for commands, console and metrics.

As in `lag`, every partition of a queue's topics counts, and what is not known is None, as is any
sum that it would be part of. No I/O.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from floodmark.admin import lag
from floodmark.admin.lag import Deliveries, GroupOffsets, Lag, Logs, Queue
from floodmark.admin.offsets import Partition
from floodmark.protocol.messages.describe_share_group_offsets import (
    DescribeShareGroupOffsetsResponseGroup,
)


class Jobs(NamedTuple):
    #: All that are unfinished. Those that the log still has are waiting, in flight or archiving.
    lag: Lag | None = None
    waiting: int | None = None
    in_flight: int | None = None
    #: Those that were delivered before, and wait or are in flight again.
    redelivered: int | None = None
    #: Those that await their dead letter.
    archiving: int | None = None
    #: By its timestamp, and 0 if there is no job.
    oldest_age_s: float | None = None

    @property
    def known(self) -> int:
        """How many there are known to be. Unlike the lag, a transaction's last marker is none."""
        return (self.waiting or 0) + (self.in_flight or 0) + (self.archiving or 0)


class Head(NamedTuple):
    """Where to look for a queue's oldest job: it is the first record from this offset on."""

    partition: Partition
    offset: int
    is_read_committed: bool


#: The timestamp of that record, or None if there is no record. What nobody could tell is missing.
Firsts = Mapping[Head, int | None]


def offsets_in(
    answer: DescribeShareGroupOffsetsResponseGroup, subscribed: Collection[str], queue: Queue
) -> GroupOffsets:
    """The `queue` is given the deliveries that the answer tells of."""
    starts, deliveries = {}, {}
    for topic in answer.topics:
        for each in topic.partitions:
            partition = topic.topic_name, each.partition_index
            if each.error_code:
                deliveries[partition] = Deliveries()
            elif each.start_offset >= 0:
                counts = each.lag, each.in_flight, each.redelivered, each.archiving
                starts[partition] = each.start_offset
                deliveries[partition] = Deliveries(*(None if n < 0 else n for n in counts))
    topics = {*subscribed, *(topic.topic_name for topic in answer.topics)}
    return GroupOffsets(starts, topics, queue._replace(deliveries=deliveries))


def head_of(group: GroupOffsets, logs: Logs, partition: Partition) -> Head | None:
    """None if the partition is not known to have a job for the queue."""
    left = logs.lag_in(group, partition)
    if group.queue is None or left is None or not left.waiting:
        return None
    offset = max(group.committed.get(partition, 0), logs.starts[partition])
    return Head(partition, offset, group.queue.is_read_committed)


def jobs_in(
    group: GroupOffsets, logs: Logs, partition: Partition, firsts: Firsts, now_ms: int
) -> Jobs:
    assert group.queue is not None
    untouched = Deliveries(0, 0, 0, 0) if group.queue.is_exact else Deliveries()
    _, in_flight, redelivered, archiving = group.queue.deliveries.get(partition, untouched)
    left, head = logs.lag_in(group, partition), head_of(group, logs, partition)
    if left is None:
        return Jobs(None, None, in_flight, redelivered, archiving)
    # Markers and aborted records count as lag, and may be all that there is.
    if head is None or (timestamp := firsts.get(head, -1)) is None:
        return Jobs(left, 0, in_flight, redelivered, archiving, 0.0)
    waiting = None
    if in_flight is not None and archiving is not None:
        waiting = max(left.waiting - in_flight - archiving, 0)
    age_s = None if timestamp < 0 else max(now_ms - timestamp, 0) / 1000
    return Jobs(left, waiting, in_flight, redelivered, archiving, age_s)


def total(parts: Iterable[Jobs]) -> Jobs:
    whole = Jobs(Lag(0), 0, 0, 0, 0, 0.0)
    for part in parts:
        ages = whole.oldest_age_s, part.oldest_age_s
        whole = Jobs(
            lag.total([whole.lag, part.lag]),
            _sum(whole.waiting, part.waiting),
            _sum(whole.in_flight, part.in_flight),
            _sum(whole.redelivered, part.redelivered),
            _sum(whole.archiving, part.archiving),
            None if ages[0] is None or ages[1] is None else max(ages[0], ages[1]),
        )
    return whole


def _sum(one: int | None, other: int | None) -> int | None:
    return None if one is None or other is None else one + other
