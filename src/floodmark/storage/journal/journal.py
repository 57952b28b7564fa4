"""Group commit. One thread writes and syncs a round, and the next takes whatever came meanwhile.

Entries are written and reported in the order in which they were added, and count only once their
round is synced. The positions in the ring keep this order, so no needed round is overwritten:

    needed_from <= synced_to <= begun_to <= needed_from + capacity

Rounds that may hold deleted records are zeroed, but only once a checkpoint has freed them.
"""

import asyncio
import collections
from collections.abc import Callable
from typing import Final

from floodmark.runtime.disk import File
from floodmark.runtime.environment import Environment, Workers
from floodmark.storage.journal import rounds
from floodmark.storage.journal.rounds import ENTRY_OVERHEAD_BYTES, ROUND_OVERHEAD_BYTES, JournalMark
from floodmark.storage.log.journal_entry import APPEND, EntryKind, JournalEntry

_ROUND_BYTES_MAX: Final = 8 << 20
_QUEUE_BYTES_MAX: Final = 32 << 20
#: Records that were journaled before an entry of these kinds may be gone from their log.
_REMOVALS: Final = frozenset(
    (EntryKind.TRUNCATE, EntryKind.START, EntryKind.DELETE, EntryKind.COMPACTING)
)


class Journal:
    def __init__(
        self,
        environment: Environment,
        file: File,
        mark: JournalMark,
        worker: Workers,
        on_synced: Callable[[list[JournalEntry]], None],
        on_filling: Callable[[], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._clock = environment.clock
        self._meters = environment.meters
        self._file = file
        self._salt = mark.salt
        self._capacity = mark.capacity
        self._worker = worker
        self._on_synced = on_synced
        self._on_filling = on_filling
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._round_bytes_max = min(_ROUND_BYTES_MAX, mark.capacity // 4)
        #: The ring holds the positions from `_needed_from` to `_synced_to`.
        self._needed_from = self._synced_to = mark.position
        #: The end of the round that is being written, or of the last one.
        self._begun_to = mark.position
        #: Deleted records may lie between these. At first that is all that earlier runs have left.
        self._erased_to, self._removed_to = mark.position - mark.capacity, mark.position
        self._erasing: asyncio.Future[None] | None = None
        self._queue: list[JournalEntry] = []
        self._queued_bytes = 0
        self._writing: list[JournalEntry] = []
        self.is_busy = False
        self._is_halted = False
        self._failure: BaseException | None = None
        self._synced_entries = 0
        self._waiters: collections.deque[tuple[int, asyncio.Future[None]]] = collections.deque()

    @property
    def mark(self) -> JournalMark:
        """The position up to which `on_synced` has seen every entry."""
        return JournalMark(self._salt, self._capacity, self._synced_to)

    @property
    def is_empty(self) -> bool:
        return self._needed_from == self._synced_to

    @property
    def is_filling(self) -> bool:
        """Whether half the ring or more waits for a checkpoint."""
        return self._synced_to - self._needed_from >= self._capacity // 2

    def has_room_for(self, size: int) -> bool:
        """Whether a payload may wait here. One that may not must be synced in its segment."""
        return size <= self._round_bytes_max and self._queued_bytes < _QUEUE_BYTES_MAX

    def add(self, entry: JournalEntry) -> None:
        self._queue.append(entry)
        self._queued_bytes += _size(entry)
        if not self.is_busy:
            # Not at once: the requests that this turn of the loop has yet to read can join in.
            self.is_busy = True
            self._loop.call_soon(self._begin_round)

    async def flush(self) -> None:
        """Wait until every entry added so far is synced. Raises if that will never be."""
        if self._failure is not None:
            raise self._failure
        if unsynced := len(self._writing) + len(self._queue):
            done = self._loop.create_future()
            self._waiters.append((self._synced_entries + unsynced, done))
            await done

    def release(self, mark: JournalMark) -> None:
        """A checkpoint has freed everything before `mark`."""
        assert self._needed_from <= mark.position, "a checkpoint is older than the one before it"
        assert mark.position <= self._synced_to, "a checkpoint frees rounds that are not synced"
        self._needed_from = mark.position
        if not self.is_busy:
            self._begin_round()

    async def erase(self, bytes_max: int) -> bool:
        """Zero the oldest freed rounds that may hold deleted records. False if there are none.

        The next round waits meanwhile, as it may be due to land on the same pages.
        """
        while self._erasing is not None:
            await asyncio.shield(self._erasing)
        # What lies further back has been overwritten already, so a busy ring needs no erasing.
        start = max(self._erased_to, self._begun_to - self._capacity)
        end = min(self._removed_to, self._needed_from, start + bytes_max)
        if start >= end or self._is_halted:
            return False
        self._erased_to = end
        self._erasing = self._worker.run(
            lambda: rounds.erase_ring(self._file, self._capacity, start, end - start)
        )
        self._erasing.add_done_callback(self._end_erasing)
        await asyncio.shield(self._erasing)
        return True

    def halt(self, failure: BaseException | None = None) -> None:
        """Write nothing more, and report nothing more as synced."""
        self._is_halted = True
        self._failure = self._failure or failure
        while self._failure is not None and self._waiters:
            _, done = self._waiters.popleft()
            if not done.cancelled():
                done.set_exception(self._failure)

    def _begin_round(self) -> None:
        count, size = len(self._queue), self._queued_bytes
        if size > self._round_bytes_max:
            count = size = 0
            while size < self._round_bytes_max // 2:
                size += _size(self._queue[count])
                count += 1
        room = self._capacity - (self._synced_to - self._needed_from)
        # A full ring pushes back: acknowledgements wait for the checkpoint that is under way.
        fits = size + ROUND_OVERHEAD_BYTES <= room
        self.is_busy = bool(count) and fits and not self._is_halted and self._erasing is None
        if self.is_busy:
            assert self._begun_to == self._synced_to, "a round began before the last was synced"
            self._writing, self._queue = self._queue[:count], self._queue[count:]
            self._queued_bytes -= size
            data = rounds.encode(self._salt, self._synced_to, self._writing)
            self._begun_to = self._synced_to + len(data)
            assert len(data) <= room, "a round would overwrite one that is still needed"
            if any(entry.kind != APPEND and entry.kind in _REMOVALS for entry in self._writing):
                self._removed_to = self._begun_to
            self._worker.run(lambda: self._write(data)).add_done_callback(self._end_round)

    def _write(self, data: bytes) -> tuple[int, float]:
        began = self._clock.monotonic()
        rounds.write_ring(self._file, self._capacity, self._synced_to, data)
        self._file.sync()
        return len(data), self._clock.monotonic() - began

    def _end_round(self, written: asyncio.Future[tuple[int, float]]) -> None:
        try:
            size, took_s = written.result()
            if self._is_halted:
                return
            entries, self._writing = self._writing, []
            self._synced_to += size
            assert self._synced_to == self._begun_to, "rounds were synced out of order"
            self._synced_entries += len(entries)
            if self.is_filling:
                self._on_filling()
            self._begin_round()  # First, so that the disk works while the replies go out.
            self._meters.journal_sync_seconds.observe(took_s)
            self._meters.round_bytes.observe(size)
            self._meters.round_entries.observe(len(entries))
            self._on_synced(entries)
        except Exception as error:
            self.halt(error)
            self._on_failure(error)
            return
        while self._waiters and self._waiters[0][0] <= self._synced_entries:
            _, done = self._waiters.popleft()
            if not done.cancelled():
                done.set_result(None)

    def _end_erasing(self, erased: asyncio.Future[None]) -> None:
        self._erasing = None
        if error := erased.exception():
            self.halt(error)
            self._on_failure(error)
        elif not self.is_busy:
            self._begin_round()


def _size(entry: JournalEntry) -> int:
    copies = 1 if entry.kind == APPEND else 2
    return ENTRY_OVERHEAD_BYTES + copies * len(entry.payload)
