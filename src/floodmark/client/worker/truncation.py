"""Notices that a partition's log has lost records that were read, and finds where they began.

Whenever a partition is resumed, its last sample is read again first. That is cheap, and proves
that the log is the same. Only if it fails does a consumer of its own go through the other samples.
"""

import itertools
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from floodmark.client.logs import librdkafka_log
from floodmark.client.records.message import read_headers
from floodmark.client.records.samples import Sample, Samples
from floodmark.client.worker.options import Options
from floodmark.client.worker.schedule import Partition
from floodmark.provenance.ids import ConsumerRecord

_TIMEOUT_S = 10
_READING = ("isolation.level", "check.crcs", "fetch.max.bytes", "receive.message.max.bytes")
_OUT_OF_RANGE = KafkaError(KafkaError.OFFSET_OUT_OF_RANGE).str()
READER_SETTINGS: dict[str, Any] = {
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "fetch.wait.max.ms": 10,
    "fetch.queue.backoff.ms": 10,
    "queued.min.messages": 2,
}

#: Go on; seek again, and then go on; pause, and compare all the samples.
Verdict = Literal["same", "again", "differs"]


class LogCheck:
    """One assignment's samples, and their comparison with what arrives. No I/O."""

    def __init__(self, samples: Samples, log_start: int) -> None:
        self.samples = samples
        self.is_confirmed = False
        self.is_being_compared = False
        self._log_start = log_start
        self._leader_epoch: int | None = None

    def where_to_seek(self, position: int, log_start: int) -> int:
        self._log_start = max(self._log_start, log_start)
        self.is_confirmed = False
        if self.samples.taken and self.samples.taken[-1].offset < self._log_start:
            self.samples = Samples(from_start=True)
        if self.samples.taken:
            return self.samples.taken[-1].offset
        # For a first sample: the record before, which a transaction's marker may follow.
        return min(position, max(position - 2, self._log_start))

    def judge(self, records: list[Any], position: int) -> Verdict:
        """Given the partition's next records, of which only the first two and the last count."""
        epoch, former = records[-1].leader_epoch(), self._leader_epoch
        if epoch is not None and (former is None or epoch > former):
            self._leader_epoch = epoch
            if former is not None:
                return "again"
        if not self.is_confirmed and self.samples.taken:
            last = self.samples.taken[-1]
            if not last.is_of(_record(records[0])):
                return "differs"
            if position <= last.offset:
                self.samples = self.samples.below(position)
                return "again"
            records = records[1:]
        self.is_confirmed = True
        if records:
            if records[0].offset() < self.samples.end:
                return "differs"
            self.samples = self.samples.plus(Sample.of(_record(records[-1])))
        return "same"

    def judge_end(self, offset: int) -> Verdict:
        """Given that no record is left to read below `offset`."""
        if not self.is_confirmed and self.samples.taken:
            return "differs"
        self.samples = self.samples.reaching(offset)
        return "same"


class Comparison(NamedTuple):
    samples: Samples
    """Those up to the last that the log still has."""
    is_truncated: bool
    is_certain: bool
    """False if a later sample is missing, which compaction may explain."""

    def last_common_offset(self, log_start: int) -> int | None:
        """Where to read again, in order to miss nothing. None if that is before all samples."""
        if self.samples.taken:
            return self.samples.end
        return log_start if self.samples.from_start else None

    def calls_for_going_back(self, keys_from: int | None) -> bool:
        """A mere doubt is enough where an SQL inbox has the keys, since nothing is done twice."""
        if self.is_truncated or self.is_certain or keys_from is None:
            return self.is_truncated
        return (common := self.last_common_offset(0)) is not None and common >= keys_from


def compare_with(
    reader: Consumer, name: Partition, samples: Samples, log: range, may_be_compacted: bool
) -> Comparison:
    """`reader` has `READER_SETTINGS`. Raises KafkaException if the leader does not answer."""
    is_truncated, is_certain = samples.end > log.stop, True
    for sample in reversed(samples.taken):
        if sample.offset < log.start:
            return Comparison(Samples(from_start=True), is_truncated, is_certain)
        records = _read(reader, name, sample.offset) if sample.offset in log else iter(())
        found = next(records, None)
        if found is not None and sample.is_of(found):
            if sample == samples.taken[-1] and sample.offset + 1 < samples.end:
                following = next(records, None)
                is_truncated |= following is not None and following.offset < samples.end
            return Comparison(samples.below(sample.offset + 1), is_truncated, is_certain)
        if may_be_compacted and (found is None or found.offset != sample.offset):
            is_certain = False
        else:
            is_truncated = True
    return Comparison(replace(samples, taken=(), end=0), is_truncated, is_certain)


def read_record(options: Options, name: Partition, offset: int) -> ConsumerRecord | None:
    """None if the log has no record at that offset."""
    with open_reader(options) as reader:
        found = next(_read(reader, name, offset), None)
    return found if found is not None and found.offset == offset else None


def read_offsets(options: Options, name: Partition, offsets: range) -> Generator[int, None, None]:
    """Those that have a committed record. Close it if it is not read to its end."""
    with open_reader(options) as reader:
        found = (record.offset for record in _read(reader, name, offsets.start))
        yield from itertools.takewhile(offsets.__contains__, found)


def open_reader(options: Options) -> closing[Consumer]:
    # It must find each record that the worker's own consumer found.
    own = {name: options.consumer[name] for name in _READING if name in options.consumer}
    own |= {"group.id": options.group, "logger": librdkafka_log}
    return closing(Consumer(options.connection_config() | READER_SETTINGS | own))


def _read(reader: Consumer, name: Partition, offset: int) -> Iterator[ConsumerRecord]:
    reader.assign([TopicPartition(*name, offset)])
    deadline = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline:
        if (consumed := reader.poll(0.1)) is None:
            continue
        if (error := consumed.error()) is None:
            yield _record(consumed)
            deadline = time.monotonic() + _TIMEOUT_S
        elif error.code() == KafkaError._PARTITION_EOF or _OUT_OF_RANGE in error.str():
            return
        elif error.code() != KafkaError.GROUP_AUTHORIZATION_FAILED:  # It joins no group.
            raise KafkaException(error)
    raise KafkaException(KafkaError(KafkaError._TIMED_OUT))


def _record(consumed: Any) -> ConsumerRecord:
    return ConsumerRecord.of(consumed, read_headers(consumed))
