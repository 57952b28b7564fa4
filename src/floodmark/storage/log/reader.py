"""Reads from logs: from the page cache on the event loop, and from the disk on a thread.

Every batch is verified before it is served, and a log in which one fails goes out of service.
`read_cached` is the synchronous path that a fetch tries first.
"""

import contextlib
import errno
from collections.abc import Awaitable, Callable, Iterator
from typing import Final, NamedTuple, TypeVar

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import BatchHeader
from floodmark.protocol.schema import Buffer
from floodmark.runtime.disk import Disk
from floodmark.runtime.environment import Environment
from floodmark.storage.errors import Damage, DamageFound
from floodmark.storage.layout import file_name
from floodmark.storage.log.cursor import CHUNK_BYTES, BatchCursor, Read
from floodmark.storage.log.epochs import LeaderEpochCache
from floodmark.storage.log.log import Log
from floodmark.storage.log.open_files import OpenFiles
from floodmark.storage.log.segment import INDEX_INTERVAL_BYTES, Segment, SegmentIndex
from floodmark.storage.log.summary import read_index

T = TypeVar("T")
OnDamage = Callable[[Log, Damage], None]


_READ_THREADS: Final = 4
_EMPTY_BATCHES_MAX: Final = 256


class ReadRange:
    """What to read: whole batches from the one that holds `offset`, within one segment."""

    def __init__(
        self, offset: int, end_offset: int, bytes_max: int, at_least_one: bool = True
    ) -> None:
        self.offset = offset
        self.end_offset = end_offset
        self.bytes_max = bytes_max
        #: Take the first batch even if it is larger, or its reader would be stuck.
        self.at_least_one = at_least_one


class ReadResult:
    def __init__(self, records: Buffer, next_offset: int) -> None:
        self.records = records
        self.next_offset = next_offset


class TimestampAndOffset(NamedTuple):
    timestamp: int
    offset: int
    leader_epoch: int


class _NotCached(Exception):
    pass


class _Replaced(Exception):
    """Compaction has swapped the segment for another."""


