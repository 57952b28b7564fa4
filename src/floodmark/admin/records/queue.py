"""Reads a topic into an output, as a member of a queue.

A job is accepted only once it has arrived at the output. Each acquisition uses up one of a job's
deliveries, so no more are asked for than are about to be written.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from confluent_kafka import Message

from floodmark.admin import groups
from floodmark.admin.errors import BadInput, Failure, reported_as
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.retries import REQUEST_TIMEOUT_S
from floodmark.admin.records.output import Output
from floodmark.admin.wording import counted, label
from floodmark.client.errors import ClientError, ConfigError
from floodmark.client.logs import log
from floodmark.client.share.consumer import ShareConsumer
from floodmark.client.share.records import ShareRecord

_JOBS_PER_ROUND = 500
_POLL_S = 0.1
_ASK_AGAIN_S = 0.5
#: Longer than a dead member's lock and a job's last back-off, at their defaults.
_PATIENCE_S = 60
_FLUSH_TIMEOUT_S = 5


class _Notes(logging.Handler):
    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._note = note

    def emit(self, record: logging.LogRecord) -> None:
        self._note(record.getMessage())


@dataclass
class QueueReader:
    """Call `run`, then `commit`, then `close`, as for a `TopicReader`."""

    _connection: Connection
    _topic: str
    _group: str
    _until_end: bool
    #: Also the most that it reads.
    expected_records: int | None
    _output: Output
    _as_line: Callable[[Message], bytes]
    _is_cancelled: Callable[[], bool]

    def __post_init__(self) -> None:
        connection = self._connection
        partitions = connection.partitions(self._topic)
        self._ends = connection.end_offsets(partitions) if self._until_end else {}
        self._check_group()
        self._records = 0
        self._is_at_end = self._has_passed_an_end = False
        self._checked_at = self._came_at = time.monotonic()
        #: Jobs that have not arrived, and that the broker will drop for having had their last turn.
        self._at_stake: list[ShareRecord] = []
        own = {"bootstrap.servers": connection.bootstrap, "client.id": "floodmark"}
        with reported_as(BadInput, ConfigError):
            self._consumer = ShareConsumer(
                own | {**connection.settings}, self._group, [self._topic]
            )
        self._notes = _Notes(connection.note)
        log.addHandler(self._notes)

    @property
    def is_finite(self) -> bool:
        return self._until_end or self.expected_records is not None

    def run(self, show_progress: Callable[[int], None]) -> None:
        consumer = self._consumer
        with reported_as(Failure, ClientError):
            self._policy = consumer.make_safe(REQUEST_TIMEOUT_S)
            consumer.join()
            while not (self._is_done() or self._is_cancelled()):
                if self._output.is_abandoned():
                    raise BrokenPipeError
                most = 1 if self._output.is_one_by_one else _JOBS_PER_ROUND
                jobs = consumer.poll(min(most, self._left()), _POLL_S)
                self._write_out(jobs)
                if self._until_end and (self._has_passed_an_end or not jobs):
                    self._check_end()
                show_progress(self._records)
            # A fetch cannot be taken back, so what it still brings is written too.
            deadline = time.monotonic() + _FLUSH_TIMEOUT_S
            self._write_out(consumer.poll(0, 0))
            while consumer.is_fetching and time.monotonic() < deadline:
                self._write_out(consumer.poll(0, _POLL_S / 10))
        if self.is_finite and not self._is_done():
            raise Failure(f"Interrupted after {counted(self._records, 'record')}, before the end.")

    def commit(self) -> None:
        with reported_as(Failure, ClientError):
            is_settled = self._consumer.flush(_FLUSH_TIMEOUT_S)
        if not is_settled or self._consumer.lost_count:
            raise Failure(
                f"Some jobs were printed but not accepted, so '{self._group}' repeats them."
            )

    def close(self) -> None:
        try:
            with reported_as(Failure, ClientError):
                self._consumer.close()
        finally:
            log.removeHandler(self._notes)
        if self._at_stake:
            places = (f"{self._topic}:{j.partition.partition}:{j.offset}" for j in self._at_stake)
            raise Failure(
                f"Kafka drops these jobs, whose last delivery was not printed: {' '.join(places)}",
                "They are still in the topic. Read them with `floodmark consume --from OFFSET`.",
            )

    def _left(self) -> int:
        most = self.expected_records
        return _JOBS_PER_ROUND if most is None else most - self._records

    def _is_done(self) -> bool:
        return self._is_at_end or self._left() <= 0

    def _write_out(self, jobs: list[ShareRecord]) -> None:
        if not jobs:
            return
        output, policy = self._output, self._policy
        limit = math.inf if policy.keeps_letters else policy.delivery_limit
        self._at_stake += [job for job in jobs if job.delivery_count >= limit]
        for some in [[job] for job in jobs] if output.is_one_by_one else [jobs]:
            for job in some:
                output.add(self._as_line(job.message))
                if output.is_full:
                    output.flush()
                end = self._ends.get((self._topic, job.partition.partition), 0)
                self._has_passed_an_end |= job.offset >= end
            output.flush()
            if not output.wait_for_arrival(self._is_cancelled):
                return
            self._consumer.acknowledge(some)
            self._at_stake = [job for job in self._at_stake if job not in some]
            self._records += len(some)
        self._came_at = time.monotonic()

    def _check_group(self) -> None:
        """Says what the queue will never be given."""
        connection, name = self._connection, self._group
        if (group := groups.find_group(connection, name)) is not None:
            if group.offsets.queue is None:
                raise BadInput(f"'{name}' is a consumer group. Use --group, or another name.")
            lag = connection.logs([self._topic]).by_topic(group.offsets).get(self._topic)
            if lag and lag.deleted:
                jobs = counted(lag.deleted, "job was", "jobs were")
                connection.note(f"At least {jobs} deleted before the queue had finished them.")
        settings = group.settings if group else groups.visible_settings(connection, name)
        reset = groups.overrides_in(settings or {}).get(groups.QUEUE_START, "earliest")
        if reset != "earliest":
            connection.note(
                f"The queue has {groups.QUEUE_START}={reset}, so it skips older jobs in a partition"
                " that is new to it."
            )

    def _check_end(self) -> None:
        """The end is reached once no job below it waits. Other members may still hold some."""
        consumer, connection = self._consumer, self._connection
        if time.monotonic() < self._checked_at + _ASK_AGAIN_S or not consumer.flush(_POLL_S):
            return
        offsets = groups.offsets_of(connection, self._group)
        behind = list(self._ends)
        if offsets.queue is not None:
            offsets = offsets._replace(subscribed=[self._topic])
            counts = groups.count_jobs(connection, offsets, connection.logs([self._topic]))
            behind = [
                at
                for at, end in self._ends.items()
                if offsets.committed.get(at, 0) < end
                and (at not in counts or counts[at].waiting != 0)
            ]
        self._is_at_end, self._checked_at = not behind, time.monotonic()
        if behind and self._checked_at > self._came_at + _PATIENCE_S:
            raise Failure(
                f"{label(behind[0])} has unfinished jobs, but none came in {_PATIENCE_S} s.",
                "An open transaction may hold them back. See `floodmark groups describe`.",
            )
