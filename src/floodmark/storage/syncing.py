"""One sync of a log's own files: planned on the event loop, run on a thread, then accounted for."""

import posixpath

from floodmark.runtime.disk import Disk, is_shortage, sync_file
from floodmark.storage import layout
from floodmark.storage.log import Log
from floodmark.storage.segment import Segment
from floodmark.storage.summary import SummaryDraft


class LogSync:
    """Covers exactly what the log held when this was made. Make it while holding `file_lock`."""

    def __init__(self, log: Log, *, summarize_from_bytes: int | None) -> None:
        self.log = log
        self.generation = log.generation
        self.end_offset = log.end_offset
        self._files_made = log.files_made
        self._has_new_files = log.files_made != log.files_synced
        self._unsynced: list[tuple[Segment, int]] = []
        self._drafts: list[tuple[Segment, SummaryDraft]] = []
        self._summarized: list[Segment] = []
        last = log.segments[-1]
        for segment in reversed(log.segments):
            if segment.synced_size < segment.size:
                self._unsynced.append((segment, segment.size))
            elif segment is not last and summarize_from_bytes is None:
                break
            if summarize_from_bytes is not None and segment.final_producers is not None:
                draft = SummaryDraft(segment, segment.final_producers, log.aborted)
                self._drafts.append((segment, draft))
        unsummarized = last.size - last.summarized_size
        if summarize_from_bytes is not None and unsummarized >= max(summarize_from_bytes, 1):
            self._drafts.insert(0, (last, SummaryDraft(last, log.producers.encode(), log.aborted)))
        self._sealed = log.segments[-1].base_offset
        self._epochs_text = log.epochs.to_text() if self._drafts or self._has_new_files else ""

    @property
    def is_needed(self) -> bool:
        return bool(self._unsynced or self._drafts)

    def run(self, disk: Disk) -> None:
        directory = self.log.directory
        for segment, _ in reversed(self._unsynced):
            sync_file(disk, segment.path)
        try:
            if self._epochs_text:
                topic_id = self.log.record.partition_id.topic_id
                layout.describe(disk, directory, topic_id, self._epochs_text)
            for segment, draft in reversed(self._drafts):
                draft.save(disk)
                self._summarized.append(segment)
        except OSError as error:
            if not is_shortage(error):  # These files are only hints, so they can wait for room.
                raise
        if self._has_new_files:
            disk.sync_directory(directory)
            disk.sync_directory(posixpath.dirname(directory))

    def finish(self) -> None:
        for segment, size in self._unsynced:
            segment.synced_size = size
        for segment in self._summarized:
            if segment.base_offset < self._sealed:
                segment.final_producers = None
        self.log.files_synced = self._files_made
