"""One partition's log: its segments, its offsets, and appending to it. Kafka's `UnifiedLog`.

    log_start_offset <= last_stable_offset <= high_watermark <= log_end_offset
    durable_end_offset <= stored_end_offset <= log_end_offset

An append moves `log_end_offset` at once, and can be read from then on. It counts for replication
and acknowledgements only when `stored_end_offset` passes it, which `on_stored` announces. Only a
truncation moves the log's start, end or last stable offset back, and the log is frozen meanwhile.
"""

import asyncio
import bisect
import collections
import json
import logging
import operator
from collections.abc import Callable
from typing import Final, NamedTuple, Protocol

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.records.batches import CONTROL, BatchHeader
from floodmark.protocol.schema import Buffer
from floodmark.storage.errors import Damage
from floodmark.storage.log.epochs import LeaderEpochCache
from floodmark.storage.log.journal_entry import APPEND, EntryKind, JournalEntry
from floodmark.storage.log.manifest import LogManifest
from floodmark.storage.log.open_files import OpenFiles
from floodmark.storage.log.producers import ProducerStateManager
from floodmark.storage.log.segment import INDEX_INTERVAL_BYTES, RELATIVE_MAX, Segment
from floodmark.storage.log.tails import Tails
from floodmark.storage.log.transaction_index import TransactionIndex
from floodmark.storage.space import INODES_MIN, SpaceReserve, require_inodes

logger = logging.getLogger(__name__)

NEVER: Final = 2**63 - 1
#: A segment's time of append is journaled this far ahead, so that few appends need an entry for
#: it. This is also the most by which a crash can make a segment look younger.
APPEND_TIME_STEP_MS: Final = 10_000

_base_offset = operator.attrgetter("base_offset")


class LogConfig(NamedTuple):
    #: Whether an append is acknowledged only once it is synced. Otherwise the log is "relaxed".
    strict: bool = True
    segment_bytes: int = 1 << 30
    segment_ms: int = NEVER
    index_interval_bytes: int = INDEX_INTERVAL_BYTES
    flush_messages: int = NEVER
    flush_ms: int = NEVER


_DEFAULT_CONFIG: Final = LogConfig()


class LoadedLog(NamedTuple):
    """What was found in a log's directory."""

    #: Never empty. The last one's file exists unless it has no content.
    segments: list[Segment]
    producers: ProducerStateManager
    aborted: TransactionIndex
    epochs: LeaderEpochCache
    damage: Damage | None = None

    @classmethod
    def empty(cls, directory: str, offset: int) -> "LoadedLog":
        segments = [Segment(directory, offset)]
        return cls(segments, ProducerStateManager(offset), TransactionIndex(), LeaderEpochCache())


class Flusher(Protocol):
    """What a log needs of the `LogFlusher`, which makes its data durable."""

    files: OpenFiles
    tails: Tails
    space: SpaceReserve
    bookmark_count: int

    def add(self, entry: JournalEntry) -> None: ...

    def flush_append(self, log: "Log", base_offset: int, entry: JournalEntry) -> None: ...

    def flush_later(self, log: "Log", delay_ms: int) -> None: ...

    def note_dirty(self, log: "Log") -> None: ...

    def note_roll(self) -> None: ...

    def note_error(self, error: OSError) -> None: ...


