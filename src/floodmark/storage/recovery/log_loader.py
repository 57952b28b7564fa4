"""Loads one log from its directory, at a start and after a truncation. Kafka's `LogLoader`.

At or above the manifest's durable offset, a bad batch is a torn write, and the log is truncated
there. Below it, the log is corrupt, and its files are left as they are. Whatever is kept is synced,
except for the directory's own name. Everything here blocks.
"""

import contextlib
import itertools
import logging
import sys

from floodmark.protocol.records.batches import BatchHeader
from floodmark.runtime.disk import Disk, File
from floodmark.storage import layout
from floodmark.storage.errors import Damage, DamageFound
from floodmark.storage.layout import LOG, SUMMARY, file_name
from floodmark.storage.log.cursor import CHUNK_BYTES, BatchCursor
from floodmark.storage.log.log import LoadedLog
from floodmark.storage.log.manifest import LogManifest
from floodmark.storage.log.producers import ProducerStateManager
from floodmark.storage.log.segment import INDEX_INTERVAL_BYTES, Segment
from floodmark.storage.log.summary import read_index, read_summaries, read_summary
from floodmark.storage.log.transaction_index import TransactionIndex

logger = logging.getLogger(__name__)


class LogLoader:
    def __init__(self, disk: Disk, directory: str, manifest: LogManifest, now_ms: int) -> None:
        self._disk = disk
        self._directory = directory
        self._manifest = manifest
        self._now_ms = now_ms
        self._durable = manifest.durable_offset
        #: From this offset on, the page cache may hold what the disk does not.
        self._rewrite_from = self._durable
        self._limit = sys.maxsize if manifest.truncating_to is None else manifest.truncating_to
        self._files: list[tuple[int, str]] = []
        self._epochs = manifest.epochs.copy()
        self._epochs.truncate_from_end(self._durable)
        self._producers: ProducerStateManager | bytes = ProducerStateManager(manifest.first_segment)
        self._aborted = TransactionIndex()
        self._unsynced: list[Segment] = []
        self._stale_summaries: list[str] = []
        self._bad_batch: Damage | None = None
        self._reached_limit = False

    def load(self, *, clean: bool = False, sync: bool = True, rewrite: bool = False) -> LoadedLog:
        """Without `sync`, the caller must sync the filesystem before it relies on the log.

        With `rewrite`, even the scanned data below the durable offset is written again.
        """
        layout.finish_swaps(self._disk, self._directory)
        self._files = layout.list_files(self._disk, self._directory)
        if rewrite:
            self._rewrite_from = 0
        first = self._manifest.first_segment
        self._load_earlier_producers(first)
        loaded: list[Segment] = []
        bases = [base for base, extension in self._files if extension == LOG and base >= first]
        for base, next_base in itertools.pairwise([*bases, None]):
            if base != (loaded[-1].end_offset if loaded else first) or base > self._limit:
                break
            if loaded and loaded[-1].index is not None:
                loaded[-1].seal(self._encoded_producers())
            loaded.append(segment := self._load_segment(base, next_base))
            if self._reached_limit or (self._bad_batch and segment.end_offset not in bases):
                break
        # A compacted segment stays sealed, though the one after it may have no file yet.
        is_rewritten = bool(loaded and loaded[-1].size) and not self._bad_batch
        is_rewritten = is_rewritten and loaded[-1].end_offset <= self._manifest.rewritten_offset
        if is_rewritten and loaded[-1].index is not None:
            loaded[-1].seal(self._encoded_producers())
        if not loaded or loaded[-1].index is None or is_rewritten:
            loaded.append(Segment(self._directory, loaded[-1].end_offset if loaded else first))
        last = loaded[-1]

        damage = self._manifest.damage
        if last.end_offset < self._durable and not self._reached_limit:
            problem = f"the log ends here, but had been synced up to offset {self._durable}"
            name = file_name(last.base_offset)
            found = self._bad_batch or Damage(last.end_offset, name, last.size, problem)
            damage = min(found, damage or found)
        if damage is None:
            self._truncate_and_sync(last, clean, sync)
        if self._manifest.truncating_to is None:  # Else the catalog is in use, and knows them all.
            self._record_append_times(loaded)
        self._epochs.truncate_from_end(last.end_offset)
        return LoadedLog(loaded, self._decoded_producers(), self._aborted, self._epochs, damage)

    def _record_append_times(self, loaded: list[Segment]) -> None:
        """Add the times that the manifest lacks: of data from format 1, and of unsynced writes."""
        manifest, times = self._manifest, []
        for segment in loaded:
            if segment.size:
                known_ms = manifest.appended_by(segment.base_offset, segment.end_offset) or 0
                times.append([segment.base_offset, max(segment.appended_ms, known_ms)])
        # Beyond damage lie segments that were not loaded, and that a repair will keep.
        beyond = [pair for pair in manifest.append_times if pair[0] >= loaded[-1].end_offset]
        manifest.append_times = times + beyond or ()

    def _load_earlier_producers(self, first_segment: int) -> None:
        for path, summary in read_summaries(self._disk, self._directory, first_segment).items():
            if summary.end_offset == first_segment:
                self._producers = summary.producers
            elif summary.end_offset > first_segment:
                self._stale_summaries.append(path)

    def _load_segment(self, base_offset: int, next_base: int | None) -> Segment:
        self._bad_batch = None
        segment = Segment(self._directory, base_offset)
        with contextlib.closing(self._disk.open(segment.path)) as file:
            file_size = file.size()
            summary = read_summary(self._disk, segment.path_of(SUMMARY))
            if (
                summary
                and summary.base_offset == base_offset
                and summary.end_offset <= self._durable
                and summary.size <= file_size
            ):
                summary.restore(segment)
                is_sealed = next_base is not None and summary.size == file_size
                segment.index = None if is_sealed else read_index(self._disk, segment)
                if is_sealed or segment.index is not None:
                    self._producers = summary.producers
                    self._aborted.replace(base_offset, summary.end_offset, summary.aborted)
                else:
                    segment = Segment(self._directory, base_offset)
            elif (base_offset, SUMMARY) in self._files:
                self._stale_summaries.append(segment.path_of(SUMMARY))
            if segment.size < file_size:
                self._unsynced.append(segment)
                self._scan(file, file_size, segment, next_base or sys.maxsize)
        return segment

    def _scan(self, file: File, file_size: int, segment: Segment, next_base: int) -> None:
        cursor = BatchCursor(file.read, segment.base_offset, file_size, None)
        cursor.position, cursor.offset = segment.size, segment.end_offset
        producers = self._decoded_producers()

        appended_ms = self._manifest.appended_by(segment.base_offset, next_base) or self._now_ms
        try:
            # Beyond the next segment's base lies only what a refused append left behind.
            while cursor.position < file_size and cursor.offset < next_base:
                position = cursor.position
                headers: list[BatchHeader] = []
                data = cursor.take(CHUNK_BYTES, min(self._limit, next_base), headers=headers)
                if not data:
                    self._reached_limit = self._limit <= next_base
                    return
                if cursor.offset > self._rewrite_from:
                    # A failed sync leaves pages that look clean. Only a write makes them dirty.
                    file.write(position, data)
                for header in headers:
                    self._check_epoch(header, segment)
                    if header.producer_id >= 0:
                        batch = data[segment.size - position :]
                        producers.replay(header, batch, self._now_ms, self._aborted)
                    if header.base_offset >= self._durable:  # Its time may not have been synced.
                        appended_ms = max(appended_ms, self._now_ms)
                    segment.add_batch(header, appended_ms, INDEX_INTERVAL_BYTES)
                producers.forget_committed_markers(self._manifest.high_watermark)
        except DamageFound as found:
            self._bad_batch = found.damage

    def _check_epoch(self, header: BatchHeader, segment: Segment) -> None:
        epoch, offset = header.leader_epoch, header.base_offset
        expected = self._epochs.expected_epoch(epoch, offset, is_synced=offset < self._durable)
        if epoch != expected:
            name = file_name(segment.base_offset)
            problem = f"the leader epoch is {epoch}, not {expected}"
            raise DamageFound(Damage(offset, name, segment.size, problem))

    def _truncate_and_sync(self, last: Segment, clean: bool, sync: bool) -> None:
        """Remove what was not loaded, and sync the rest."""
        disk = self._disk
        if self._bad_batch and self._manifest.truncating_to is None:
            where = self._bad_batch.describe(self._directory)
            logger.warning("Cutting off a write that was never synced, from %s", where)
        unloaded = [
            f"{self._directory}/{file_name(base, extension)}"
            for base, extension in self._files
            if base > last.base_offset or (base == last.base_offset and not last.size)
        ]
        for path in dict.fromkeys((*self._stale_summaries, *reversed(unloaded))):
            disk.remove(path)
        # What looks complete may be the unsynced work of a recovery that died.
        for segment in self._unsynced if clean else dict.fromkeys((*self._unsynced, last)):
            if segment.size:
                with contextlib.closing(disk.open(segment.path)) as file:
                    file.truncate(segment.size)
                    if sync:
                        file.sync()
                segment.synced_size = segment.size
        first = self._manifest.first_segment
        if any(base < first and kind != SUMMARY for base, kind in self._files):
            layout.remove_segments_before(disk, self._directory, first)
        has_changed = self._unsynced or unloaded or self._stale_summaries
        if sync and (has_changed or (not clean and disk.exists(self._directory))):
            disk.sync_directory(self._directory)

    def _decoded_producers(self) -> ProducerStateManager:
        if isinstance(self._producers, bytes):
            self._producers = ProducerStateManager.decode(self._producers)
        return self._producers

    def _encoded_producers(self) -> bytes:
        producers = self._producers
        return producers if isinstance(producers, bytes) else producers.encode()
