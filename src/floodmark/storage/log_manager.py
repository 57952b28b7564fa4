"""A broker's data directory in use: its logs, and the operations on them. Kafka's `LogManager`.

An operation that changes files runs to its end even if its caller is cancelled. If one fails, or
any sync does, storage stops for good and tells the broker.
"""

import asyncio
import collections
import contextlib
import dataclasses
import json
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from floodmark.protocol.identifiers import PartitionId, id_to_text, new_id
from floodmark.runtime.disk import File, Filesystem
from floodmark.runtime.environment import Environment
from floodmark.runtime.tasks import TaskScope, paced
from floodmark.storage import bookmark, directory, layout, truncation
from floodmark.storage.bookmark import SavedBookmark
from floodmark.storage.compaction.cleanable import CompactionPolicy
from floodmark.storage.compaction.cleaner import LogCleaner
from floodmark.storage.directory import Identity
from floodmark.storage.journal import checkpoint
from floodmark.storage.journal.checkpointer import Checkpointer
from floodmark.storage.journal.flusher import LogFlusher
from floodmark.storage.journal.rounds import PAGE_BYTES, JournalMark
from floodmark.storage.log.journal_entry import EntryKind, JournalEntry
from floodmark.storage.log.log import LoadedLog, Log
from floodmark.storage.log.manifest import Catalog, LogManifest, creation_entry
from floodmark.storage.log.reader import LogReader
from floodmark.storage.recovery import startup
from floodmark.storage.space import SpaceReserve, Surplus

T = TypeVar("T")
#: By topic id.
TopicsSettings = Mapping[bytes, Mapping[str, str]]

_SPACE_CHECK_INTERVAL_S = 1.0
_TOPIC_SETTINGS_BYTES_MAX = 4096


class StorageOptions(NamedTuple):
    data_dir: str
    node_id: int
    journal_bytes: int
    checkpoint_interval_ms: int = 60_000
    #: From this many logs on, a checkpoint or a recovery syncs their filesystem and not each file.
    many_logs: int = 128


class _Recovered(NamedTuple):
    identity: Identity
    bookmark: SavedBookmark
    logs: dict[int, LoadedLog]


async def open_storage(
    environment: Environment,
    options: StorageOptions,
    on_failure: Callable[[BaseException], None],
    admit: Callable[[Identity], Awaitable[None]] | None = None,
) -> "LogManager":
    """Lock and recover the directory. `on_failure` is called if the disk later fails.

    `admit` is awaited between the two steps, and may raise to leave the data untouched.
    """
    disk, data_dir = environment.disk, options.data_dir
    fresh = Identity(options.node_id, id_to_text(new_id(environment.random.randbytes)))
    capacity = options.journal_bytes - options.journal_bytes % PAGE_BYTES
    mark = JournalMark(environment.random.getrandbits(63) | 1 << 63, capacity, 0)
    space = SpaceReserve(disk, data_dir)

    def recover() -> tuple[_Recovered, Catalog, File]:
        space.give_up()  # Recovery must be able to write, even on a disk that was full.
        upgraded = directory.upgrade_format(disk, data_dir, identity)
        saved = bookmark.prepare(disk, data_dir)
        if not saved.sequence:  # In format 1, only the checkpoint tells of a clean stop.
            last = checkpoint.read(disk, data_dir)
            saved = dataclasses.replace(saved, is_running=not (last and last.is_clean))
        now_ms = environment.clock.wall_ms()
        catalog, logs = startup.recover(disk, data_dir, now_ms, filesystem, options.many_logs)
        for manifest in catalog.manifests.values():
            manifest.note_new_epochs(saved.count)  # Those that only the log's files had.
        journal_file = startup.begin_journal(disk, data_dir, catalog, mark)
        space.check()
        return _Recovered(upgraded, saved, logs), catalog, journal_file

    worker = environment.workers("recovery", 1)
    with contextlib.ExitStack() as held:
        try:
            lock, identity = await worker.run(lambda: directory.claim(disk, data_dir, fresh))
            held.callback(lock.close)
            if filesystem := disk.open_filesystem(data_dir):
                held.callback(filesystem.close)
            if admit:
                space.give_up_if_needed()  # The embedded store is on this disk too.
                await admit(identity)
            found, catalog, journal_file = await worker.run(recover)
        finally:
            await worker.close()
        flusher = LogFlusher(environment, catalog, journal_file, mark, space, on_failure)
        return LogManager(environment, options, found, flusher, filesystem, held.pop_all())


