"""Acquired records, and how they are taken from the batches of a ShareFetch. No I/O."""

import bisect
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from confluent_kafka import TIMESTAMP_CREATE_TIME, TIMESTAMP_LOG_APPEND_TIME, Message

from floodmark.client.errors import ClientError
from floodmark.protocol.errors import KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.share_fetch import AcquiredRecords
from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import BatchHeader, Record
from floodmark.protocol.schema import Buffer

#: The most that a batch may expand to, as for a worker of a consumer group.
RESPONSE_BYTES_MAX = 1_000_000_000
BATCHES_KEPT = 8


class AcknowledgeType(enum.IntEnum):
    GAP = 0
    ACCEPT = 1
    RELEASE = 2
    REJECT = 3
    RENEW = 4


@dataclass(eq=False, slots=True)
class ShareRecord:
    """A record that this member has acquired. Only the consumer changes it, but for `exception`."""

    partition: PartitionId
    offset: int
    message: Message
    size: int
    delivery_count: int
    #: Its lock is gone, so another member may have it. If it comes here again, this is undone.
    is_lost: bool = False
    #: Its class, message and trace, to go with a rejection. Floodmark puts them in the letter.
    exception: Sequence[bytes | None] = ()

    def is_same_as(self, other: "ShareRecord") -> bool:
        """A restored log may have another record at the same offset."""
        parts = Message.timestamp, Message.key, Message.value, Message.headers
        return all(part(self.message) == part(other.message) for part in parts)


class Unpacker:
    """A broker sends a whole batch for any record in it, so the last few are kept decoded."""

    def __init__(self) -> None:
        self._kept: dict[tuple[PartitionId, bytes], list[Record]] = {}

    def unpack(
        self,
        topic: str,
        partition: PartitionId,
        data: Buffer,
        acquired: Sequence[AcquiredRecords],
        fail: Callable[[ClientError], None],
    ) -> tuple[list[ShareRecord], list[range]]:
        """The acquired records, and the acquired offsets at which the log has no record.

        The offsets of a batch that cannot be read are neither, and `fail` is told.
        """
        whole = list(_whole_batches(data))
        # To call an offset a gap gives it up, so that is left to those that were seen to be empty.
        seen_to = whole[-1][0].end_offset if whole else 0
        found, gaps = [], []
        for run in acquired:
            at, end = run.first_offset, min(run.last_offset + 1, seen_to)
            first = bisect.bisect_right(whole, at, key=lambda each: each[0].end_offset)
            for header, batch in whole[first:]:
                if header.base_offset >= end:
                    break
                try:
                    records = self._decode(topic, partition, header, batch)
                except ClientError as error:
                    fail(error)
                    at = header.end_offset
                    continue
                low, high = (bisect.bisect_left(records, n, key=_offset_of) for n in (at, end))
                for record in records[low:high]:
                    gaps.append(range(at, record.offset))
                    at = record.offset + 1
                    found.append(_acquired(topic, partition, header, record, run.delivery_count))
            gaps.append(range(at, end))
        return found, [gap for gap in gaps if gap]

    def _decode(
        self, topic: str, partition: PartitionId, header: BatchHeader, batch: memoryview
    ) -> list[Record]:
        key = partition, header.pack()
        if (records := self._kept.pop(key, None)) is None:
            try:
                if batches.checksum(batch) != header.crc:
                    raise ValueError("its checksum is wrong")
                is_marker = header.attributes & batches.CONTROL
                records = [] if is_marker else list(batches.read_records(batch, RESPONSE_BYTES_MAX))
            except (IndexError, ValueError, KafkaError) as error:
                raise ClientError(
                    f"Cannot read the batch at offset {header.base_offset} of "
                    f"{topic}[{partition.partition}]: {str(error).rstrip('.')}."
                ) from None
        self._kept[key] = records
        if len(self._kept) > BATCHES_KEPT:
            del self._kept[next(iter(self._kept))]
        return records


def _offset_of(record: Record) -> int:
    return record.offset


def _whole_batches(data: Buffer) -> Iterator[tuple[BatchHeader, memoryview]]:
    """Apache Kafka may cut the last one short."""
    view = memoryview(data)
    while len(view) >= batches.HEADER_BYTES:
        header = batches.read_header(view)
        if not batches.HEADER_BYTES <= header.size <= len(view):
            return
        yield header, view[: header.size]
        view = view[header.size :]


def _acquired(
    topic: str, partition: PartitionId, header: BatchHeader, record: Record, delivery_count: int
) -> ShareRecord:
    is_appended = header.attributes & batches.LOG_APPEND_TIME
    kind = TIMESTAMP_LOG_APPEND_TIME if is_appended else TIMESTAMP_CREATE_TIME
    message = Message(
        topic=topic,
        partition=partition.partition,
        offset=record.offset,
        key=record.key,
        value=record.value,
        headers=[(_name(name), value) for name, value in record.headers] or None,
        timestamp=(kind, record.timestamp),
    )
    size = len(record.key or b"") + len(record.value or b"")
    size += sum(len(name) + len(value or b"") for name, value in record.headers)
    return ShareRecord(partition, record.offset, message, size, delivery_count)


def _name(name: bytes) -> str:
    """As `read_headers` gives it, so that a record has one fingerprint however it was read."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return "\ufffd"
