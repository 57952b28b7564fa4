"""Each partition's log as it would be if nothing were ever removed.

It is taken down as leaders append and commit, so it owes nothing to compaction, retention or
recovery. What replicas store and what clients are shown is judged against it.
"""

import bisect
import collections
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from floodmark.partition.partition import Partition
from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import CONTROL, TRANSACTIONAL, BatchHeader, Record
from floodmark.protocol.records.markers import Marker, read_marker
from floodmark.protocol.schema import Buffer

Batch = tuple[BatchHeader, memoryview]


class Violation(AssertionError):
    pass


@dataclass(slots=True)
class Written:
    header: BatchHeader
    #: None of a marker's.
    records: list[Record]
    marker: Marker | None
    #: Whether a reader of committed data is to see it. None while its transaction is open.
    is_visible: bool | None


@dataclass
class History:
    name: str
    written: list[Written] = field(default_factory=list)
    end_offset: int = 0
    last_stable_offset: int = 0
    #: Each key's latest visible record below it.
    table: dict[bytes | None, Record] = field(default_factory=dict)
    #: A client has asked to delete the records below this.
    deleted_below: int = 0
    #: The batches below this are so old that their producers may have expired.
    expired_below: int = 0
    #: By producer id.
    open: dict[int, list[Written]] = field(default_factory=dict)
    last_batches: dict[int, Written] = field(default_factory=dict)
    last_markers: dict[int, Written] = field(default_factory=dict)
    _unstable: collections.deque[Written] = field(default_factory=collections.deque)
    _base_offsets: list[int] = field(default_factory=list)

    @property
    def remembered_from(self) -> int:
        """From here on, every replica must know each producer's last batch and marker."""
        return max(self.deleted_below, self.expired_below)

    def extend(self, batch: Buffer) -> tuple[Written, list[Written]]:
        """Take the next committed batch. For a marker, also return the batches that it ends."""
        header = batches.read_header(batch)
        producer_id, ended = header.producer_id, []
        if header.attributes & CONTROL:
            marker = read_marker(header, batch)
            written = self.last_markers[producer_id] = Written(header, [], marker, False)
            for earlier in (ended := self.open.pop(producer_id, [])):
                earlier.is_visible = marker.is_commit
            last = self.last_batches.get(producer_id)
            if last and last.header.producer_epoch < header.producer_epoch:
                del self.last_batches[producer_id]
        else:
            written = Written(header, list(batches.read_records(batch)), None, True)
            if header.attributes & TRANSACTIONAL:
                written.is_visible = None
                self.open.setdefault(producer_id, []).append(written)
            if header.base_sequence >= 0:
                self._check_sequence(header)
                self.last_batches[producer_id] = written
        self.written.append(written)
        self._base_offsets.append(header.base_offset)
        self.end_offset = header.end_offset
        self._unstable.append(written)
        while self._unstable and self._unstable[0].is_visible is not None:
            stable = self._unstable.popleft()
            self.last_stable_offset = stable.header.end_offset
            if stable.is_visible:
                self.table.update((record.key, record) for record in stable.records)
        return written, ended

    def between(self, offset: int, end_offset: int) -> list[Written]:
        if offset >= self.end_offset:
            return []
        first = max(bisect.bisect_right(self._base_offsets, offset) - 1, 0)
        return self.written[first : bisect.bisect_left(self._base_offsets, end_offset)]

    def original_of(self, header: BatchHeader) -> Written:
        found = self.between(header.base_offset, header.base_offset + 1)
        if not found or _identity(found[0].header) != _identity(header):
            raise Violation(f"{self.name}: no such batch was committed at {header.base_offset}")
        return found[0]

    def records_of(self, header: BatchHeader, batch: Buffer) -> list[Record]:
        """The records of a batch of data, which must be some of those that it was written with."""
        original = self.original_of(header)
        if header.crc == original.header.crc:
            return original.records
        records = list(batches.read_records(batch))
        if any(record not in original.records for record in records):
            raise Violation(f"{self.name}: the batch at offset {header.base_offset} has changed")
        return records

    def _check_sequence(self, header: BatchHeader) -> None:
        last = self.last_batches.get(header.producer_id)
        if last is None or last.header.base_offset < self.remembered_from:
            return
        if last.header.producer_epoch >= header.producer_epoch:
            expected = last.header.producer_epoch, last.header.base_sequence + len(last.records)
            if (header.producer_epoch, header.base_sequence) != expected:
                raise Violation(
                    f"{self.name}: the batch at offset {header.base_offset} is repeated or out of"
                    " order"
                )


class Witness:
    """Sits in a replica, and sees what it appends and commits as the leader."""

    def __init__(
        self,
        replica: Partition,
        appended: dict[tuple[int, int], bytes],
        on_append: Callable[[Partition], None],
        on_commit: Callable[[Partition], None],
    ) -> None:
        """`appended` is by leader epoch and offset, and shared by the partition's witnesses."""
        self._replica = replica
        self._on_commit = on_commit

        def note_append(header: BatchHeader, batch: bytearray) -> None:
            appended[header.leader_epoch, header.base_offset] = bytes(batch)
            on_append(replica)

        replica.on_append = note_append
        replica.consumers[self] = None
        on_commit(replica)

    def notify(self, *, urgent: bool) -> None:
        if self._replica.is_leader:
            self._on_commit(self._replica)


def without_aborted(found: Iterable[Batch], aborted: Iterable[tuple[int, int]]) -> Iterator[Batch]:
    """The batches of data that a client keeps, given producer ids and their first offsets."""
    waiting = sorted(aborted, key=lambda entry: -entry[1])
    skipped = set()
    for header, batch in found:
        while waiting and waiting[-1][1] < header.end_offset:
            skipped.add(waiting.pop()[0])
        if header.attributes & CONTROL:
            if not read_marker(header, batch).is_commit:
                skipped.discard(header.producer_id)
        elif not (header.attributes & TRANSACTIONAL and header.producer_id in skipped):
            yield header, batch


def _identity(header: BatchHeader) -> tuple[int, ...]:
    """What compaction never changes."""
    return (
        header.base_offset,
        header.end_offset,
        header.leader_epoch,
        header.producer_id,
        header.producer_epoch,
        header.base_sequence,
        header.attributes & (CONTROL | TRANSACTIONAL),
    )
