"""What the journal holds: appends, and the changes to a log's manifest."""

import enum
import struct
from dataclasses import dataclass
from typing import Final

from floodmark.protocol.schema import Buffer


class EntryKind(enum.IntEnum):
    #: The payload belongs at `position` of `segment`, and takes the log up to `offset`.
    APPEND = 1
    #: The log's own files are synced up to `offset`.
    SYNCED = 2
    #: The payload is the JSON of the log's topic id, partition, topic name and directory.
    CREATE = 3
    #: Leader epoch `position` begins at `offset`. The directory's bookmark has the count `segment`.
    EPOCH = 4
    #: The log is about to be truncated to `offset`.
    TRUNCATE = 5
    #: The truncation is done and synced, and the log ends at `offset`.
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
    #: The files below `offset` are synced, and about to be rewritten. Replay no append to them.
    COMPACTING = 15
    #: Tombstones and markers below `offset` are about to go, or were never copied.
    PURGED = 16
    #: No key is repeated below `offset`. The payload is the JSON of the log's `horizons`.
    COMPACTED = 17
    #: Nothing in `segment` was appended after the time `offset`. If compaction made it of several,
    #: they began within the `position` offsets after its own base.
    APPENDED_BY = 18
    #: The log is a copy of one that was compacted up to `offset`, in leader epoch `position`.
    THINNED = 19
    #: This replica is in the ISR of a state that the bookmark with the count `offset` covers.
    #: That state has the revision `segment` and the leader epoch `position`.
    IN_SYNC = 20
    #: The payload is the JSON of the settings that its topic has been given.
    TOPIC_SETTINGS = 21
    #: A restore has found that the log was used under a rolled-back metadata store.
    FORKED = 22


#: Nearly every entry is one, and a plain number is quicker to come by than an enum's member.
APPEND: Final = int(EntryKind.APPEND)

#: The fields of an entry, then its payload's size and CRC. Only APPEND keeps its payload elsewhere.
ROW: Final = struct.Struct(">BIqqIII")
_ROW_BYTES: Final[int] = ROW.size


@dataclass(slots=True, init=False)
class JournalEntry:
    """What the fields mean depends on the kind, and `EntryKind` says."""

    kind: int
    log_number: int
    offset: int
    segment: int
    position: int
    payload: Buffer
    #: What it takes in a round, whose table is there twice.
    size: int

    def __init__(
        self,
        kind: int,
        log_number: int,
        offset: int = 0,
        segment: int = 0,
        position: int = 0,
        payload: Buffer = b"",
    ) -> None:
        self.kind = kind
        self.log_number = log_number
        self.offset = offset
        self.segment = segment
        self.position = position
        self.payload = payload
        self.size = 2 * _ROW_BYTES + len(payload) * (1 if kind == APPEND else 2)
