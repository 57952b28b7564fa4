"""What is durably known about each log besides its batches, and the journal entries that change it.

A `LogManifest` holds what Kafka spreads over its checkpoint files, and the `Catalog` holds every
log's. While the broker runs, an entry is applied only once it is synced, by the same `apply` that
replays it in recovery. The manifest's field names are the keys of the checkpoint file.

No field's value is changed in place, so manifests can share them, and a shallow copy stays true.
"""

import bisect
import functools
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from floodmark.protocol.identifiers import PartitionId, id_from_text, id_to_text
from floodmark.storage.errors import Damage
from floodmark.storage.log.epochs import NO_EPOCH, LeaderEpochCache
from floodmark.storage.log.journal_entry import APPEND, EntryKind, JournalEntry

_NO_EPOCHS = LeaderEpochCache()
#: The partitions of a topic come one after the other, and get the same objects from these.
_shared_topic_id = functools.lru_cache(maxsize=256)(id_from_text)
_shared_settings = functools.lru_cache(maxsize=256)(json.loads)


@dataclass(slots=True)
class LogManifest:
    #: Stands for this log in the journal. Never used again.
    number: int
    partition_id: PartitionId
    topic_name: str
    directory_name: str
    start_offset: int = 0
    first_segment: int = 0
    #: Data below this offset is synced, so anything wrong there is corruption, not a torn write.
    durable_offset: int = 0
    #: A floor for reads after a restart. Never a place to truncate.
    high_watermark: int = 0
    epochs: LeaderEpochCache = _NO_EPOCHS
    truncating_to: int | None = None
    deleted: bool = False
    relaxed: bool = False
    #: The log may have lost acknowledged data, and the cluster has yet to be told.
    suspect: bool = False
    damage: Damage | None = None
    #: These five are for a restore of the metadata store, which may have lost what they tell.
    in_sync_at: int = 0
    in_sync_epoch: int = 0
    in_sync_revision: int = 0
    topic_settings: dict[str, str] | None = None
    #: Pairs of a leader epoch and the count of the bookmark under which it came into this log.
    epoch_bookmarks: Sequence[list[int]] = ()
    #: It has not been in sync since it was used under a rolled-back store. What that history
    #: acknowledged may be nowhere else, so nothing is cut off without a copy.
    is_forked: bool = False
    #: The first offset that a repair gave up. Another replica may still have it.
    first_gap: int | None = None
    #: Compaction has dropped records in favour of later ones, which lie below this offset.
    rewritten_offset: int = 0
    #: Where the next compaction begins to collect keys.
    compacted_offset: int = 0
    #: Below this, tombstones and markers may be gone.
    purged_offset: int = 0
    #: Pairs of an offset and a time. The tombstones below the offset had been compacted by then.
    horizons: Sequence[list[int]] = ()
    #: The `rewritten_offset` of the log that this one was copied from.
    thinned_offset: int = 0
    #: The leader epoch of the record before that offset, which this log may have yet to copy.
    thinned_epoch: int = 0
    #: Pairs of a segment's base offset and a time after which nothing was appended to it. They
    #: outlast its summary, so that no scan makes it younger.
    append_times: Sequence[list[int]] = ()

    def to_json(self) -> dict[str, Any]:
        """Fields that have their default are left out."""
        content = {
            name: value for name, default in _DEFAULTS if (value := getattr(self, name)) != default
        }
        topic_id, partition = self.partition_id
        content["partition_id"] = id_to_text(topic_id), partition
        if "epochs" in content:
            content["epochs"] = self.epochs.entries()
        return content

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "LogManifest":
        topic_id, partition = content["partition_id"]
        content["partition_id"] = PartitionId(_shared_topic_id(topic_id), partition)
        content["topic_name"] = sys.intern(content["topic_name"])
        if epochs := content.pop("epochs", None):
            content["epochs"] = LeaderEpochCache(epochs)
        if damage := content.get("damage"):
            content["damage"] = Damage(*damage)
        if (settings := content.get("topic_settings")) is not None:
            content["topic_settings"] = _shared_settings(json.dumps(settings) if settings else "{}")
        return cls(**content)

    def set_epochs(self, epochs: LeaderEpochCache) -> None:
        self.epochs = epochs.copy() if epochs.latest_epoch != NO_EPOCH else _NO_EPOCHS

    def own_epochs(self) -> LeaderEpochCache:
        """Its epochs, as a copy that may be changed."""
        self.epochs = self.epochs.copy()
        return self.epochs

    def note_new_epochs(self, bookmark_count: int) -> None:
        """Give this count to each epoch that has none."""
        noted = self.epoch_bookmarks
        if (noted[-1][0] if noted else NO_EPOCH) != self.epochs.latest_epoch:
            counts = {pair[0]: pair[1] for pair in noted}
            pairs = [[e, counts.get(e, bookmark_count)] for e, _ in self.epochs.entries()]
            self.epoch_bookmarks = pairs or ()

    def appended_by(self, base_offset: int, end_offset: int) -> int | None:
        """The latest time for the segments that begin in this range, if any is known."""
        times = self.append_times[self._times_within(base_offset, end_offset)]
        return max((time_ms for _, time_ms in times), default=None)

    def note_appended_by(self, base_offset: int, end_offset: int, time_ms: int) -> None:
        time_ms = max(time_ms, self.appended_by(base_offset, end_offset) or 0)
        times = list(self.append_times)
        times[self._times_within(base_offset, end_offset)] = [[base_offset, time_ms]]
        self.append_times = times

    def _times_within(self, base_offset: int, end_offset: int) -> slice:
        times = self.append_times
        start = bisect.bisect_left(times, [base_offset])
        return slice(start, bisect.bisect_left(times, [end_offset], start))

    def truncate(self, offset: int) -> None:
        self.append_times = [pair for pair in self.append_times if pair[0] < offset] or ()
        self.durable_offset = min(self.durable_offset, offset)
        self.high_watermark = min(self.high_watermark, offset)
        self.start_offset = min(self.start_offset, offset)
        self.first_segment = min(self.first_segment, offset)
        if self.epochs.latest_epoch != NO_EPOCH:
            self.own_epochs().truncate_from_end(offset)
        latest_epoch = self.epochs.latest_epoch
        self.epoch_bookmarks = [p for p in self.epoch_bookmarks if p[0] <= latest_epoch] or ()
        self.rewritten_offset = min(self.rewritten_offset, offset)
        self.compacted_offset = min(self.compacted_offset, offset)
        self.purged_offset = min(self.purged_offset, offset)
        self.horizons = [[min(below, offset), since] for below, since in self.horizons] or ()
        if self.first_gap is not None and self.first_gap >= offset:
            self.first_gap = None


