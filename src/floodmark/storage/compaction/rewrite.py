"""Writes what compaction keeps of some segments into one new one, and swaps it in.

The new segment covers exactly the offsets of the old ones, and its summary says what a replay of
its batches would. Readers of the old ones wait out the swap, and look again.
"""

import asyncio
import contextlib
from collections.abc import Callable

from floodmark.protocol.records.batches import CONTROL, BatchHeader
from floodmark.protocol.records.thinning import build_filler
from floodmark.protocol.schema import Buffer
from floodmark.runtime.disk import is_shortage, remove_if_present
from floodmark.storage.journal.flusher import LogFlusher
from floodmark.storage.layout import DRAFT_FILE, begin_swap, finish_swaps
from floodmark.storage.log.journal_entry import EntryKind
from floodmark.storage.log.log import Log
from floodmark.storage.log.producers import ProducerStateManager
from floodmark.storage.log.segment import RELATIVE_MAX, Segment
from floodmark.storage.log.summary import SummaryDraft
from floodmark.storage.log.transaction_index import TransactionIndex

_BUFFER_BYTES = 1 << 20
#: Syncing as it goes keeps the last sync short, which producers' syncs would queue behind.
_SYNC_EVERY_BYTES = 4 << 20


class Abandoned(Exception):
    """The log lost segments to another operation meanwhile, or the disk has no room for a copy."""


def check_unchanged(log: Log, generation: int, offset: int) -> None:
    """Raise unless the log is the one that the pass began on, and still has `offset`."""
    is_trimmed = offset < log.segments[0].base_offset
    if log.generation != generation or log.is_frozen or log.damage or is_trimmed:
        raise Abandoned


class Rewrite:
    def __init__(
        self, flusher: LogFlusher, log: Log, base: int, producers: ProducerStateManager, now_ms: int
    ) -> None:
        """`producers` is their state at the offset `base`, and is updated with each batch."""
        self._flusher = flusher
        self._disk = flusher.disk
        self._log = log
        self._generation = log.generation
        self._producers = producers
        self._now_ms = now_ms
        self._path = f"{log.directory}/{DRAFT_FILE}"
        self._segment = Segment(log.directory, base)
        self._aborted = TransactionIndex()
        self._buffer = bytearray()
        self.sources: list[Segment] = []
        #: The offset after the last tombstone or marker that is left out.
        self.purged_offset = 0
        self._has_records = False

    def may_merge(self, source: Segment, *, expires: bool) -> bool:
        if expires and self._has_records:
            return False  # Those records would take the age of the later segment.
        size, limit = self._segment.size, self._log.config.segment_bytes
        is_small = size <= limit // 8 or size + source.size <= limit
        span = source.end_offset - self._segment.base_offset
        # Half the limit, since a batch can grow when it is compressed again.
        return is_small and span <= RELATIVE_MAX and size + source.size <= RELATIVE_MAX // 2

    def has_open(self, producer_id: int) -> bool:
        return producer_id in self._producers.open

    def add(self, header: BatchHeader, batch: Buffer) -> None:
        self._fill_to(header.base_offset)
        self._put(header, batch)
        self._has_records |= bool(header.record_count and not header.attributes & CONTROL)
        if header.producer_id >= 0:
            self._producers.replay(header, batch, self._now_ms, self._aborted)
            self._producers.forget_committed_markers(header.end_offset)

    async def flush(self, *, is_final: bool = False) -> None:
        segment, data = self._segment, self._buffer
        if len(data) < _BUFFER_BYTES and not is_final:
            return
        self._buffer = bytearray()
        position = segment.size - len(data)
        if must_sync := is_final or segment.size - segment.synced_size >= _SYNC_EVERY_BYTES:
            segment.synced_size = segment.size

        def write() -> None:
            if not position:
                remove_if_present(self._disk, self._path)
            with contextlib.closing(self._disk.open(self._path, create=True)) as file:
                file.write(position, data)
                if must_sync:
                    file.sync()

        async with self._log.segments_lock:
            self._check()
            await self._attempt(write)

    async def finish(self) -> None:
        segment = self._segment
        self._fill_to(self.sources[-1].end_offset)
        assert segment.end_offset == self.sources[-1].end_offset, "compaction moved an offset"
        await self.flush(is_final=True)
        segment.first_appended_ms = self.sources[0].first_appended_ms
        segment.appended_ms = max(source.appended_ms for source in self.sources)
        self._producers.retain(self._log.producers)
        segment.seal(self._producers.encode())
        swap = self._flusher.tasks.spawn(self._swap())
        if not await asyncio.shield(swap):
            raise Abandoned

    async def discard(self) -> None:
        async with self._log.segments_lock:
            # A truncation or deletion removes the draft too, and must find each file it listed.
            if not self._log.is_frozen:
                await self._flusher.run(lambda: remove_if_present(self._disk, self._path))

    def _fill_to(self, offset: int) -> None:
        # One filler for each leader epoch, since a follower learns the epochs from the batches.
        while (start := self._segment.end_offset) < offset:
            epoch, epoch_end = self._log.epochs.span_at(start)
            self._put(*build_filler(start, min(offset, epoch_end), epoch))

    def _put(self, header: BatchHeader, batch: Buffer) -> None:
        self._buffer += batch
        self._segment.add_batch(header, self._now_ms, self._log.config.index_interval_bytes)

    def _check(self) -> None:
        check_unchanged(self._log, self._generation, self._segment.base_offset)

    async def _attempt(self, job: Callable[[], None]) -> None:
        if not await self._flusher.try_once(job):
            raise Abandoned

    async def _swap(self) -> bool:
        flusher, log, new = self._flusher, self._log, self._segment
        async with log.segments_lock:
            try:
                self._check()
                if self.purged_offset:
                    log.note_purged(self.purged_offset)
                    await flusher.journal.flush()
                span = new.base_offset, new.end_offset
                await self._attempt(lambda: begin_swap(self._disk, log.directory, *span))
            except Abandoned:
                return False
            async with log.file_lock:
                replaced = asyncio.Event()
                for source in self.sources:
                    source.replaced = replaced
                flusher.files.close_segments(self.sources)
                await flusher.run(lambda: finish_swaps(self._disk, log.directory))
                await flusher.run(self._summarize)
                first = log.segments.index(self.sources[0])
                log.segments[first : first + len(self.sources)] = [new]
                log.aborted.replace(*span, self._aborted.encode(*span))
                replaced.set()
                if merged := self.sources[-1].base_offset - new.base_offset:
                    log.journal(EntryKind.APPENDED_BY, new.appended_ms, new.base_offset, merged)
        flusher.space.check()
        return True

    def _summarize(self) -> None:
        segment = self._segment
        assert segment.final_producers is not None
        try:
            SummaryDraft(segment, segment.final_producers, self._aborted).save(self._disk)
            segment.final_producers = None
        except OSError as error:
            if not is_shortage(error):  # Else a later checkpoint saves it.
                raise
