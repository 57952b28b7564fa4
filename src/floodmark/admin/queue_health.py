"""What is wrong with a queue. No I/O.

A job that is old or awaits its letter may be part of a backlog that moves, and producers choose
the timestamps. So a queue counts as stuck only once it has been seen to stand still.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from floodmark.admin.jobs import Jobs, head_of
from floodmark.admin.lag import GroupOffsets, Logs
from floodmark.admin.offsets import Partition

STALLED_S = 600.0
LETTERS_STUCK_S = 60.0


class Trouble(IntEnum):
    """The worst sorts first."""

    UNWRITTEN_LETTERS = 0
    NO_MEMBERS = 1
    STALLED = 2

    @property
    def label(self) -> str:
        return ("Letters cannot be written", "Jobs and no members", "Oldest job stalled")[self]

    @property
    def level(self) -> str:
        return ("bad", "warn", "warn")[self]

    @property
    def advice(self) -> str:
        return (
            "Jobs that failed are kept until their dead letters are written, and enough of them"
            " stop the queue. The log of the partition's leader has the cause and the remedy.",
            "Start a worker, or delete the queue if it is unused.",
            f"The same job has been the oldest for over {STALLED_S / 60:.0f} minutes. Look for a"
            " handler that hangs, a member that takes no jobs, or a transaction that stays open.",
        )[self]


class Standstill(NamedTuple):
    """Since when a partition's oldest job has been the same, and no fewer letters were due."""

    offset: int
    since: float
    archiving: int
    archiving_since: float


def standstill(
    before: Standstill | None, group: GroupOffsets, logs: Logs, partition: Partition, now: float
) -> Standstill | None:
    """What a new look at a partition makes of the last one."""
    if group.queue is None or (head := head_of(group, logs, partition)) is None:
        return None
    deliveries = group.queue.deliveries.get(partition)
    archiving = (deliveries.archiving if deliveries else None) or 0
    if before is None or before.offset != head.offset:
        return Standstill(head.offset, now, archiving, now)
    is_stuck = 0 < before.archiving <= archiving
    return before._replace(
        archiving=archiving, archiving_since=before.archiving_since if is_stuck else now
    )


def troubles(
    members: int,
    jobs: Mapping[Partition, Jobs],
    standstills: Mapping[Partition, Standstill],
    now: float,
) -> list[Trouble]:
    """The `standstills` must be as fresh as the `jobs`."""
    found = set()
    for partition, counts in jobs.items():
        if counts.known and not members:
            found.add(Trouble.NO_MEMBERS)
        if not counts.known or (still := standstills.get(partition)) is None:
            continue
        # A marker may have held the place before this job came.
        is_old = counts.oldest_age_s is None or counts.oldest_age_s >= STALLED_S
        if still.archiving and now - still.archiving_since >= LETTERS_STUCK_S:
            found.add(Trouble.UNWRITTEN_LETTERS)
        elif members and is_old and now - still.since >= STALLED_S:
            found.add(Trouble.STALLED)
    return sorted(found)