class Log:
    def __init__(
        self, manifest: LogManifest, directory: str, loaded: LoadedLog, flusher: Flusher
    ) -> None:
        self.manifest = manifest
        self.directory = directory
        self.config = _DEFAULT_CONFIG
        #: The partition moves it. Checkpoints store it.
        self.high_watermark = manifest.high_watermark
        self.on_stored: Callable[[], None] = _ignore
        self.on_damage: Callable[[], None] = _ignore
        #: Rises with each truncation and the deletion. Work begun in an earlier one is discarded.
        self.generation = 0
        #: While the log is being truncated, and once it is deleted, it is neither read nor written.
        self.is_frozen = True
        self.is_deleted = False
        #: Made on first use, which for an idle log may be never.
        self._file_lock: asyncio.Lock | None = None
        self._segments_lock: asyncio.Lock | None = None
        #: Whether the next checkpoint has to sync or summarize it.
        self.is_dirty = False
        #: Counts the files made, and how many of them a sync of the directory has covered.
        self.files_made = self.files_synced = 0
        #: What this process last wrote to, or found in, `leader-epoch-checkpoint`.
        self.saved_epochs = ""
        self._flusher = flusher
        self._tails, self._space = flusher.tails, flusher.space
        self._has_journaled_relaxed = False
        self.load(loaded)
        self.is_frozen = False

    def __str__(self) -> str:
        return f"{self.manifest.topic_name}-{self.manifest.partition_id.partition}"

    def load(self, loaded: LoadedLog) -> None:
        """Take on what the files hold, at the start and after a truncation."""
        assert self.is_frozen, "a log in use was reloaded"
        manifest = self.manifest
        self.segments, self.producers, self.aborted, self.epochs, self.damage = loaded
        self.log_end_offset = end = self.segments[-1].end_offset
        self.log_start_offset = min(manifest.start_offset, end)
        self.high_watermark = min(max(self.high_watermark, self.log_start_offset), end)
        #: Journal entries that are queued or synced make the log durable up to here.
        self.journaled_to = self._flushed_to = end
        #: Under `relaxed`, the offset ranges that `flush.messages` holds back until synced.
        self._held: collections.deque[tuple[int, int]] | None = None
        self._stable_offset_seen = self.log_start_offset
        self._latent_damage: Damage | None = None
        # These three run ahead of the manifest, until their journal entries are synced.
        self.first_gap = manifest.first_gap
        self.purged_offset = manifest.purged_offset
        self._copied_thinned_offset = manifest.thinned_offset

    @property
    def file_lock(self) -> asyncio.Lock:
        """Held while another thread syncs or changes the log's files."""
        self._file_lock = self._file_lock or asyncio.Lock()
        return self._file_lock

    @property
    def segments_lock(self) -> asyncio.Lock:
        """Held by what removes or replaces segments, from its first journal entry to its last."""
        self._segments_lock = self._segments_lock or asyncio.Lock()
        return self._segments_lock

    @property
    def durable_end_offset(self) -> int:
        """How far the log is synced. A damaged log may end below what it had synced."""
        durable = self.manifest.durable_offset
        return durable if durable < self.log_end_offset else self.log_end_offset

    @property
    def stored_end_offset(self) -> int:
        """How far this replica has the log: synced under `strict`, appended under `relaxed`."""
        if self.config.strict or not self.manifest.relaxed:
            return self.durable_end_offset
        held = self._held
        while held and held[0][1] <= self.manifest.durable_offset:
            held.popleft()
        return held[0][0] if held else self.log_end_offset

    @property
    def last_stable_offset(self) -> int:
        """Readers of committed data stop here: at the first transaction that may yet abort."""
        offset = max(self.producers.last_stable_offset(self.high_watermark), self.log_start_offset)
        assert offset >= self._stable_offset_seen, "the last stable offset moved back"
        assert offset <= self.high_watermark, "the last stable offset passed the high watermark"
        self._stable_offset_seen = offset
        return offset

    @property
    def first_bad_offset(self) -> int | None:
        """The first damage or gap: from there on, another replica's copy would be better."""
        offsets = [self.damage.offset] if self.damage else []
        return min(offsets if self.first_gap is None else [*offsets, self.first_gap], default=None)

    @property
    def latent_damage(self) -> Damage | None:
        """Damage that only the scrubber has met, in a log that is still served."""
        damage = self._latent_damage
        return damage if damage and damage.offset >= self.segments[0].base_offset else None

    @property
    def thinned_offset(self) -> int:
        """Compaction, here or in the log that this one copied, relied on records up to here."""
        return max(self.manifest.rewritten_offset, self._copied_thinned_offset)

    @property
    def size_bytes(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def lacks_summary(self) -> bool:
        return any(s.summarized_size < s.size or s.final_producers for s in reversed(self.segments))

    def segment_at(self, offset: int) -> Segment:
        last = self.segments[-1]
        if offset >= last.base_offset:
            return last
        return self.segments[bisect.bisect_right(self.segments, offset, key=_base_offset) - 1]

    def first_epoch_after(self, bookmark_count: int) -> int | None:
        """The offset of the first leader epoch that came under a later bookmark, if any did."""
        earlier = {e for e, count in self.manifest.epoch_bookmarks if count <= bookmark_count}
        # Of a damaged log, each of the two can have epochs that the other lacks.
        entries = self.manifest.epochs.entries() + self.epochs.entries()
        return min([start for epoch, start in entries if epoch not in earlier], default=None)

    def is_whole_below(self, offset: int) -> bool:
        """Whether compaction has dropped nothing for a record or an abort from `offset` on."""
        aborts = self.aborted.overlapping(0, self.thinned_offset)
        return self.thinned_offset <= offset and all(a.marker_offset < offset for a in aborts)

    def append(
        self, data: Buffer, headers: list[BatchHeader], now_ms: int, appended_ms: int = 0
    ) -> None:
        """Write valid batches whose offsets begin at the log's end. On an error, none is written.

        If they are a follower's copy, `appended_ms` is when the leader appended them.
        """
        base_offset = self.log_end_offset
        assert not (self.is_frozen or self.damage), "a frozen or damaged log was appended to"
        assert headers[0].base_offset == base_offset, "an append does not begin at the log's end"
        assert self.log_start_offset <= self.high_watermark <= base_offset, (
            "the high watermark is outside the log"
        )
        config, flusher = self.config, self._flusher
        if self._space.is_full:
            raise KafkaError(ErrorCode.KAFKA_STORAGE_ERROR, "The broker's disk is full.")
        appended_ms = appended_ms or now_ms
        segment = self.segments[-1]
        if segment.size and self._must_roll(segment, len(data), headers[-1], appended_ms):
            segment = self.roll()
        position = segment.size
        # Under `strict` nothing counts before a sync, so the write can wait.
        if not (config.strict and position and self._tails.add(segment, data, now_ms)):
            self._write(segment, data)

        if appended_ms > segment.journaled_ms:
            segment.journaled_ms = appended_ms + APPEND_TIME_STEP_MS
            self.journal(EntryKind.APPENDED_BY, segment.journaled_ms, segment.base_offset)
        for header in headers:
            if header.leader_epoch != self.epochs.latest_epoch:
                self.epochs.assign(header.leader_epoch, header.base_offset)
                count = flusher.bookmark_count
                self.journal(EntryKind.EPOCH, header.base_offset, count, header.leader_epoch)
            segment.add_batch(header, appended_ms, config.index_interval_bytes)
            if header.attributes & CONTROL:
                end = segment.size - position
                self.producers.replay(header, data[end - header.size : end], now_ms, self.aborted)
                self.producers.forget_committed_markers(self.high_watermark)
            elif header.producer_id >= 0:
                self.producers.apply_data(header, now_ms)
        self.log_end_offset = end_offset = segment.end_offset
        if not self.is_dirty:
            flusher.note_dirty(self)
        if config.strict or self._must_flush(base_offset):
            number = self.manifest.number
            entry = JournalEntry(APPEND, number, end_offset, segment.base_offset, position, data)
            flusher.flush_append(self, base_offset, entry)

    def roll(self) -> Segment:
        """Seal the last segment. The new one gets its file with its first batch."""
        self.write_tail()
        self.segments[-1].seal(self.producers.encode())
        self.segments.append(segment := Segment(self.directory, self.log_end_offset))
        self._flusher.note_dirty(self)
        self._flusher.note_roll()
        return segment

    def configure(self, config: LogConfig) -> None:
        self.config = config
        if not config.strict:
            self.write_tail()  # A relaxed log counts on its appends to outlive the process.
        if config.strict and self.journaled_to < self.log_end_offset:
            self._flusher.flush_later(self, 0)

    def write_tail(self) -> None:
        """Put in its file what has been appended and is only in memory."""
        self._tails.write(self.segments[-1])

    def freeze(self) -> None:
        self.write_tail()
        self.generation += 1
        self.is_frozen = True

    def journal(
        self, kind: int, offset: int = 0, segment: int = 0, position: int = 0, payload: bytes = b""
    ) -> None:
        """Queue a change to the manifest. It takes effect when its round is synced."""
        number = self.manifest.number
        self._flusher.add(JournalEntry(kind, number, offset, segment, position, payload))

    def accept_gaps(self) -> None:
        """This replica leads, so what a repair or an unfinished copy left out is gone for all."""
        if self._copied_thinned_offset > self.log_end_offset:
            self.note_thinned(self.log_end_offset, max(self.epochs.latest_epoch, 0))
        if self.first_gap is not None:
            self.first_gap = None
            self.journal(EntryKind.GAPS_ACCEPTED)

    def note_purged(self, offset: int) -> None:
        if offset > self.purged_offset:
            self.purged_offset = offset
            self.journal(EntryKind.PURGED, offset)

    def note_thinned(self, offset: int, epoch: int) -> None:
        if offset != self._copied_thinned_offset:
            self._copied_thinned_offset = offset
            self.journal(EntryKind.THINNED, offset, position=epoch)

    def note_latent_damage(self, damage: Damage) -> None:
        self._latent_damage = self.latent_damage or damage

    def note_damage(self, damage: Damage) -> None:
        """Take the log out of service, until a truncation or a repair removes the damage."""
        if self.damage is None:
            self.damage = damage
            self.journal(EntryKind.DAMAGED, payload=json.dumps(damage).encode())
            self.report_damage(damage)

    def report_damage(self, damage: Damage) -> None:
        logger.error(
            "Partition %s is corrupt in %s. It is offline here until it is copied from another"
            " replica, or mended with `floodmark log repair`",
            self,
            damage.describe(self.directory),
        )
        self.on_damage()

    def _must_roll(self, segment: Segment, size: int, last: BatchHeader, time_ms: int) -> bool:
        return (
            segment.size + size > self.config.segment_bytes
            # In either direction, or a clock that was once far ahead would keep the segment open.
            or abs(time_ms - segment.first_appended_ms) > self.config.segment_ms
            or last.base_offset + last.last_offset_delta - segment.base_offset > RELATIVE_MAX
        )

    def _must_flush(self, base_offset: int) -> bool:
        """Apply `flush.messages` and `flush.ms` to an append to a relaxed log."""
        config = self.config
        if not self._has_journaled_relaxed:
            # No unsynced append counts before this entry is synced, so that recovery will know.
            self._has_journaled_relaxed = True
            self.journal(EntryKind.RELAXED)
        if self.log_end_offset - self._flushed_to >= config.flush_messages or not config.flush_ms:
            self._flushed_to = self.log_end_offset
            self._held = self._held or collections.deque()
            self._held.append((base_offset, self.log_end_offset))
            return True
        if config.flush_ms != NEVER:
            self._flusher.flush_later(self, config.flush_ms)
        return False

    def _write(self, segment: Segment, data: Buffer) -> None:
        flusher, files = self._flusher, self._flusher.files
        self.write_tail()
        file = None
        try:
            if not segment.size:
                require_inodes(files.disk, flusher.space.data_dir, INODES_MIN)
                self.files_made += 1
                files.disk.make_directory(self.directory)
            file = files.get(segment.path, create=not segment.size)
            file.write(segment.size, data)
        except OSError as error:
            flusher.note_error(error)
            try:
                if file is not None:
                    file.truncate(segment.size)
            except OSError as second:
                flusher.note_error(second)
            reason = f"The broker cannot write to its disk: {error.strerror}."
            raise KafkaError(ErrorCode.KAFKA_STORAGE_ERROR, reason) from None


def _ignore() -> None:
    pass
