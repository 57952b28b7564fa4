"""Removes a log's end, its beginning or all of it. The `LogManager` runs these operations.

Each removal is journaled first, and touches the files only once that entry is synced. So a start
after a crash finishes it, and never takes what is missing for corruption.
"""

import logging
from collections.abc import Sequence

from floodmark.runtime.disk import Disk, read_file, write_file
from floodmark.storage import directory, layout
from floodmark.storage.directory import FilePart
from floodmark.storage.errors import Damage
from floodmark.storage.journal.flusher import LogFlusher
from floodmark.storage.journal.log_sync import SEALED_ONLY
from floodmark.storage.log.journal_entry import EntryKind
from floodmark.storage.log.log import LoadedLog, Log
from floodmark.storage.log.reader import start_of_batch
from floodmark.storage.log.segment import Segment
from floodmark.storage.recovery.log_loader import LogLoader
from floodmark.storage.space import RESERVE_BYTES

logger = logging.getLogger(__name__)


async def truncate(
    flusher: LogFlusher, log: Log, generation: int, offset: int, start_at: int | None = None
) -> None:
    """Truncate a log that was frozen in `generation`. With `start_at`, it then goes on there."""
    async with log.segments_lock:
        # What stays must be in its own files, since no append is replayed across a truncation.
        await flusher.sync([log])
        await _remove_end(flusher, log, offset)
        if start_at is not None and not log.is_deleted:
            log.journal(EntryKind.START, start_at, start_at)
            await flusher.journal.flush()
            async with log.file_lock:
                log.load(LoadedLog.empty(log.directory, start_at))
    log.is_frozen = generation != log.generation or log.is_deleted


async def _remove_end(flusher: LogFlusher, log: Log, offset: int) -> None:
    async with log.file_lock:
        if not log.is_deleted:
            offset = await _batch_boundary(flusher, log, offset)
        if log.is_deleted:
            return
        log.journal(EntryKind.TRUNCATE, offset)
    await flusher.journal.flush()
    async with log.file_lock:
        if log.is_deleted:
            return
        flusher.files.close_segments(log.segments)
        arguments = flusher.disk, log.directory, log.manifest, flusher.clock.wall_ms()
        loaded = await flusher.run(lambda: LogLoader(*arguments).load())
        log.load(loaded._replace(damage=None))
        assert log.log_end_offset <= offset, "a truncation left the log too long"
        flusher.note_dirty(log)
        if loaded.damage:
            log.note_damage(loaded.damage)  # At once, because the log now ends early.
        else:
            # Until this is synced, recovery would truncate again, and remove later appends too.
            log.journal(EntryKind.TRUNCATED, log.log_end_offset)
    await flusher.journal.flush()


async def _batch_boundary(flusher: LogFlusher, log: Log, offset: int) -> int:
    """Recovery takes a log that ends below its truncation for a corrupt one, so round down now."""
    offset = min(offset, log.log_end_offset, log.damage.offset if log.damage else offset)
    segment = log.segment_at(offset)
    if not segment.base_offset < offset < segment.end_offset:
        return offset
    found = await flusher.run(lambda: start_of_batch(flusher.disk, segment, offset))
    if isinstance(found, Damage) and found.offset < offset and not log.is_deleted:
        log.note_damage(found)
    return min(found.offset, offset)


async def copy_end_aside(flusher: LogFlusher, log: Log, offset: int) -> bool:
    def copy() -> None:
        base_offset, position = segment.base_offset, 0
        if offset >= segment.end_offset:
            base_offset, position = segment.end_offset, segment.size
        elif offset > base_offset:
            found = start_of_batch(flusher.disk, segment, offset)
            base_offset, position = found.offset, found.position
        # The files may go on beyond the loaded segments, if the log is damaged.
        bases = layout.base_offsets(flusher.disk, log.directory)
        parts = [FilePart(base, 0, base) for base in bases if base > segment.base_offset]
        if segment.base_offset in bases:
            parts.insert(0, FilePart(segment.base_offset, position, base_offset))
        if place := directory.copy_aside(flusher.disk, log.directory, parts, RESERVE_BYTES):
            message = "%s leaves the restored history at offset %d. The rest is set aside in %s"
            logger.error(message, log, base_offset, place)

    async with log.segments_lock:
        if log.is_deleted:
            return True
        log.write_tail()
        offset = min(offset, log.damage.offset if log.damage else offset)
        segment = log.segment_at(max(offset, log.segments[0].base_offset))
        return await flusher.try_once(copy)


async def advance_start(flusher: LogFlusher, log: Log, offset: int, reason: str) -> None:
    """Move the log start offset, unless a truncation or the log's deletion comes first."""
    generation = log.generation
    async with log.segments_lock:
        if log.is_frozen or log.damage or generation != log.generation:
            return
        if offset == log.log_end_offset and log.segments[-1].size:
            log.roll()
        await flusher.sync([log], summarize_from_bytes=SEALED_ONLY)
        async with log.file_lock:
            if generation != log.generation or offset <= log.log_start_offset:
                return
            first = log.segment_at(offset)
            if expired := log.segments[: log.segments.index(first)]:
                await flusher.run(lambda: _keep_producer_state(flusher.disk, expired[-1]))
            if generation != log.generation:
                return
            report_deletion(log, offset, reason)
            log.journal(EntryKind.START, offset, first.base_offset)
        await flusher.journal.flush()
        await _remove_beginning(flusher, log)


async def _remove_beginning(flusher: LogFlusher, log: Log) -> None:
    async with log.file_lock:
        if log.is_frozen:
            return  # The truncation or the deletion removes these files too.
        start_offset, first = log.manifest.start_offset, log.manifest.first_segment
        assert start_offset >= log.log_start_offset, "the log start offset moved back"
        log.log_start_offset = start_offset
        flusher.files.close_segments([s for s in log.segments if s.base_offset < first])
        log.segments = [s for s in log.segments if s.base_offset >= first]
        log.epochs.truncate_from_start(first)
        log.aborted.replace(0, first)
        await flusher.run(lambda: layout.remove_segments_before(flusher.disk, log.directory, first))
    flusher.space.check()


def _keep_producer_state(disk: Disk, last_expired: Segment) -> None:
    """Sync the summary that will be the only record of the removed data's producers."""
    path = last_expired.path_of(layout.SUMMARY)
    # On a disk too full even for a summary, making room comes first.
    if summary := read_file(disk, path):
        # It is written again, because an earlier process may have seen its sync fail.
        write_file(disk, path, summary, sync=True)
        disk.sync_directory(last_expired.directory)


async def delete(flusher: LogFlusher, data_dir: str, logs: Sequence[Log]) -> None:
    for log in logs:
        log.journal(EntryKind.DELETE)
    await flusher.journal.flush()
    for log in logs:
        async with log.segments_lock, log.file_lock:
            flusher.files.close_segments(log.segments)

    def remove() -> None:
        for log in logs:
            layout.remove_log(flusher.disk, log.directory)
        flusher.disk.sync_directory(data_dir)

    await flusher.run(remove)
    for log in logs:
        log.journal(EntryKind.DELETED)
        del flusher.logs[log.manifest.number]
    flusher.space.check()


def report_deletion(log: Log, end_offset: int, reason: str) -> None:
    """Call it before journaling the deletion, so that no crash leaves one unreported."""
    if log.log_start_offset < end_offset:
        offsets = log.log_start_offset, end_offset - 1
        logger.info("%s: deleting offsets %d to %d, because %s", log, *offsets, reason)
