"""The records that store a share group's members, in Kafka's layouts, and what they load to.

They hold a part of what a consumer group's do, so they are kept in memory as that kind's, and one
planner serves both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from floodmark.coordinator.group.consumer.reconciliation import CurrentAssignment
from floodmark.coordinator.group.consumer.records import (
    CurrentAssignmentKey,
    CurrentAssignmentValue,
    FlexibleValue,
    GroupEpochKey,
    GroupEpochValue,
    MemberMetadataKey,
    MemberMetadataValue,
    TargetEpochKey,
    TargetEpochValue,
    TargetKey,
    TargetValue,
    TopicPartitions,
)
from floodmark.coordinator.group.consumer.stored import StoredGroup, Target, target_value
from floodmark.coordinator.runtime.records import PRIVATE_TAG, CoordinatorRecord, RecordType
from floodmark.protocol.records.batches import NO_TIMESTAMP
from floodmark.protocol.schema import wire


class ShareMemberKey(MemberMetadataKey):
    VERSIONS = range(10, 11)


@dataclass(slots=True)
class ShareMemberValue(FlexibleValue):
    rack_id: str | None = wire("string", null_since=0, default=None)
    client_id: str = wire("string")
    client_host: str = wire("string")
    topic_names: tuple[str, ...] = wire(["string"])
    principal: str = wire("string", tag=PRIVATE_TAG)


class ShareEpochKey(GroupEpochKey):
    VERSIONS = range(11, 12)


@dataclass(slots=True)
class ShareEpochValue(FlexibleValue):
    epoch: int = wire("int32")
    metadata_hash: int = wire("int64")
    timestamp: int = wire("int64", tag=PRIVATE_TAG, default=NO_TIMESTAMP)


class ShareTargetEpochKey(TargetEpochKey):
    VERSIONS = range(12, 13)


class ShareTargetKey(TargetKey):
    VERSIONS = range(13, 14)


class ShareAssignmentKey(CurrentAssignmentKey):
    VERSIONS = range(14, 15)


@dataclass(slots=True)
class ShareAssignmentValue(FlexibleValue):
    epoch: int = wire("int32")
    previous_epoch: int = wire("int32")
    state: int = wire("int8")
    assigned: Sequence[TopicPartitions] = wire([TopicPartitions])


SHARE_MEMBER = RecordType(ShareMemberKey, ShareMemberValue, written_version=0)
SHARE_EPOCH = RecordType(ShareEpochKey, ShareEpochValue, written_version=0)
SHARE_TARGET_EPOCH = RecordType(ShareTargetEpochKey, TargetEpochValue, written_version=0)
SHARE_TARGET = RecordType(ShareTargetKey, TargetValue, written_version=0)
SHARE_ASSIGNMENT = RecordType(ShareAssignmentKey, ShareAssignmentValue, written_version=0)

_ALL: tuple[RecordType[Any, Any], ...]
_ALL = (SHARE_MEMBER, SHARE_EPOCH, SHARE_TARGET_EPOCH, SHARE_TARGET, SHARE_ASSIGNMENT)
#: By the number with which their keys begin.
RECORD_TYPES = {each.key.VERSIONS[0]: each for each in _ALL}


class StoredShareGroup(StoredGroup):
    def replay(self, key: object, value: Any) -> None:
        match value:
            case ShareMemberValue(rack_id, client_id, host, names, principal):
                value = MemberMetadataValue(
                    None, rack_id, client_id, host, names, principal=principal
                )
            case ShareEpochValue(epoch, metadata_hash, timestamp):
                value = GroupEpochValue(epoch, metadata_hash, timestamp)
            case ShareAssignmentValue(epoch, previous_epoch, state, assigned):
                value = CurrentAssignmentValue(epoch, previous_epoch, state, assigned)
        super().replay(key, value)

    def epoch_record(self, value: GroupEpochValue | None) -> CoordinatorRecord:
        own = ShareEpochValue(value.epoch, value.metadata_hash, value.timestamp) if value else None
        return SHARE_EPOCH.encode(ShareEpochKey(self.group_id), own)

    def target_epoch_record(self, value: TargetEpochValue | None) -> CoordinatorRecord:
        return SHARE_TARGET_EPOCH.encode(ShareTargetEpochKey(self.group_id), value)

    def member_record(self, member_id: str, value: MemberMetadataValue | None) -> CoordinatorRecord:
        own = None
        if value is not None:
            client = value.rack_id, value.client_id, value.client_host
            own = ShareMemberValue(*client, value.topic_names, value.principal)
        return SHARE_MEMBER.encode(ShareMemberKey(self.group_id, member_id), own)

    def target_record(self, member_id: str, target: Target | None) -> CoordinatorRecord:
        return SHARE_TARGET.encode(ShareTargetKey(self.group_id, member_id), target_value(target))

    def assignment_record(self, member_id: str, new: CurrentAssignment | None) -> CoordinatorRecord:
        value = None
        if new is not None:
            topics = [TopicPartitions(t, list(indexes)) for t, indexes in new.assigned.items()]
            value = ShareAssignmentValue(new.epoch, new.previous_epoch, new.state, topics)
        return SHARE_ASSIGNMENT.encode(ShareAssignmentKey(self.group_id, member_id), value)
