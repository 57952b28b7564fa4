"""The one way from the load's threads into the history. Once closed, it changes nothing more.

A send is recorded before it is made, and a commit before it is asked for. So the history is true
even if a thread never comes back from librdkafka.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from floodmark.verify.history import (
    MESSAGES_MAX,
    NO_TRANSACTION,
    READS_MAX,
    CommitEvent,
    History,
    Outcome,
)
from floodmark.verify.timeline import Mark, Timeline

DISTINCT_ERRORS_MAX = 50


class Closed(Exception):
    """Ends a thread that has outlived the load."""


class Send(NamedTuple):
    partition: int
    producer: int
    sequence: int
    at_s: float
    transaction: int


class Progress(NamedTuple):
    elapsed_s: float
    sent: int
    acknowledged: int
    read: int
    partitions_out: int
    latest_mark: str
    faults: int


class Recorder:
    def __init__(self, partitions: int, producers: int) -> None:
        self.history = History(partitions, producers)
        self.timeline = Timeline(partitions)
        self.errors: Counter[str] = Counter()
        self._sent = self._acknowledged = self._read = self._commit_events = 0
        self.acknowledged_by_producer = [0] * producers
        #: The partitions in which a message was acknowledged, and a commit of the group.
        self.acknowledged_in: set[int] = set()
        self._committed_in: set[int] = set()
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._closed = False

    def start_clock(self) -> None:
        self._started = time.monotonic()

    def now_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def full(self) -> bool:
        return self._sent >= MESSAGES_MAX or self._read + self._commit_events >= READS_MAX

    def uncommitted(self) -> set[int]:
        """The partitions that have messages, and no commit of the live consumer yet."""
        with self._lock:
            return self.acknowledged_in - self._committed_in

    def close(self) -> None:
        with self._open() as now_s:
            self.timeline.end(now_s)
            self._closed = True

    def progress(self) -> Progress:
        with self._lock:
            now_s, marks = self.now_s(), self.timeline.marks
            out = self.timeline.partitions_out(now_s)
            latest = marks[-1].text if marks else ""
            faults = sum(not mark.repair for mark in marks)
            return Progress(now_s, self._sent, self._acknowledged, self._read, out, latest, faults)

    def mark(self, text: str, repair: bool) -> None:
        with self._lock:
            self.timeline.marks.append(Mark(self.now_s(), text, repair))

    def error(self, text: str) -> None:
        with self._open():
            if text in self.errors or len(self.errors) < DISTINCT_ERRORS_MAX:
                self.errors[text] += 1

    def sending(self, partition: int, producer: int, transaction: int) -> Send:
        with self._open() as now_s:
            self._sent += 1
            self.timeline.waiting(partition, now_s)
            sequence = self.history.partitions[partition].sends[producer].add(now_s, transaction)
            return Send(partition, producer, sequence, now_s, transaction)

    def settled(self, send: Send, outcome: Outcome, offset: int) -> None:
        with self._open() as now_s:
            sends = self.history.partitions[send.partition].sends[send.producer]
            sends.settle(send.sequence, outcome, offset)
            if outcome is not Outcome.ACKNOWLEDGED:
                self.timeline.waiting(send.partition, send.at_s)
            elif send.transaction == NO_TRANSACTION:
                self._acknowledge(send, now_s)

    def begin_transaction(self) -> int:
        with self._open():
            return self.history.begin_transaction()

    def committing(self, transaction: int) -> None:
        with self._open():
            self.history.transactions[transaction] = Outcome.UNKNOWN

    def committed(self, transaction: int, sends: Iterable[Send]) -> None:
        with self._open() as now_s:
            self.history.transactions[transaction] = Outcome.ACKNOWLEDGED
            for send in sends:
                self._acknowledge(send, now_s)

    def aborted_on_purpose(self, sends: Iterable[Send]) -> None:
        with self._open() as now_s:
            for send in sends:
                self.timeline.answered(send.partition, send.at_s, now_s)

    def read(self, partition: int, offset: int, message: int) -> None:
        with self._open() as now_s:
            self._read += 1
            self.history.partitions[partition].live.add(offset, message)
            self.timeline.read(now_s)

    def count_read(self) -> None:
        """For a reader that keeps its own record, and may outlast the load."""
        with suppress(Closed), self._open() as now_s:
            self._read += 1
            self.timeline.read(now_s)

    def commit_event(self, partition: int, event: CommitEvent, offset: int) -> None:
        with self._open() as now_s:
            self._commit_events += 1
            if event is CommitEvent.ACKNOWLEDGED:
                self._committed_in.add(partition)
            self.history.partitions[partition].commits.add(event, offset, now_s)

    def _acknowledge(self, send: Send, now_s: float) -> None:
        self._acknowledged += 1
        self.acknowledged_in.add(send.partition)
        self.acknowledged_by_producer[send.producer] += 1
        self.timeline.acknowledged(send.partition, send.at_s, now_s)

    @contextmanager
    def _open(self) -> Iterator[float]:
        with self._lock:
            if self._closed:
                raise Closed
            yield self.now_s()
