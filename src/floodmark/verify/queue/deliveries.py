"""What the members of a share group got, and what they answered: about 30 bytes for each delivery.

An acceptance is recorded before it is sent, so the record is true even if a thread never comes back
from librdkafka.
"""

import contextlib
import threading
from array import array
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from floodmark.verify.history import READS_MAX
from floodmark.verify.recorder import DISTINCT_ERRORS_MAX, Closed, Recorder


class Fate(IntEnum):
    ABANDONED = 0
    RELEASED = 1
    REJECTED = 2
    #: The acceptance was sent, and may or may not have taken effect.
    UNKNOWN = 3
    ACCEPTED = 4
    #: The cluster answered the acceptance by saying that the member did not hold the job.
    REFUSED = 5


class Delivery(NamedTuple):
    offset: int
    message: int
    #: As the cluster numbered it, from 1.
    attempt: int
    #: The fetch that brought it began no earlier than this.
    asked: int
    arrived: int
    fate: int
    #: When the fate became known.
    settled: int


class Deliveries:
    """Of one partition, in the order of their arrival.

    Moments are ticks of one counter for all members. Unlike a clock's, they cannot tie.
    """

    def __init__(self) -> None:
        self._columns = [array(code) for code in "qihIIBI"]
        *_, self._fates, self._settled = self._columns

    def __len__(self) -> int:
        return len(self._fates)

    def __iter__(self) -> Iterator[Delivery]:
        return map(Delivery._make, zip(*self._columns, strict=True))

    def __getitem__(self, index: int) -> Delivery:
        return Delivery._make(column[index] for column in self._columns)

    def add(self, offset: int, message: int, attempt: int, asked: int, arrived: int) -> int:
        """Returns its index. It counts as abandoned until it is settled."""
        delivery = Delivery(offset, message, attempt, asked, arrived, Fate.ABANDONED, arrived)
        for column, value in zip(self._columns, delivery, strict=True):
            column.append(value)
        return len(self) - 1

    def settle(self, index: int, fate: Fate, at: int) -> None:
        self._fates[index], self._settled[index] = fate, at


class DeliveryRecorder:
    """The one way from the members' threads into the deliveries. They outlast the load."""

    def __init__(self, load: Recorder, consumers: int) -> None:
        self.partitions = [Deliveries() for _ in load.history.partitions]
        self.by_consumer = [0] * consumers
        self.highest_offsets = [-1] * len(self.partitions)
        self.errors: Counter[str] = Counter()
        self._load = load
        self._ticks = 0
        self._lock = threading.Lock()
        self._closed = False

    @property
    def full(self) -> bool:
        return sum(self.by_consumer) >= READS_MAX

    def close(self) -> None:
        with self._lock:
            self._closed = True

    def now(self) -> int:
        with self._open() as now:
            return now

    def error(self, text: str) -> None:
        with self._open():
            if text in self.errors or len(self.errors) < DISTINCT_ERRORS_MAX:
                self.errors[text] += 1

    def delivered(
        self, consumer: int, partition: int, offset: int, message: int, attempt: int, asked: int
    ) -> int:
        self._load.count_read()
        with self._open() as now:
            self.by_consumer[consumer] += 1
            self.highest_offsets[partition] = max(self.highest_offsets[partition], offset)
            return self.partitions[partition].add(offset, message, attempt, asked, now)

    def settled(self, partition: int, index: int, fate: Fate) -> None:
        with self._open() as now:
            self.partitions[partition].settle(index, fate, now)

    @contextlib.contextmanager
    def _open(self) -> Iterator[int]:
        with self._lock:
            if self._closed:
                raise Closed
            self._ticks += 1
            yield self._ticks