class LogReader:
    def __init__(self, environment: Environment, files: OpenFiles) -> None:
        self._disk = environment.disk
        self._files = files
        self.workers = environment.workers("read", _READ_THREADS)

    def read_cached(self, log: Log, span: ReadRange) -> ReadResult | None:
        """None if the read would wait for the disk, or met an error that `read` will report."""
        if span.offset >= span.end_offset:
            return ReadResult(b"", span.offset)
        segment = log.segment_at(span.offset)
        if segment.index is None or segment.replaced:
            return None
        segment.index_in_use = True
        try:
            read = _CachedFile(self._files, segment).read
            return _SegmentView(read, segment, segment.index, segment.size, log.epochs).take(span)
        except (_NotCached, DamageFound, OSError):
            return None

    async def read(self, log: Log, span: ReadRange) -> ReadResult:
        return self.read_cached(log, span) or await _retry(self._read, log, span, Log.note_damage)

    async def verify(self, log: Log, span: ReadRange) -> ReadResult:
        """Like `read`, but damage is raised as `DamageFound`, and the log stays in service."""
        return self.read_cached(log, span) or await _retry(self._read, log, span, _raise)

    async def offset_for_timestamp(
        self, log: Log, timestamp: int, end_offset: int
    ) -> TimestampAndOffset | None:
        """The first record below `end_offset` whose time is at or after `timestamp`."""
        return await _retry(self._first_at, log, timestamp, end_offset)

    async def offset_of_max_timestamp(self, log: Log, end_offset: int) -> TimestampAndOffset | None:
        """The first record below `end_offset` that has the greatest timestamp."""
        return await _retry(self._newest, log, end_offset)

    async def _read(self, log: Log, span: ReadRange, on_damage: OnDamage) -> ReadResult:
        if span.offset < log.segments[0].base_offset:
            raise KafkaError(ErrorCode.OFFSET_OUT_OF_RANGE)
        segment = log.segment_at(span.offset)
        return await self._on_thread(log, segment, lambda view: view.take(span), on_damage)

    async def _first_at(
        self, log: Log, timestamp: int, end_offset: int
    ) -> TimestampAndOffset | None:
        offsets = range(log.log_start_offset, end_offset)
        for segment in _overlapping(log, offsets):
            if segment.max_timestamp < timestamp:
                continue
            if found := await self._on_thread(log, segment, lambda s: s.find(timestamp, offsets)):
                return found
        return None

    async def _newest(self, log: Log, end_offset: int) -> TimestampAndOffset | None:
        offsets = range(log.log_start_offset, end_offset)
        best: TimestampAndOffset | None = None
        for segment in sorted(_overlapping(log, offsets), key=lambda s: -s.max_timestamp):
            if best and segment.max_timestamp < best.timestamp:
                break
            found = await self._on_thread(log, segment, lambda s: s.newest(offsets))
            if found and (not best or _recency(found) > _recency(best)):
                best = found
        return best

    async def _on_thread(
        self,
        log: Log,
        segment: Segment,
        action: Callable[["_SegmentView"], T],
        on_damage: OnDamage = Log.note_damage,
    ) -> T:
        generation, size, known_index = log.generation, segment.size, segment.index
        epochs = log.epochs.copy()
        log.write_tail()

        def job() -> tuple[SegmentIndex, T]:
            with contextlib.closing(self._disk.open(segment.path)) as file:
                index = known_index or read_index(self._disk, segment)
                index = index or _build_index(file.read, segment, epochs)
                view = _SegmentView(file.read, segment, index, size, epochs)
                try:
                    return index, action(view)
                except DamageFound as found:
                    raise view.first_damage(found) from None

        problem: DamageFound | OSError | None = None
        try:
            if not segment.replaced:
                index, result = await self.workers.run(job)
                segment.index = segment.index or index  # An append may have begun its own.
                segment.index_in_use = True
        except (DamageFound, OSError) as error:
            problem = error
        if segment.replaced:
            await segment.replaced.wait()
        if generation != log.generation or log.is_frozen:
            raise KafkaError(ErrorCode.NOT_LEADER_OR_FOLLOWER)
        if segment.replaced:
            raise _Replaced
        if problem is None:
            return result
        if segment.end_offset <= log.log_start_offset:
            raise KafkaError(ErrorCode.OFFSET_OUT_OF_RANGE)  # Retention took the file meanwhile.
        if isinstance(problem, DamageFound):
            on_damage(log, problem.damage)
        elif problem.errno in (errno.EIO, errno.ENOENT):
            name, base_offset = file_name(segment.base_offset), segment.base_offset
            on_damage(log, Damage(base_offset, name, 0, problem.strerror or "unreadable"))
        raise KafkaError(ErrorCode.KAFKA_STORAGE_ERROR, "The broker cannot read this partition.")


def _raise(log: Log, damage: Damage) -> None:
    raise DamageFound(damage)


