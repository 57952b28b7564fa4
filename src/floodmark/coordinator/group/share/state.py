"""What a share group has delivered from each partition, as the group's shard stores it.

A share-partition has one record, which is rewritten whole, so compaction leaves all that a load
needs. The partition's leader changes it only by compare-and-set. So it never writes over what a
later leader or an operator has written, whichever metadata either broker has.
"""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from floodmark.coordinator.runtime.records import PRIVATE_TAG, CoordinatorRecord, RecordType
from floodmark.coordinator.runtime.shard import ShardContext
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.schema import NO_UUID, Message, wire


class RecordState(enum.IntEnum):
    """The states of an unfinished record, under Kafka's numbers. A finished one is not stored."""

    AVAILABLE = 0
    ACQUIRED = 1
    #: It is not delivered again, and is finished once its dead letter is committed.
    ARCHIVING = 3


_STATES = tuple(RecordState)


class Cause(enum.IntEnum):
    """How a record's last delivery ended."""

    #: Its lock ran out, or its consumer or the leader went away. Also while it is acquired.
    UNANSWERED = 0
    RELEASED = 1
    REJECTED = 2


@dataclass(slots=True)
class StateBatch:
    first_offset: int = wire("int64")
    last_offset: int = wire("int64")
    state: int = wire("int8")
    delivery_count: int = wire("int16")
    cause: int = wire("int8")

    @property
    def size(self) -> int:
        return self.last_offset - self.first_offset + 1


@dataclass(slots=True)
class ShareStateKey(Message):
    VERSIONS = range(PRIVATE_TAG, PRIVATE_TAG + 1)

    group_id: str = wire("string")
    topic_id: bytes = wire("uuid")
    partition: int = wire("int32")


@dataclass(slots=True)
class ShareState(Message):
    VERSIONS = range(0, 1)
    FLEXIBLE_SINCE = 0

    #: The first offset that was never delivered. All below it is finished, but for `batches`.
    end_offset: int = wire("int64")
    #: The leader epoch of the offset before it, or -1. It shows a log that was cut since.
    end_epoch: int = wire("int32", default=-1)
    #: The unfinished records, in order.
    batches: Sequence[StateBatch] = wire([StateBatch])
    #: A leader takes a new id whenever it loads the state, and numbers its writes.
    writer_id: bytes = wire("uuid")
    sequence: int = wire("int64")

    @property
    def start_offset(self) -> int:
        return self.batches[0].first_offset if self.batches else self.end_offset

    @property
    def unfinished(self) -> int:
        return sum(batch.size for batch in self.batches)

    def could_be_a_leaders(self) -> bool:
        """Whoever stores or loads a state relies on this much."""
        offset = 0
        for batch in self.batches:
            is_in_order = offset <= batch.first_offset <= batch.last_offset < self.end_offset
            if not is_in_order or batch.state not in _STATES or batch.delivery_count < 0:
                return False
            offset = batch.last_offset + 1
        return self.writer_id != NO_UUID


def is_at_rest(batches: Iterable[StateBatch]) -> bool:
    """Whether no lock has to run out and no letter has to be written."""
    return all(batch.state == RecordState.AVAILABLE for batch in batches)


SHARE_STATE = RecordType(ShareStateKey, ShareState, written_version=0)


class ShareStateManager:
    def __init__(self, context: ShardContext) -> None:
        self._context = context
        self.by_group: dict[str, dict[PartitionId, ShareState]] = {}
        #: Those that need their leader, and whether `stalled` has seen each since it was written.
        self._unsettled: dict[tuple[str, PartitionId], bool] = {}

    def replay(self, record: CoordinatorRecord) -> None:
        key, state = SHARE_STATE.decode(record)
        states = self.by_group.setdefault(key.group_id, {})
        partition_id = PartitionId(key.topic_id, key.partition)
        # An operator's offset lacks the epoch by which a later cut of the log would be noticed.
        if state is None or (state.writer_id != NO_UUID and is_at_rest(state.batches)):
            self._unsettled.pop((key.group_id, partition_id), None)
        else:
            self._unsettled[key.group_id, partition_id] = False
        if state is not None:
            states[partition_id] = state
            return
        states.pop(partition_id, None)
        if not states:
            del self.by_group[key.group_id]

    def read(self, group_id: str, partition_id: PartitionId) -> ShareState | None:
        return self.by_group.get(group_id, {}).get(partition_id)

    def stalled(self) -> list[tuple[str, PartitionId]]:
        """The share-partitions that need their leader, and were not written since the last call."""
        found = [key for key, was_seen in self._unsettled.items() if was_seen]
        self._unsettled = dict.fromkeys(self._unsettled, True)
        return found

    def write(
        self, group_id: str, partition_id: PartitionId, state: ShareState, loaded: ShareState | None
    ) -> None:
        """Store `state` over one of the same writer, or over the one that the writer has loaded.

        A write that is repeated or late changes nothing, since its writer has gone on from it.
        """
        assert state.writer_id != NO_UUID, "only an operator's write has no writer"
        stored = self.read(group_id, partition_id)
        if stored is not None and stored.writer_id == state.writer_id:
            if state.sequence <= stored.sequence:
                return
        elif stored != loaded:
            raise KafkaError(ErrorCode.FENCED_STATE_EPOCH)
        self._context.write([_record(group_id, partition_id, state)])

    def reset(self, group_id: str, offsets: Mapping[PartitionId, int]) -> None:
        """Deliver everything from these offsets on, as if for the first time."""
        records = [_record(group_id, key, ShareState(offset)) for key, offset in offsets.items()]
        self._context.write(records, atomic=False)

    def delete(self, group_id: str, partition_ids: Iterable[PartitionId]) -> None:
        records = [_record(group_id, key, None) for key in partition_ids]
        self._context.write(records, atomic=False)

    def delete_in_topics(self, group_id: str, is_meant: Callable[[bytes], bool]) -> None:
        """`is_meant` is given a topic's id."""
        stored = self.by_group.get(group_id, ())
        self.delete(group_id, [key for key in stored if is_meant(key.topic_id)])


def _record(group_id: str, key: PartitionId, state: ShareState | None) -> CoordinatorRecord:
    return SHARE_STATE.encode(ShareStateKey(group_id, *key), state)
