"""The records that store a consumer group, in Kafka's layouts."""

from collections.abc import Sequence
from dataclasses import dataclass

from floodmark.coordinator.runtime.records import PRIVATE_TAG, RecordType
from floodmark.protocol.records.batches import NO_TIMESTAMP
from floodmark.protocol.schema import Message, wire


@dataclass(slots=True)
class GroupKey(Message):
    group_id: str = wire("string")


@dataclass(slots=True)
class MemberKey(Message):
    group_id: str = wire("string")
    member_id: str = wire("string")


class FlexibleValue(Message):
    __slots__ = ()
    VERSIONS = range(0, 1)
    FLEXIBLE_SINCE = 0


class GroupEpochKey(GroupKey):
    VERSIONS = range(3, 4)


@dataclass(slots=True)
class GroupEpochValue(FlexibleValue):
    #: Rises whenever the group needs a new assignment. As in Kafka, a new group is in epoch 1.
    epoch: int = wire("int32", default=1)
    #: Of the topics that each member could read when the target assignment was computed.
    metadata_hash: int = wire("int64", tag=0)
    #: When the epoch began.
    timestamp: int = wire("int64", tag=PRIVATE_TAG, default=NO_TIMESTAMP)


class MemberMetadataKey(MemberKey):
    VERSIONS = range(5, 6)


@dataclass(slots=True)
class ClassicProtocol:
    name: str = wire("string")
    metadata: bytes = wire("bytes")


@dataclass(slots=True)
class ClassicMetadata:
    session_timeout_ms: int = wire("int32")
    #: In order of preference.
    protocols: Sequence[ClassicProtocol] = wire([ClassicProtocol])


@dataclass(slots=True)
class MemberMetadataValue(FlexibleValue):
    instance_id: str | None = wire("string", null_since=0, default=None)
    rack_id: str | None = wire("string", null_since=0, default=None)
    client_id: str = wire("string")
    client_host: str = wire("string")
    #: Sorted, and each once.
    topic_names: tuple[str, ...] = wire(["string"])
    pattern: str | None = wire("string", null_since=0, default="")
    rebalance_timeout_ms: int = wire("int32", default=-1)
    assignor: str | None = wire("string", null_since=0, default=None)
    #: Only for a member that speaks the classic protocol.
    classic: ClassicMetadata | None = wire(ClassicMetadata, null_since=0, tag=0)
    #: Whose rights decide which topics it gets. Empty until a converted member has joined again.
    principal: str = wire("string", tag=PRIVATE_TAG)


class TargetEpochKey(GroupKey):
    VERSIONS = range(6, 7)


@dataclass(slots=True)
class TargetEpochValue(FlexibleValue):
    #: The group's epoch for which the target assignment was computed.
    epoch: int = wire("int32", default=1)
    #: When that was, or 0 if the next one need not wait.
    timestamp: int = wire("int64", tag=0)


class TargetKey(MemberKey):
    VERSIONS = range(7, 8)


@dataclass(slots=True)
class TopicPartitions:
    topic_id: bytes = wire("uuid")
    partitions: Sequence[int] = wire(["int32"])
    #: In a current assignment, the member's epoch in which it got each partition (KIP-1251).
    epochs: Sequence[int] | None = wire(["int32"], null_since=0, tag=0, default=None)


@dataclass(slots=True)
class TargetValue(FlexibleValue):
    topics: Sequence[TopicPartitions] = wire([TopicPartitions])


class CurrentAssignmentKey(MemberKey):
    VERSIONS = range(8, 9)


@dataclass(slots=True)
class CurrentAssignmentValue(FlexibleValue):
    epoch: int = wire("int32")
    previous_epoch: int = wire("int32")
    state: int = wire("int8")
    assigned: Sequence[TopicPartitions] = wire([TopicPartitions])
    revoking: Sequence[TopicPartitions] = wire([TopicPartitions])


GROUP_EPOCH = RecordType(GroupEpochKey, GroupEpochValue, written_version=0)
MEMBER_METADATA = RecordType(MemberMetadataKey, MemberMetadataValue, written_version=0)
TARGET_EPOCH = RecordType(TargetEpochKey, TargetEpochValue, written_version=0)
TARGET = RecordType(TargetKey, TargetValue, written_version=0)
CURRENT_ASSIGNMENT = RecordType(CurrentAssignmentKey, CurrentAssignmentValue, written_version=0)