class LogManager:
    def __init__(
        self,
        environment: Environment,
        options: StorageOptions,
        recovered: _Recovered,
        flusher: LogFlusher,
        filesystem: Filesystem | None,
        held: contextlib.ExitStack,
    ) -> None:
        self.data_dir = options.data_dir
        self.identity = recovered.identity
        self.bookmark = recovered.bookmark
        self.logs: dict[PartitionId, Log] = {}
        #: How many of them each topic id has, if any.
        self.log_counts: collections.Counter[bytes] = collections.Counter()
        self.reader = LogReader(environment, flusher.files)
        self._environment = environment
        self._disk = environment.disk
        self._flusher = flusher
        flusher.bookmark_count = self.bookmark.count
        self._held = held
        #: The logs' directories in lower case, since some filesystems ignore case.
        self._names: set[str] = set()
        self._creating = asyncio.Lock()
        self._bookmarking = asyncio.Lock()
        for number, loaded in recovered.logs.items():
            log = self._add_log(flusher.catalog.manifests[number], loaded)
            if log.damage:
                log.report_damage(log.damage)
            elif log.lacks_summary:
                flusher.note_dirty(log)
        interval_s, many_logs = options.checkpoint_interval_ms / 1000, options.many_logs
        self._checkpointer = Checkpointer(flusher, self.data_dir, interval_s, filesystem, many_logs)
        self._watch = TaskScope(flusher.fail)
        self._watch.spawn(self._keep_checking_space())

    async def create(
        self, wanted: Sequence[tuple[PartitionId, str]], settings: TopicsSettings | None = None
    ) -> None:
        """Add empty logs, each given by its id and topic name. They get files when written to.

        Their topics' settings are synced with them, so that no restore finds a log without.
        """
        async with self._creating:
            await self._operate(self._create(wanted, settings or {}))

    async def wait_for_creations(self) -> None:
        async with self._creating:
            pass

    async def delete(self, logs: Sequence[Log]) -> None:
        reason = "its topic was deleted or it has moved away"
        for log in logs:
            truncation.report_deletion(log, log.log_end_offset, reason)
            self._remove_log(log)
        await self._operate(self._delete(logs))

    async def set_aside(self, logs: Sequence[Log]) -> None:
        """Like `delete`, but their files are kept. Only for logs untouched since the start."""
        await self.checkpoint()  # Otherwise a later one could sync a directory that has moved.
        for log in logs:
            self._remove_log(log)
            await self._flusher.run(partial(directory.set_aside, self._disk, log.directory))
        await self._operate(self._delete(logs))

    async def copy_end_aside(self, log: Log, offset: int) -> bool:
        """Keep a copy of all that a truncation to `offset` removes. False if there is no room."""
        return await self._operate(truncation.copy_end_aside(self._flusher, log, offset))

    async def truncate_to(self, log: Log, offset: int) -> None:
        """End the log at `offset`, or before the batch that holds it. Damage beyond goes too."""
        log.freeze()
        await self._operate(truncation.truncate(self._flusher, log, log.generation, offset))

    async def truncate_fully_and_start_at(self, log: Log, offset: int) -> None:
        assert offset > log.log_end_offset, "a log would start again at offsets that it has used"
        log.freeze()
        await self._operate(truncation.truncate(self._flusher, log, log.generation, 0, offset))

    async def advance_log_start_offset(
        self, log: Log, offset: int, reason: str = "it was asked for"
    ) -> None:
        assert offset <= log.high_watermark, "the log start offset would pass the high watermark"
        await self._operate(truncation.advance_start(self._flusher, log, offset, reason))

    async def compact(self, log: Log, policy: CompactionPolicy, purge_limit: int) -> bool:
        """Run one pass, and return whether it reached its end. A log may have one at a time."""
        cleaner = LogCleaner(self._environment, self._flusher, self.reader, log, policy)
        return await cleaner.run(purge_limit)

    def note_in_sync(self, log: Log, bookmark_count: int, leader_epoch: int, revision: int) -> None:
        log.journal(EntryKind.IN_SYNC, bookmark_count, revision, max(leader_epoch, 0))

    def note_forked(self, log: Log) -> None:
        log.journal(EntryKind.FORKED)

    def note_topic_settings(self, log: Log, settings: Mapping[str, str]) -> None:
        self._flusher.add(_settings_entry(log.manifest.number, settings))

    def note_reported(self, logs: Sequence[Log]) -> None:
        """The cluster has been told that these logs may have lost data."""
        for log in logs:
            if not log.is_deleted:
                log.journal(EntryKind.REPORTED)

    def remember_high_watermark(self, log: Log) -> None:
        offset = min(log.high_watermark, log.durable_end_offset)
        if offset > log.manifest.high_watermark and not log.is_frozen:
            log.journal(EntryKind.HIGH_WATERMARK, offset)

    async def flush(self) -> None:
        """Wait until all that has been noted is durable."""
        await self._flusher.journal.flush()

    async def checkpoint(self) -> None:
        await self._operate(self._checkpointer.take(summarize_all=True))

    async def set_identity(self, identity: Identity) -> None:
        write = partial(directory.write_identity, self._disk, self.data_dir, identity)
        await self._flusher.run(write)
        self.identity = identity

    async def save_bookmark(self, saved: SavedBookmark) -> None:
        await self._operate(self._save_bookmark(saved))

    @property
    def is_full(self) -> bool:
        return self._flusher.space.is_full

    def surplus(self) -> Surplus:
        return self._flusher.space.surplus()

    async def forget_idle_indexes(self) -> None:
        """Free the indexes of the sealed segments that were not read since the last call."""
        async for log in paced(list(self.logs.values()), self._environment.clock):
            for segment in log.segments[:-1]:
                if not segment.index_in_use and segment.final_producers is None:
                    segment.index = None
                segment.index_in_use = False

    async def close(self) -> None:
        """Stop cleanly, unless the disk has failed. Nothing may be appended any more."""
        await self._watch.close()
        try:
            if self._flusher.failure is None:
                await self._flusher.tasks.drain()
                if self.bookmark.sequence:
                    await self._save_bookmark(dataclasses.replace(self.bookmark, is_running=False))
                await self._checkpointer.finish()
        finally:
            await self.abandon()

    async def abandon(self) -> None:
        """Let go of the directory as it is. The next start recovers it."""
        await self._watch.close()
        await self._checkpointer.tasks.close()
        await self._flusher.close()
        await self.reader.workers.close()
        self._held.close()

    async def _operate(self, operation: Coroutine[Any, Any, T]) -> T:
        return await asyncio.shield(self._flusher.tasks.spawn(operation))

    async def _save_bookmark(self, saved: SavedBookmark) -> None:
        async with self._bookmarking:
            saved = dataclasses.replace(saved, sequence=self.bookmark.sequence + 1)
            await self._flusher.run(lambda: bookmark.write(self._disk, self.data_dir, saved))
            self.bookmark, self._flusher.bookmark_count = saved, saved.count

    def _add_log(self, manifest: LogManifest, loaded: LoadedLog | None = None) -> Log:
        path = f"{self.data_dir}/{manifest.directory_name}"
        log = Log(manifest, path, loaded or LoadedLog.empty(path, 0), self._flusher)
        self.log_counts[manifest.partition_id.topic_id] += manifest.partition_id not in self.logs
        self.logs[manifest.partition_id] = self._flusher.logs[manifest.number] = log
        self._take_name(manifest.directory_name)
        return log

    def _take_name(self, name: str) -> None:
        self._names.add(name if name.islower() else name.lower())  # Spares a copy of most names.

    def _remove_log(self, log: Log) -> None:
        log.freeze()
        log.is_deleted = True
        # Its partition refers to it too, and a cycle of old objects is collected only rarely.
        log.on_stored = log.on_damage = lambda: None
        key = log.manifest.partition_id
        del self.logs[key]
        self.log_counts[key.topic_id] -= 1
        if not self.log_counts[key.topic_id]:
            del self.log_counts[key.topic_id]

    async def _create(
        self, wanted: Sequence[tuple[PartitionId, str]], settings: TopicsSettings
    ) -> None:
        def is_taken(name: str) -> bool:
            is_used = name.lower() in self._names or name.lower() in chosen
            return is_used or self._disk.exists(f"{self.data_dir}/{name}")

        catalog = self._flusher.catalog
        numbers = range(catalog.next_number, catalog.next_number + len(wanted))
        catalog.next_number = numbers.stop
        chosen: set[str] = set()
        for number, (partition_id, topic_name) in zip(numbers, wanted, strict=True):
            name = layout.directory_name(topic_name, partition_id, is_taken)
            chosen.add(name.lower())
            self._flusher.add(creation_entry(number, partition_id, topic_name, name))
            if partition_id.topic_id in settings:
                self._flusher.add(_settings_entry(number, settings[partition_id.topic_id]))
        await self.flush()
        for number in numbers:
            self._add_log(catalog.manifests[number])

    async def _delete(self, logs: Sequence[Log]) -> None:
        await truncation.delete(self._flusher, self.data_dir, logs)
        self._names -= {log.manifest.directory_name.lower() for log in logs}

    async def _keep_checking_space(self) -> None:
        while True:
            await asyncio.sleep(_SPACE_CHECK_INTERVAL_S)
            self._flusher.space.check()


def _settings_entry(number: int, settings: Mapping[str, str]) -> JournalEntry:
    payload = json.dumps(dict(settings)).encode()
    fits = len(payload) <= _TOPIC_SETTINGS_BYTES_MAX
    return JournalEntry(EntryKind.TOPIC_SETTINGS, number, payload=payload if fits else b"null")