async def _retry(attempt: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """Try again for as long as compaction replaces the segments under it."""
    while True:
        with contextlib.suppress(_Replaced):
            return await attempt(*arguments)


def start_of_batch(disk: Disk, segment: Segment, offset: int) -> BatchCursor | Damage:
    """The offset and position of the batch that holds `offset`, or of damage before it. Blocks."""
    if not disk.exists(segment.path):
        return Damage(segment.base_offset, file_name(segment.base_offset), 0, "the file is missing")
    with contextlib.closing(disk.open(segment.path)) as file:
        view = _SegmentView(file.read, segment, segment.index or SegmentIndex(), segment.size, None)
        try:
            cursor = view.cursor_at(offset)
            if cursor.offset < offset:
                cursor.take(0, offset)  # Only the CRC proves the count of offsets.
        except DamageFound as found:
            return view.first_damage(found).damage
        return cursor


class _CachedFile:
    """Reads a segment's file and its tail as one, or raises `_NotCached`."""

    def __init__(self, files: OpenFiles, segment: Segment) -> None:
        self._files = files
        self._segment = segment

    def read(self, position: int, size: int) -> Buffer:
        tail = self._segment.tail
        if tail is not None and position >= tail.position:
            return tail.read(position, size)
        in_file = size if tail is None else min(size, tail.position - position)
        data = self._files.get(self._segment.path).read_cached(position, in_file)
        if data is None:
            raise _NotCached
        if tail is not None and in_file < size:
            return b"".join((data, tail.read(tail.position, size - in_file)))
        return data


class _SegmentView:
    """The first `size` bytes of a segment, and a way to read them."""

    def __init__(
        self,
        read: Read,
        segment: Segment,
        index: SegmentIndex,
        size: int,
        epochs: LeaderEpochCache | None,
    ) -> None:
        self.read = read
        self.segment = segment
        self.index = index
        self.size = size
        self.epochs = epochs

    def first_damage(self, suspected: DamageFound) -> DamageFound:
        """Scan from the start: a seek trusts the headers it passes, so it may find damage late."""
        cursor = BatchCursor(self.read, self.segment.base_offset, self.size, self.epochs)
        try:
            while cursor.take(CHUNK_BYTES):
                pass
        except DamageFound as found:
            return found
        return suspected

    def cursor_at(self, offset: int) -> BatchCursor:
        base_offset = self.segment.base_offset
        cursor = BatchCursor(self.read, base_offset, self.size, self.epochs)
        last_offset, position = self.index.before(offset - base_offset)
        cursor.seek(offset, base_offset + last_offset, position)
        return cursor

    def take(self, span: ReadRange) -> ReadResult:
        cursor = self.cursor_at(span.offset)
        stop = self.index.position_after(span.end_offset - self.segment.base_offset, self.size)
        bytes_max = min(span.bytes_max, stop - cursor.position)
        records = cursor.take(bytes_max, span.end_offset, at_least_one=span.at_least_one)
        # A reader that is given only batches without records would take them for the end.
        if span.at_least_one and records and not _has_records(records):
            parts = [records]
            while len(parts) < _EMPTY_BATCHES_MAX and (more := cursor.take(0, span.end_offset)):
                parts.append(more)
                if _has_records(more):
                    break
            records = memoryview(b"".join(parts))
        return ReadResult(records, cursor.offset if records else span.offset)

    def find(self, timestamp: int, offsets: range) -> TimestampAndOffset | None:
        floor = self.segment.base_offset + self.index.offset_before_time(timestamp)
        for header, batch in self.cursor_at(max(floor, offsets.start)).scan(offsets.stop):
            if header.max_timestamp >= timestamp:
                for stamp in _stamps(header, batch, offsets.start):
                    if stamp.timestamp >= timestamp:
                        return stamp
        return None

    def newest(self, offsets: range) -> TimestampAndOffset | None:
        base_offset = self.segment.base_offset
        floor = base_offset + self.index.offset_of_latest_below(offsets.stop - base_offset)
        best: TimestampAndOffset | None = None
        for header, batch in self.cursor_at(max(floor, offsets.start)).scan(offsets.stop):
            if header.max_timestamp > (best.timestamp if best else batches.NO_TIMESTAMP):
                stamps = [*_stamps(header, batch, offsets.start), *([best] if best else [])]
                best = max(stamps, key=_recency, default=None)
                if best and best.timestamp == self.segment.max_timestamp:
                    break
        return best


def _overlapping(log: Log, offsets: range) -> list[Segment]:
    start, end = offsets.start, offsets.stop
    return [s for s in log.segments if s.size and s.end_offset > start and s.base_offset < end]


def _has_records(records: Buffer) -> bool:
    position = 0
    while position < len(records):
        header = batches.read_header(records, position)
        if header.record_count and not header.attributes & batches.CONTROL:
            return True
        position += header.size
    return False


def _stamps(header: BatchHeader, batch: Buffer, start_offset: int) -> Iterator[TimestampAndOffset]:
    for record in batches.read_records(batch):
        if record.offset >= start_offset:
            yield TimestampAndOffset(record.timestamp, record.offset, header.leader_epoch)


def _recency(stamp: TimestampAndOffset) -> tuple[int, int]:
    return stamp.timestamp, -stamp.offset


def _build_index(read: Read, sealed: Segment, epochs: LeaderEpochCache) -> SegmentIndex:
    rebuilt = Segment(sealed.directory, sealed.base_offset)

    for header, _ in BatchCursor(read, sealed.base_offset, sealed.size, epochs).scan():
        rebuilt.add_batch(header, 0, INDEX_INTERVAL_BYTES)
    assert rebuilt.index is not None
    return rebuilt.index
