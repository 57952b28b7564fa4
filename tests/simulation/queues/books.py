"""A queue's settings, and what is known of each of its jobs and their deliveries."""

import collections
import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from floodmark.coordinator.group.share.state import (
    StateBatch,
)
from floodmark.protocol.records.batches import Record
from tests.simulation.history import History
from tests.simulation.tables import Place


class Rules(NamedTuple):
    """The group's settings."""

    lock_ms: int = 2000
    backoff_ms: int = 100
    delivery_limit: int = 5
    locks_max: int = 100

    def backoff_s(self, delivery_count: int) -> float:
        return self.backoff_ms / 1000 * 2 ** (delivery_count - 1)

    def settings(self) -> dict[str, str]:
        return {
            "group.share.record.lock.duration.ms": str(self.lock_ms),
            "group.share.min.record.lock.duration.ms": "1000",
            "group.share.redelivery.backoff.ms": str(self.backoff_ms),
            "group.share.delivery.count.limit": str(self.delivery_limit),
            "group.share.partition.max.record.locks": str(self.locks_max),
        }


class Verdict(enum.IntEnum):
    """Kafka's types of acknowledgement."""

    GAP = 0
    ACCEPT = 1
    RELEASE = 2
    REJECT = 3
    RENEW = 4


@dataclass(eq=False)
class Handout:
    """One delivery of a job, as its consumer has received it."""

    member: str
    place: Place
    offset: int
    count: int
    #: None if the response has no record at this offset.
    record: Record | None
    #: The broker that it came from, and the number of the member's session there.
    session: tuple[int, int]
    #: The member held it at least until then, so its back-off began no sooner.
    held_until_s: float
    received_s: float
    is_settled: bool = False

    def __str__(self) -> str:
        return f"delivery {self.count} of {self.place} at {self.offset}"


Acknowledgement = tuple[Handout, Verdict]


@dataclass
class _Job:
    #: The highest that a committed state has given it.
    count: int = 0
    handouts: dict[int, Handout] = field(default_factory=dict)
    #: Those that have been sent, and not refused.
    verdicts: collections.Counter[Verdict] = field(default_factory=collections.Counter)
    #: When a consumer was told that it is accepted.
    accepted_s: float | None = None
    has_letter: bool = False


@dataclass
class Book:
    """One partition, since an operator last reset it."""

    place: Place
    history: History
    opened_s: float
    #: As last committed.
    end_offset: int = 0
    unfinished: dict[int, StateBatch] = field(default_factory=dict)
    jobs: dict[int, _Job] = field(default_factory=lambda: collections.defaultdict(_Job))
    #: Since when every fetch has been answered with nothing.
    idle_since_s: float | None = None

    def is_finished(self, offset: int) -> bool:
        return offset < self.end_offset and offset not in self.unfinished

    def record_at(self, offset: int) -> Record | None:
        """None unless a reader of committed data is to see one there."""
        for written in self.history.between(offset, offset + 1):
            if written.is_visible and offset < self.history.last_stable_offset:
                return written.records[offset - written.header.base_offset]
        return None
