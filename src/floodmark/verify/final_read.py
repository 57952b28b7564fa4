"""Reads the whole topic once the load has ended.

The end that a broker reports can be too low: a new leader's high watermark lags, and an open
transaction holds readers back. So a last record is written to each partition, and only a read that
reaches it has passed all that went before.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Message, TopicPartition

from floodmark.client.producer.outcomes import error_text
from floodmark.verify.clients import END, Clients
from floodmark.verify.consuming import committed_offsets, partition_and_offset
from floodmark.verify.history import READS_MAX, CommitEvent
from floodmark.verify.recorder import Recorder

_POLL_S = 0.05
_BATCH = 2000
_WRITE_END_EVERY_S = 2
_FETCH_TIMEOUT_S = 5


class FinalRead:
    def __init__(self, clients: Clients, recorder: Recorder) -> None:
        self._clients = clients
        self._recorder = recorder
        self._partitions = recorder.history.partitions
        self._unfinished = set(range(len(self._partitions)))
        self._truncated: set[int] = set()
        self._last_offsets = [-1] * len(self._partitions)
        self._furthest = [-1] * len(self._partitions)
        self._progress_at = time.monotonic()
        self._count = 0
        self._trouble = ""
        self._writer = clients.end_writer()
        self._consumer = clients.consumer({"auto.offset.reset": "earliest"})

    def run(self, on_progress: Callable[[int], None]) -> str | None:
        """Returns why it did not finish, if it did not."""
        return self._read(on_progress) or self._check_starts()

    def close(self) -> None:
        self._writer.purge(in_queue=True, in_flight=True, blocking=False)
        self._writer.poll(0)
        # A close takes no time-out, and must not hold up the verdict.
        closing = threading.Thread(target=self._consumer.close, daemon=True)
        closing.start()
        closing.join(_FETCH_TIMEOUT_S)

    def _read(self, on_progress: Callable[[int], None]) -> str | None:
        name, timeout_s = self._clients.name, self._clients.plan.timeout_s
        self._consumer.assign([TopicPartition(name, p, OFFSET_BEGINNING) for p in self._unfinished])
        write_at = 0.0
        while self._unfinished:
            if time.monotonic() - self._progress_at > timeout_s:
                return f"It made no progress for {timeout_s:g} s. {self._trouble}".rstrip()
            if self._count > READS_MAX:
                return f"The topic has more than {READS_MAX:,} records."
            try:
                # Again and again, since the cluster may lose this record too.
                if time.monotonic() >= write_at and not len(self._writer):
                    write_at = time.monotonic() + _WRITE_END_EVERY_S
                    for partition in self._unfinished:
                        self._writer.produce(name, END, END, partition, on_delivery=self._written)
                self._writer.poll(0)
                for message in self._consumer.consume(_BATCH, _POLL_S):
                    self._take(message)
                self._restart_truncated_partitions()
            except KafkaException as error:
                self._trouble = f"Last error: {error_text(error.args[0])}"
                time.sleep(_POLL_S)
            on_progress(self._count)
        return None

    def fetch_positions(self) -> bool:
        """Says whether it got all. The group's coordinator may be the last thing to recover."""
        give_up_at = time.monotonic() + self._clients.plan.timeout_s
        while (left_s := give_up_at - time.monotonic()) > 0:
            stored = committed_offsets(self._consumer, self._clients, min(left_s, _FETCH_TIMEOUT_S))
            for partition, offset in stored.items():
                commits = self._partitions[partition].commits
                commits.add(CommitEvent.FETCHED, offset, self._recorder.timeline.end_s)
            if len(stored) == len(self._partitions):
                return True
            time.sleep(_POLL_S)
        return False

    def _written(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self._trouble = f"Its closing record was not acknowledged: {error_text(error)}"

    def _take(self, message: Message) -> None:
        if error := message.error():
            if error.code() != KafkaError._PARTITION_EOF:
                self._trouble = f"Last error: {error_text(error)}"
            return
        partition, offset = partition_and_offset(message)
        if partition not in self._unfinished or partition in self._truncated:
            return
        seen = self._partitions[partition]
        if offset <= self._last_offsets[partition]:
            self._truncated.add(partition)
            return
        self._last_offsets[partition] = offset
        if offset > self._furthest[partition]:
            self._furthest[partition], self._progress_at = offset, time.monotonic()
        key, value = message.key(), message.value()
        if key == value == END:
            seen.read_to_end, seen.closed_at = True, offset
            self._unfinished.remove(partition)
        else:
            self._count += 1
            seen.final.add(offset, self._clients.payloads.identify(partition, key, value))

    def _restart_truncated_partitions(self) -> None:
        """Where the log was truncated under the reader. What counts is one reading of one log."""
        for partition in list(self._truncated):
            self._consumer.seek(TopicPartition(self._clients.name, partition, OFFSET_BEGINNING))
            self._count -= len(self._partitions[partition].final)
            self._partitions[partition].final.clear()
            self._last_offsets[partition] = -1
            self._truncated.remove(partition)

    def _check_starts(self) -> str | None:
        """What retention has removed was not lost, and cannot be checked."""
        cause = None
        for partition, seen in enumerate(self._partitions):
            if next(iter(seen.final), (None,))[0] == 0:
                continue
            with contextlib.suppress(KafkaException):
                wanted = TopicPartition(self._clients.name, partition)
                start, _ = self._consumer.get_watermark_offsets(wanted, timeout=_FETCH_TIMEOUT_S)
                if start > 0:
                    seen.read_to_end = False
                    cause = "The start of the log was deleted. Give the topic a longer retention."
        return cause
