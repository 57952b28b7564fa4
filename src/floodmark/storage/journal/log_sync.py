"""One sync of a log's own files: planned on the event loop, run on a thread, then accounted for.

It covers exactly what the log held when it was planned. A summary is written only after the data
that it describes is synced.
"""

import contextlib
import posixpath
from collections.abc import AsyncIterator, Sequence

from floodmark.runtime.disk import Disk, is_shortage, sync_file
from floodmark.storage import layout
from floodmark.storage.log.log import Log
from floodmark.storage.log.segment import Segment
from floodmark.storage.log.summary import SummaryDraft
from floodmark.storage.space import require_inodes

#: As `summarize_from_bytes`: more than the open segment can hold.
SEALED_ONLY = 1 << 62


@contextlib.asynccontextmanager
async def locking_files(logs: Sequence[Log]) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as held:
        for log in sorted(logs, key=lambda log: log.manifest.number):
            await held.enter_async_context(log.file_lock)
        yield


class LogSync:
    """Its blocking steps need the log's `file_lock`.

    With `summarize_from_bytes`, it summarizes the sealed segments, and the last one too if
    that has grown by so much.
    """

    def __init__(self, log: Log, summarize_from_bytes: int | None) -> None:
        log.write_tail()
        self.log = log
        self.generation = log.generation
        self.end_offset = log.log_end_offset
        self._files_made = log.files_made
        self.has_new_files = log.files_made != log.files_synced
        self._unsynced: list[tuple[Segment, int]] = []
        self.drafts: list[SummaryDraft] = []
        self._summarized: list[Segment] = []
        last = log.segments[-1]
        for segment in reversed(log.segments):
            if segment.synced_size < segment.size:
                self._unsynced.append((segment, segment.size))
            elif segment is not last and summarize_from_bytes is None:
                break
            if summarize_from_bytes is not None and segment.final_producers is not None:
                self.drafts.append(SummaryDraft(segment, segment.final_producers, log.aborted))
        unsummarized = last.size - last.summarized_size
        if summarize_from_bytes is not None and unsummarized >= max(summarize_from_bytes, 1):
            self.drafts.insert(0, SummaryDraft(last, log.producers.encode(), log.aborted))
        self._sealed = last.base_offset
        self._epochs_text = log.epochs.to_text() if self.drafts or self.has_new_files else ""

    @property
    def is_needed(self) -> bool:
        return bool(self._unsynced or self.drafts)

    @property
    def unsummarized_bytes(self) -> int:
        return sum(draft.segment.size - draft.segment.summarized_size for draft in self.drafts)

    @property
    def is_current(self) -> bool:
        """Whether the log has been neither truncated nor deleted since."""
        return self.generation == self.log.generation and not self.log.is_frozen

    @property
    def is_overtaken(self) -> bool:
        """Whether a segment that it would summarize has since been removed, or has a summary."""
        return any(
            self.log.segment_at(draft.segment.base_offset) is not draft.segment or draft.is_outdated
            for draft in self.drafts
        )

    def run(self, disk: Disk) -> None:
        directory = self.log.directory
        for segment, _ in reversed(self._unsynced):
            sync_file(disk, segment.path)
        try:
            self.summarize(disk)
        except OSError as error:
            if not is_shortage(error):  # These files can be rebuilt, so they can wait for room.
                raise
        if self.has_new_files:
            disk.sync_directory(directory)
            disk.sync_directory(posixpath.dirname(directory))

    def write_metadata_files(self, disk: Disk, *, sync: bool = True) -> None:
        log, topic_id = self.log, self.log.manifest.partition_id.topic_id
        if self._epochs_text not in ("", log.saved_epochs):
            require_inodes(disk, posixpath.dirname(log.directory))
            layout.write_metadata_files(disk, log.directory, topic_id, self._epochs_text, sync=sync)
            log.saved_epochs = self._epochs_text

    def summarize(self, disk: Disk) -> None:
        self.write_metadata_files(disk)
        for draft in reversed(self.drafts):
            if not draft.segment.summarized_size:
                require_inodes(disk, self.log.directory)
            draft.save(disk)
            self._summarized.append(draft.segment)

    def finish(self) -> None:
        for segment, size in self._unsynced:
            segment.synced_size = max(segment.synced_size, size)
        self.log.files_synced = max(self.log.files_synced, self._files_made)
        self.finish_summaries()

    def finish_summaries(self) -> None:
        for segment in self._summarized:
            if segment.base_offset < self._sealed:
                segment.final_producers = None
