"""What is durably known about each log: the checkpoint, plus the journal's entries since.

The ledger changes only by `apply`, once an entry is synced, the same way live and in recovery.
"""

import enum
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from floodmark.protocol.identifiers import PartitionId, id_from_text, id_to_text
from floodmark.protocol.schema import Buffer
from floodmark.storage.epochs import LeaderEpochs
from floodmark.storage.errors import Damage


class Kind(enum.IntEnum):
    #: The payload belongs at `position` of `segment`, and takes the log up to `offset`.
    APPEND = 1
    #: The log's own files are synced up to `offset`.
    SYNCED = 2
    #: The payload is the JSON of the log's topic id, partition, topic name and directory.
    CREATE = 3
    #: Leader epoch `position` begins at `offset`.
    EPOCH = 4
    #: The log is about to be cut at `offset`.
    TRUNCATE = 5
    #: The cut is made and synced, and the log ends at `offset`.
    TRUNCATED = 6
    #: The log starts at `offset`, and the segments before `segment` are about to go.
    START = 7
    #: The log's directory is about to go.
    DELETE = 8
    DELETED = 9
    #: From here on, the log may acknowledge what it has not synced.
    RELAXED = 10
    #: The payload is the JSON of a `Damage`.
    DAMAGED = 11
    #: The cluster has been told that the log may have lost data.
    REPORTED = 12
    HIGH_WATERMARK = 13
    #: This replica has led since its repair, so its gaps are everyone's now.
    GAPS_ACCEPTED = 14
    #: The files below `offset` are synced, and about to be rewritten. No append to them counts.
    COMPACTING = 15
    #: Tombstones and markers below `offset` are about to go, or were never copied.
    PURGED = 16
    #: No key is repeated below `offset`. The payload is the JSON of the log's `horizons`.
    COMPACTED = 17


#: Nearly every entry is one, and a plain number is quicker to come by than an enum's member.
APPEND = int(Kind.APPEND)


class Entry(NamedTuple):
    kind: int
    log_number: int
    offset: int = 0
    segment: int = 0
    position: int = 0
    payload: Buffer = b""


@dataclass(slots=True)
class LogRecord:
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
    epochs: LeaderEpochs = field(default_factory=LeaderEpochs)
    truncating_to: int | None = None
    deleted: bool = False
    relaxed: bool = False
    #: The log may have lost acknowledged data, and the cluster has yet to be told.
    suspect: bool = False
    damage: Damage | None = None
    #: The first offset that a repair gave up. Another replica may still have it.
    first_gap: int | None = None
    #: Compaction has removed records because of later ones, up to here.
    rewritten_offset: int = 0
    #: Where the next compaction begins to collect keys.
    compacted_offset: int = 0
    purged_offset: int = 0
    #: Pairs of an offset and a time. The tombstones below the offset had been compacted by then.
    horizons: list[list[int]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        content = {name: getattr(self, name) for name in self.__dataclass_fields__}
        topic_id, partition = self.partition_id
        content["partition_id"] = id_to_text(topic_id), partition
        content["epochs"] = self.epochs.entries()
        return content

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "LogRecord":
        topic_id, partition = content["partition_id"]
        content["partition_id"] = PartitionId(id_from_text(topic_id), partition)
        content["epochs"] = LeaderEpochs(content["epochs"])
        content["damage"] = content["damage"] and Damage(*content["damage"])
        return cls(**content)

    def cut(self, offset: int) -> None:
        self.durable_offset = min(self.durable_offset, offset)
        self.high_watermark = min(self.high_watermark, offset)
        self.start_offset = min(self.start_offset, offset)
        self.first_segment = min(self.first_segment, offset)
        self.epochs.truncate(offset)
        self.rewritten_offset = min(self.rewritten_offset, offset)
        self.compacted_offset = min(self.compacted_offset, offset)
        self.purged_offset = min(self.purged_offset, offset)
        self.horizons = [[min(below, offset), since_ms] for below, since_ms in self.horizons]
        if self.first_gap is not None and self.first_gap >= offset:
            self.first_gap = None


def creation(number: int, partition_id: PartitionId, topic_name: str, directory_name: str) -> Entry:
    detail = [id_to_text(partition_id.topic_id), partition_id.partition, topic_name, directory_name]
    return Entry(Kind.CREATE, number, payload=json.dumps(detail).encode())


class Ledger:
    def __init__(self) -> None:
        self.records: dict[int, LogRecord] = {}
        self.next_number = 1

    def apply(self, entry: Entry) -> None:
        kind, number, offset, segment, position, payload = entry
        if kind == APPEND or kind == Kind.SYNCED:
            record = self.records[number]
            if offset > record.durable_offset:
                record.durable_offset = offset
            return
        if kind == Kind.CREATE:
            topic_id, partition, *names = json.loads(bytes(payload))
            partition_id = PartitionId(id_from_text(topic_id), partition)
            self.records[number] = LogRecord(number, partition_id, *names)
            self.next_number = max(self.next_number, number + 1)
            return
        record = self.records[number]
        match kind:
            case Kind.EPOCH:
                record.epochs.begin(position, offset)
            case Kind.TRUNCATE:
                record.cut(offset)
                record.truncating_to = offset
                if record.damage and record.damage.offset >= offset:
                    record.damage = None
            case Kind.TRUNCATED:
                record.cut(offset)
                record.durable_offset = offset
                record.truncating_to = None
            case Kind.START:
                record.start_offset = max(record.start_offset, offset)
                record.first_segment = max(record.first_segment, segment)
                record.durable_offset = max(record.durable_offset, offset)
                record.epochs.forget_below(segment)
            case Kind.DELETE:
                record.deleted = True
            case Kind.DELETED:
                del self.records[number]
            case Kind.RELAXED:
                record.relaxed = True
            case Kind.DAMAGED:
                record.damage = Damage(*json.loads(bytes(payload)))
                record.suspect = True
            case Kind.REPORTED:
                record.suspect = False
            case Kind.HIGH_WATERMARK:
                record.high_watermark = offset
            case Kind.GAPS_ACCEPTED:
                record.first_gap = None
            case Kind.COMPACTING:
                record.rewritten_offset = max(record.rewritten_offset, offset)
                record.high_watermark = max(record.high_watermark, offset)
            case Kind.PURGED:
                record.purged_offset = max(record.purged_offset, offset)
            case Kind.COMPACTED:
                record.compacted_offset = offset
                record.horizons = json.loads(bytes(payload))
            case _:
                raise ValueError(f"journal entry of unknown kind {kind}")