_DEFAULTS = [(each.name, each.default) for each in fields(LogManifest)]


def creation_entry(number: int, log: PartitionId, topic_name: str, directory: str) -> JournalEntry:
    detail = [id_to_text(log.topic_id), log.partition, topic_name, directory]
    return JournalEntry(EntryKind.CREATE, number, payload=json.dumps(detail).encode())


@dataclass
class Catalog:
    manifests: dict[int, LogManifest] = field(default_factory=dict)
    next_number: int = 1
    #: Called before a manifest changes in anything but its `durable_offset`.
    before_change: Callable[[LogManifest], None] | None = field(default=None, compare=False)

    def apply(self, entry: JournalEntry) -> None:
        kind, number, offset = entry.kind, entry.log_number, entry.offset
        if kind == APPEND or kind == EntryKind.SYNCED:
            manifest = self.manifests[number]
            if offset > manifest.durable_offset:
                manifest.durable_offset = offset
            return
        segment, position, payload = entry.segment, entry.position, entry.payload
        if kind == EntryKind.CREATE:
            topic_id, partition, topic_name, directory = json.loads(bytes(payload))
            partition_id = PartitionId(_shared_topic_id(topic_id), partition)
            topic_name = sys.intern(topic_name)
            self.manifests[number] = LogManifest(number, partition_id, topic_name, directory)
            self.next_number = max(self.next_number, number + 1)
            return
        manifest = self.manifests[number]
        if self.before_change:
            self.before_change(manifest)
        match kind:
            case EntryKind.EPOCH:
                manifest.own_epochs().assign(position, offset)
                manifest.note_new_epochs(segment)
            case EntryKind.TRUNCATE:
                manifest.truncate(offset)
                manifest.truncating_to = offset
                if not offset:
                    manifest.thinned_offset = 0
                if manifest.damage and manifest.damage.offset >= offset:
                    manifest.damage = None
            case EntryKind.TRUNCATED:
                manifest.truncate(offset)
                manifest.durable_offset = offset
                manifest.truncating_to = None
            case EntryKind.START:
                manifest.start_offset = max(manifest.start_offset, offset)
                manifest.first_segment = max(manifest.first_segment, segment)
                manifest.durable_offset = max(manifest.durable_offset, offset)
                manifest.own_epochs().truncate_from_start(segment)
                manifest.append_times = [t for t in manifest.append_times if t[0] >= segment]
            case EntryKind.DELETE:
                manifest.deleted = True
            case EntryKind.DELETED:
                del self.manifests[number]
            case EntryKind.RELAXED:
                manifest.relaxed = True
            case EntryKind.DAMAGED:
                manifest.damage = Damage(*json.loads(bytes(payload)))
                manifest.suspect = True
            case EntryKind.IN_SYNC:
                manifest.in_sync_at, manifest.is_forked = offset, False
                manifest.in_sync_epoch, manifest.in_sync_revision = position, segment
            case EntryKind.FORKED:
                manifest.in_sync_at, manifest.is_forked = 0, True
                manifest.in_sync_epoch = manifest.in_sync_revision = 0
            case EntryKind.TOPIC_SETTINGS:
                manifest.topic_settings = _shared_settings(str(payload, "utf-8"))
            case EntryKind.REPORTED:
                manifest.suspect = False
            case EntryKind.HIGH_WATERMARK:
                manifest.high_watermark = offset
            case EntryKind.GAPS_ACCEPTED:
                manifest.first_gap = None
            case EntryKind.COMPACTING:
                manifest.rewritten_offset = max(manifest.rewritten_offset, offset)
                manifest.high_watermark = max(manifest.high_watermark, offset)
            case EntryKind.PURGED:
                manifest.purged_offset = max(manifest.purged_offset, offset)
            case EntryKind.COMPACTED:
                manifest.compacted_offset = offset
                manifest.horizons = json.loads(bytes(payload))
            case EntryKind.APPENDED_BY:
                manifest.note_appended_by(segment, segment + position + 1, offset)
            case EntryKind.THINNED:
                manifest.thinned_offset, manifest.thinned_epoch = offset, position
            case _:
                raise ValueError(f"journal entry of unknown kind {kind}")
