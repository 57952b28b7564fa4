"""What is known of a transactional id, how that may change, and its record in the log.

A record holds all that is known of its id, so the last one is all that a load needs.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from floodmark.coordinator.runtime.records import PRIVATE_TAG, CoordinatorRecord, RecordType
from floodmark.protocol.codec import MalformedMessage
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.schema import Message, wire


class TransactionStatus(IntEnum):
    EMPTY = 0
    ONGOING = 1
    #: The outcome is decided, and its markers are on their way.
    PREPARE_COMMIT = 2
    PREPARE_ABORT = 3
    COMPLETE_COMMIT = 4
    COMPLETE_ABORT = 5

    @property
    def label(self) -> str:
        return self.name.title().replace("_", "")


EMPTY, ONGOING, PREPARE_COMMIT, PREPARE_ABORT, COMPLETE_COMMIT, COMPLETE_ABORT = TransactionStatus
IDLE = (EMPTY, COMPLETE_COMMIT, COMPLETE_ABORT)
PREPARED = (PREPARE_COMMIT, PREPARE_ABORT)
COMMITTED = (PREPARE_COMMIT, COMPLETE_COMMIT)
ABORTED = (PREPARE_ABORT, COMPLETE_ABORT)

#: The highest that a producer is given. The one above it is kept for that producer's last markers.
EPOCH_MAX = 2**15 - 2

_Transitions = Mapping[tuple[TransactionStatus | None, TransactionStatus | None], int]

#: Every change of status that is allowed, and the most by which it may raise the producer's epoch.
#: None stands for an id that is not known.
TRANSITIONS: _Transitions = {
    (None, EMPTY): 0,  # The first InitProducerId.
    **{(idle, EMPTY): 1 for idle in IDLE},  # A later one.
    **{(idle, ONGOING): 0 for idle in IDLE},  # The first partition is added.
    **{(idle, None): 0 for idle in IDLE},  # The id expires.
    (ONGOING, ONGOING): 0,  # More partitions are added.
    (ONGOING, PREPARE_COMMIT): 0,
    (ONGOING, PREPARE_ABORT): 1,  # A time-out or a new producer also fences the old one.
    (PREPARE_COMMIT, COMPLETE_COMMIT): 0,  # Every marker is committed.
    (PREPARE_ABORT, COMPLETE_ABORT): 0,
}
#: The same, once an EndTxn of version 2 of the protocol has asked for the next epoch.
TRANSITIONS_TO_NEXT_EPOCH: _Transitions = {
    (ONGOING, PREPARE_COMMIT): 1,
    (ONGOING, PREPARE_ABORT): 1,
    **{(idle, COMPLETE_ABORT): 1 for idle in IDLE},  # No partition was added, or it has timed out.
    (PREPARE_COMMIT, COMPLETE_COMMIT): 0,
    (PREPARE_ABORT, COMPLETE_ABORT): 0,
    (COMPLETE_COMMIT, COMPLETE_COMMIT): 0,  # The epochs are used up, and the producer id changes.
}


@dataclass(slots=True)
class TransactionLogKey(Message):
    VERSIONS = range(0, 1)

    transactional_id: str = wire("string")


@dataclass(slots=True)
class TopicPartitions:
    name: str = wire("string")
    partitions: Sequence[int] = wire(["int32"])
    topic_id: bytes = wire("uuid", since=1, tag=PRIVATE_TAG)


@dataclass(slots=True)
class TransactionMetadata(Message):
    VERSIONS = range(0, 2)
    FLEXIBLE_SINCE = 1

    producer_id: int = wire("int64")
    producer_epoch: int = wire("int16")
    timeout_ms: int = wire("int32")
    status: TransactionStatus = wire("int8")
    topics: Sequence[TopicPartitions] | None = wire([TopicPartitions], null_since=0, default=None)
    update_timestamp: int = wire("int64")
    start_timestamp: int = wire("int64", default=-1)
    #: What the same producer had before, so that it can ask again if it missed the answer.
    previous_producer_id: int = wire("int64", since=1, tag=0, default=-1)
    transaction_version: int = wire("int16", since=1, tag=2)
    previous_epoch: int = wire("int16", since=1, tag=PRIVATE_TAG, default=-1)
    #: Whether the producer ended its last transaction with an EndTxn that gives it this epoch.
    is_epoch_from_end: bool = wire("bool", since=1, tag=PRIVATE_TAG + 1)

    def partitions(self) -> Iterator[PartitionId]:
        for topic in self.topics or ():
            for index in topic.partitions:
                yield PartitionId(topic.topic_id, index)


_TRANSACTION_LOG = RecordType(TransactionLogKey, TransactionMetadata, written_version=1)


def check_transition(old: TransactionMetadata | None, new: TransactionMetadata | None) -> None:
    change = old.status if old else None, new.status if new else None
    allowed = TRANSITIONS_TO_NEXT_EPOCH if new and new.is_epoch_from_end else TRANSITIONS
    assert change in allowed, f"a transaction went from {old} to {new}"
    if old is None or new is None:
        return
    is_used_up = old.status in IDLE and old.producer_epoch > EPOCH_MAX
    has_new_producer_id = new.producer_epoch == 0 and (new.status is EMPTY or is_used_up)
    if not has_new_producer_id:
        assert new.producer_id == old.producer_id, f"the producer id changed from {old} to {new}"
        rise = new.producer_epoch - old.producer_epoch
        assert 0 <= rise <= allowed[change], f"the epoch changed from {old} to {new}"


def to_record(transactional_id: str, metadata: TransactionMetadata | None) -> CoordinatorRecord:
    return _TRANSACTION_LOG.encode(TransactionLogKey(transactional_id), metadata)


def from_record(record: CoordinatorRecord) -> tuple[str, TransactionMetadata | None]:
    key, metadata = _TRANSACTION_LOG.decode(record)
    if metadata:
        if not 0 <= metadata.status < len(TransactionStatus):
            raise MalformedMessage(f"it has the unknown state {metadata.status}")
        metadata.status = TransactionStatus(metadata.status)
    return key.transactional_id, metadata
