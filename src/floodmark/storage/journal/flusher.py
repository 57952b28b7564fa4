"""Makes appends durable, by the cheaper of two ways, and runs storage's jobs on threads.

Small appends share the journal's rounds. A large one syncs its own segment, so that it is written
once, and then journals only the offset that it reached. Either way a log's durable offset moves
when a journal round is synced, and never passes what was journaled for it.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final, TypeVar

from floodmark.runtime.disk import File, is_out_of_space, is_shortage
from floodmark.runtime.environment import Environment
from floodmark.runtime.tasks import TaskScope
from floodmark.storage.journal.journal import Journal
from floodmark.storage.journal.log_sync import LogSync, locking_files
from floodmark.storage.journal.rounds import JournalMark
from floodmark.storage.log.journal_entry import EntryKind, JournalEntry
from floodmark.storage.log.log import Log
from floodmark.storage.log.manifest import Catalog
from floodmark.storage.log.open_files import OpenFiles
from floodmark.storage.log.tails import Tails
from floodmark.storage.space import SpaceReserve

logger = logging.getLogger(__name__)

T = TypeVar("T")

DIRECT_SYNC_BYTES: Final = 256 << 10

_BACKLOG_BYTES_MAX: Final = 1 << 20
_SYNC_THREADS: Final = 8
_RETRY_INTERVAL_S: Final = 0.5


@dataclass
class _DirectSync:
    """A log whose own files are being synced, and the small appends that came meanwhile."""

    again: bool = True
    backlog: list[tuple[int, JournalEntry]] = field(default_factory=list)
    backlog_bytes: int = 0


class LogFlusher:
    def __init__(
        self,
        environment: Environment,
        catalog: Catalog,
        journal_file: File,
        mark: JournalMark,
        space: SpaceReserve,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self.disk = environment.disk
        self.clock = environment.clock
        self._meters = environment.meters
        self._journal_file = journal_file
        self._on_failure = on_failure
        self._journal_worker = environment.workers("journal", 1)
        self._workers = environment.workers("sync", _SYNC_THREADS)
        self.catalog = catalog
        self.space = space
        self.files = OpenFiles(environment.disk)
        self.tails = Tails(environment.clock, self.files, space, self.fail)
        self.tasks = TaskScope(self.fail)
        self.checkpoint_wanted = asyncio.Event()
        self.has_rolled = False
        #: That of the saved bookmark. It is journaled with each new leader epoch of a log.
        self.bookmark_count = 0
        wake, worker = self.checkpoint_wanted.set, self._journal_worker
        self.journal = Journal(
            environment, journal_file, mark, worker, self._apply_round, wake, self.fail
        )
        self.logs: dict[int, Log] = {}
        self.failure: BaseException | None = None
        self.dirty: dict[Log, None] = {}
        self._direct: dict[Log, _DirectSync] = {}
        self._timers: dict[Log, asyncio.TimerHandle] = {}

    @property
    def is_syncing(self) -> bool:
        """Whether appends wait for a thread."""
        return self.journal.is_busy or bool(self._direct)

    def add(self, entry: JournalEntry) -> None:
        self.journal.add(entry)

    def flush_append(self, log: Log, base_offset: int, entry: JournalEntry) -> None:
        """Make the log durable up to the end of the append at `base_offset`."""
        size = len(entry.payload)
        is_small = size < DIRECT_SYNC_BYTES and self.journal.has_room_for(size)
        direct = self._direct.get(log) if self._direct else None
        if direct is None and is_small and log.journaled_to == base_offset:
            log.journaled_to = entry.offset
            self.add(entry)
        elif direct and is_small and direct.backlog_bytes < _BACKLOG_BYTES_MAX:
            direct.backlog.append((base_offset, entry))
            direct.backlog_bytes += size
        else:
            self._sync_directly(log)

    def flush_later(self, log: Log, delay_ms: int) -> None:
        if not delay_ms:
            self._sync_directly(log)
        elif log not in self._timers:
            loop = asyncio.get_running_loop()
            self._timers[log] = loop.call_later(delay_ms / 1000, self._flush_is_due, log)

    def note_dirty(self, log: Log) -> None:
        log.is_dirty = True
        self.dirty[log] = None

    def note_roll(self) -> None:
        self.has_rolled = True
        self.checkpoint_wanted.set()

    def note_error(self, error: OSError) -> None:
        if not is_shortage(error):
            self.fail(error)
        elif is_out_of_space(error):
            self.space.ran_out()

    def fail(self, error: BaseException) -> None:
        """Stop for good. After a failed sync, a later one could succeed and mean nothing."""
        self.journal.halt(error)
        if self.failure is None:
            self.failure = error
            self._on_failure(error)

    async def run(self, job: Callable[[], T]) -> T:
        """Run a job that changes files. It is tried again if it lacked space or descriptors."""
        while self.failure is None:
            try:
                return await self._workers.run(job)
            except OSError as error:
                self.note_error(error)
                if is_shortage(error):
                    logger.debug("Storage waits for room: %s", error)
                    await asyncio.sleep(_RETRY_INTERVAL_S)
        raise self.failure

    async def try_once(self, job: Callable[[], None]) -> bool:
        """Run a job that must not compete for space. False if it lacked space or descriptors."""
        try:
            await self._workers.run(job)
        except OSError as error:
            if not is_shortage(error):
                self.fail(error)
            return False
        return True

    async def sync(self, logs: Sequence[Log], summarize_from_bytes: int | None = None) -> None:
        """Sync the logs' own files, one sync of a log at a time: only one would see a failure."""
        async with locking_files(logs):
            planned = [LogSync(log, summarize_from_bytes) for log in logs]
            syncs = [sync for sync in planned if sync.is_needed and not sync.log.manifest.deleted]
            if syncs:
                for took_s in await self.run(lambda: self._run_syncs(syncs)):
                    self._meters.segment_sync_seconds.observe(took_s)
            for sync in syncs:
                self.complete(sync)

    def complete(self, sync: LogSync) -> None:
        """Account for a finished sync of a log's own files."""
        sync.finish()
        log = sync.log
        if sync.is_current and sync.end_offset > log.journaled_to:
            assert sync.end_offset <= log.log_end_offset, "a sync reached beyond the log's end"
            log.journaled_to = sync.end_offset
            log.journal(EntryKind.SYNCED, sync.end_offset)

    async def close(self) -> None:
        self.journal.halt()
        self.tails.close()
        for timer in self._timers.values():
            timer.cancel()
        await self.tasks.close()
        await self._journal_worker.close()
        await self._workers.close()
        self.files.close_all()
        self._journal_file.close()

    def _run_syncs(self, syncs: Sequence[LogSync]) -> list[float]:
        seconds = []
        for sync in syncs:
            began = self.clock.monotonic()
            sync.run(self.disk)
            seconds.append(self.clock.monotonic() - began)
        return seconds

    def _flush_is_due(self, log: Log) -> None:
        del self._timers[log]
        self._sync_directly(log)

    def _sync_directly(self, log: Log) -> None:
        direct = self._direct.get(log)
        if direct is None:
            direct = self._direct[log] = _DirectSync()
            self.tasks.spawn(self._keep_syncing(log, direct))
        direct.again = True

    async def _keep_syncing(self, log: Log, direct: _DirectSync) -> None:
        while direct.again:
            direct.again, direct.backlog, direct.backlog_bytes = False, [], 0
            generation = log.generation
            await self.sync([log])
            if direct.backlog and (generation != log.generation or log.is_frozen):
                direct.again = True
        del self._direct[log]
        # Without this way back to the journal, a busy log would sync its own files for ever.
        for base_offset, entry in direct.backlog:
            if entry.offset > log.journaled_to:
                self.flush_append(log, base_offset, entry)

    def _apply_round(self, entries: list[JournalEntry]) -> None:
        touched: dict[int, None] = {}
        for entry in entries:
            self.catalog.apply(entry)
            touched[entry.log_number] = None
        for number in touched:
            if (log := self.logs.get(number)) is not None:
                assert (
                    log.manifest.durable_offset <= log.journaled_to or log.is_frozen or log.damage
                ), "a log counts as durable beyond what it has written"
                log.on_stored()
