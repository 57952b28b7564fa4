"""One ShareFetch: it waits for records, acquires them, and hands them out once that is committed.

Only batches with an acquired record are sent. Markers, aborted batches and the empty ones that
compaction leaves are passed over here, so no consumer has to acknowledge them. Kafka's counterpart
is `DelayedShareFetch`.
"""

import asyncio
import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from floodmark.coordinator.share.manager import SharePartitionManager
from floodmark.coordinator.share.sessions import CachedPartition, ShareSession
from floodmark.coordinator.share.share_partition import SharePartition
from floodmark.coordinator.share.window import Run, Window
from floodmark.partition.fetch.delayed_fetch import Reader
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import BatchHeader
from floodmark.runtime.tasks import Pacer
from floodmark.storage.log.log import Log
from floodmark.storage.log.reader import ReadRange, ReadResult

#: So much is read in one step, unless a batch is larger.
_READ_BYTES_MAX = 1 << 20


class FetchLimits(NamedTuple):
    wait_max_s: float
    bytes_min: int
    #: The first batch is sent even if it is larger.
    bytes_max: int
    records_max: int
    #: Whether `records_max` holds exactly. If not, the last batch is taken whole.
    is_exact: bool


@dataclass(slots=True)
class Delivery:
    """What a response has from one partition."""

    source: SharePartition
    acquired: list[Run] = field(default_factory=list)
    batches: list[memoryview] = field(default_factory=list)
    #: The first offset, end and delivery count of each run, as it was handed out.
    ranges: list[tuple[int, int, int]] = field(default_factory=list)

    def pieces(self, size: int) -> list[tuple[int, int, int]]:
        """The ranges, joined if alike. Given a size, one that has it ends with its batch."""
        joined: list[tuple[int, int, int]] = []
        for first, end, count in self.ranges:
            if joined and joined[-1][1:] == (first, count):
                first = joined.pop()[0]
            joined.append((first, end, count))
        if size <= 0:
            return joined
        pieces = []
        for first, end, count in joined:
            while end - first > size:
                index = bisect.bisect_left(self.batches, first + size, key=_start)
                if index == len(self.batches) or (start := _start(self.batches[index])) >= end:
                    break
                pieces.append((first, start, count))
                first = start
            pieces.append((first, end, count))
        return pieces


class DelayedShareFetch:
    def __init__(
        self,
        manager: SharePartitionManager,
        session: ShareSession,
        limits: FetchLimits,
        reader: Reader | None,
        check_rights: Callable[[PartitionId], None],
    ) -> None:
        self.deliveries: dict[PartitionId, Delivery] = {}
        self.refusals: dict[PartitionId, ErrorCode] = {}
        self._manager = manager
        self._session = session
        self._epoch = session.epoch
        self._limits = limits
        self._reader = reader
        self._check_rights = check_rights
        self._now = manager.replicas.clock.monotonic
        self._pacer = Pacer(manager.replicas.clock)
        self._records_left = limits.records_max
        self._bytes_max = limits.bytes_max
        self._size = 0
        #: Whether a partition has been refused that the session was fetching from.
        self._has_bad_news = False

    async def run(self) -> None:
        """Fill `deliveries` and `refusals`."""
        try:
            await self._wait_and_acquire()
            commits = [each.source.writer.committed() for each in self.deliveries.values()]
            errors = [await commit for commit in commits]
        except BaseException:
            for delivery in self.deliveries.values():
                delivery.source.take_back(delivery.acquired)
            raise
        finally:
            for partition_id in self.refusals:
                self._look_again(partition_id)
        for (partition_id, delivery), error in zip(
            list(self.deliveries.items()), errors, strict=True
        ):
            if error or delivery.source.refusal or self._is_abandoned():
                del self.deliveries[partition_id]
                delivery.source.take_back(delivery.acquired)
            else:
                delivery.source.hand_out(delivery.acquired)
                delivery.ranges = [(r.first, r.end, r.delivery_count) for r in delivery.acquired]
                self._session.served[partition_id] = None
                if delivery.acquired[0].is_suspect:
                    self._session.suspect_in = partition_id

    def _is_abandoned(self) -> bool:
        """Whether its consumer could not acknowledge what it is given, or has asked anew."""
        session = self._session
        has_hung_up = self._reader is not None and self._reader.is_ending
        return session.is_closed or session.epoch != self._epoch or has_hung_up

    async def _wait_and_acquire(self) -> None:
        session, reader = self._session, self._reader
        deadline = self._now() + self._limits.wait_max_s
        for partition in self._manager.read_index.doubted:
            self._look_again(partition.partition_id)
        while self._has_room() and not self._is_abandoned():
            if reader is not None:
                await reader.replies.wait_for_room(reader.number)
                self._bytes_max = min(self._limits.bytes_max, reader.replies.room)
            session.woken.clear()
            self._check_suspect()
            is_due = self._now() >= deadline
            if is_due or await self._may_be_enough():
                await self._serve_pending()
            if self.deliveries or self._has_bad_news or self._is_hopeless() or is_due:
                return
            if not await session.woken.wait(max(deadline - self._now(), 0)):
                deadline = 0.0

    def _check_suspect(self) -> None:
        session = self._session
        if session.suspect_in is not None:
            source = self._manager.find(session.group_id, session.suspect_in)
            window = source.window() if source else None
            if window is None or not window.has_suspect_with(session.key):
                session.suspect_in = None

    def _has_room(self) -> bool:
        return self._records_left > 0 and self._size < self._bytes_max

    def _is_hopeless(self) -> bool:
        """A member whose group has gone is kept waiting, or it would ask without pause."""
        is_all_refused = len(self.refusals) >= len(self._session.partitions)
        return is_all_refused and ErrorCode.GROUP_ID_NOT_FOUND not in self.refusals.values()

    async def _may_be_enough(self) -> bool:
        if self._limits.bytes_min <= 1:
            return True
        size = 0
        for cached in list(self._session.pending):
            if self._pacer.is_due():
                await self._pacer.rest()
            if cached not in self._session.pending:
                continue
            try:
                source = self._source(cached)
            except KafkaError:
                return True
            if (window := source.window()) and (wanted := self._wanted(window, 0)):
                log = source.partition.log
                size += _size_of(log, wanted[0], _end_offset(log, window))
        return size >= min(self._limits.bytes_min, self._bytes_max)

    async def _serve_pending(self) -> None:
        session = self._session
        for cached in list(session.pending):
            if self._pacer.is_due():
                await self._pacer.rest()
            if not self._has_room() or self._is_abandoned():
                return
            if cached not in session.pending:
                continue
            del session.pending[cached]
            if cached.partition_id in self.refusals:
                continue
            try:
                await self._acquire(cached, self._source(cached))
            except KafkaError as error:
                self._refuse(cached, error.code)
            except asyncio.CancelledError:
                self._look_again(cached.partition_id)
                raise
            if self.deliveries or session.suspect_in or self._is_abandoned():
                self._look_again(cached.partition_id)

    def _look_again(self, partition_id: PartitionId) -> None:
        """Leave it for the next fetch, and behind the others, so that it starves none of them."""
        if cached := self._session.partitions.get(partition_id):
            self._session.pending[cached] = None

    def _refuse(self, cached: CachedPartition, code: ErrorCode) -> None:
        if cached.partition_id not in self.deliveries:
            self._has_bad_news |= cached.source is not None and code != ErrorCode.GROUP_ID_NOT_FOUND
            self.refusals[cached.partition_id] = code
            cached.watch(None)

    def _source(self, cached: CachedPartition) -> SharePartition:
        """Raises unless the member may fetch from the partition here."""
        self._check_rights(cached.partition_id)
        source = cached.source
        if source is not None and source.refusal and not source.was_loaded:
            raise KafkaError(source.refusal)
        if source is None or source.refusal:
            source = self._manager.open(self._session.group_id, cached.partition_id)
            cached.watch(source)
        if source.partition in self._manager.read_index.doubted:
            raise KafkaError(ErrorCode.NOT_LEADER_OR_FOLLOWER)
        return source

    def _wanted(
        self, window: Window, offset: int, *, has_taken: bool = False
    ) -> tuple[int, int] | None:
        """`has_taken` is for records of a batch that has yet to be added to the response."""
        return window.next_available(
            offset,
            self._now(),
            in_company=has_taken or self._size > 0,
            takes_suspects=self._session.suspect_in is None,
        )

    async def _acquire(self, cached: CachedPartition, source: SharePartition) -> None:
        log, reader = source.partition.log, self._manager.replicas.storage.reader
        offset = 0
        while self._has_room() and (window := source.window()):
            end_offset = _end_offset(log, window)
            if (wanted := self._wanted(window, offset)) is None or wanted[0] >= end_offset:
                return
            first, end = wanted[0], min(wanted[1], wanted[0] + self._records_left)
            size = min(_size_of(log, first, end), self._bytes_max - self._size, _READ_BYTES_MAX)
            span = ReadRange(first, end_offset, size)
            try:
                found = await reader.read(log, span)
            except KafkaError as error:
                if error.code != ErrorCode.OFFSET_OUT_OF_RANGE:
                    raise
                continue  # Retention has overtaken it.
            if not found.records or source.window() is None or self._is_abandoned():
                return
            if first >= log.log_start_offset:  # Otherwise its aborts may have been forgotten.
                self._take(cached, source, window, first, found)
                offset = found.next_offset
            if self._pacer.is_due():
                await self._pacer.rest()

    def _take(
        self,
        cached: CachedPartition,
        source: SharePartition,
        window: Window,
        offset: int,
        found: ReadResult,
    ) -> None:
        """Acquire what can be acquired in the batches that were read from `offset`."""
        aborted: dict[int, list[range]] = {}
        if window.settings.share_isolation_level == "read_committed":
            for each in source.partition.log.aborted.overlapping(offset, found.next_offset):
                offsets = range(each.first_offset, each.marker_offset)
                aborted.setdefault(each.producer_id, []).append(offsets)
        delivery = self.deliveries.get(cached.partition_id) or Delivery(source)
        has_changed = False
        for header, batch in batches.split(found.records):
            if self._size and self._size + len(batch) > self._bytes_max:
                self._records_left = 0
            if self._records_left <= 0:
                break
            if not _is_void(header, aborted):
                if self._take_batch(delivery, window, header):
                    delivery.batches.append(batch)
                    self._size += len(batch)
                    has_changed = True
            elif header.base_offset <= window.end_offset:
                has_changed |= bool(window.skip(header.base_offset, header.end_offset))
        if has_changed:
            source.writer.note_change()
        if delivery.acquired:
            self.deliveries[cached.partition_id] = delivery
            cached.watch(source)
            if self._reader is not None:
                self._reader.hold_for_reply(self._size)

    def _take_batch(self, delivery: Delivery, window: Window, header: BatchHeader) -> bool:
        offset, batch_end, acquired = header.base_offset, header.end_offset, delivery.acquired
        while offset < batch_end and (self._records_left > 0 or not self._limits.is_exact):
            wanted = self._wanted(window, offset, has_taken=offset > header.base_offset)
            if wanted is None or wanted[0] >= batch_end:
                break
            first, offset = wanted[0], min(wanted[1], batch_end)
            if self._limits.is_exact:
                offset = min(offset, first + self._records_left)
            self._records_left -= offset - first
            if window.acquire(first, offset, self._session.key, acquired):
                self._records_left = 0
                break
        return offset > header.base_offset


def _start(batch: memoryview) -> int:
    return batches.read_header(batch).base_offset


def _end_offset(log: Log, window: Window) -> int:
    is_committed_only = window.settings.share_isolation_level == "read_committed"
    return log.last_stable_offset if is_committed_only else log.high_watermark


def _size_of(log: Log, first: int, end: int) -> int:
    """About how many bytes these offsets take. Beyond their first segment, that is not known."""
    if first >= end:
        return 0
    segment = log.segment_at(first)
    if (index := segment.index) is None:
        return segment.size
    _, start = index.before(first - segment.base_offset)
    return index.position_after(end - segment.base_offset, segment.size) - start


def _is_void(header: BatchHeader, aborted: dict[int, list[range]]) -> bool:
    """Whether the batch has nothing to deliver."""
    if not header.record_count or header.attributes & batches.CONTROL:
        return True
    if not header.attributes & batches.TRANSACTIONAL:
        return False
    return any(header.base_offset in offsets for offsets in aborted.get(header.producer_id, ()))
