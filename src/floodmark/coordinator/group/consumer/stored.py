"""What a shard's log holds of one consumer group, and the records that change it.

It changes only by replay. Each key's last record is kept as it is, and no record needs another to
have come first, so the log loads to the same state however much of it has been compacted.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from floodmark.coordinator.group.consumer.reconciliation import (
    CurrentAssignment,
    Held,
    PartitionKey,
)
from floodmark.coordinator.group.consumer.records import (
    CURRENT_ASSIGNMENT,
    GROUP_EPOCH,
    MEMBER_METADATA,
    TARGET,
    TARGET_EPOCH,
    CurrentAssignmentKey,
    CurrentAssignmentValue,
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
from floodmark.coordinator.group.memory import (
    HELD_BYTES,
    MEMBER_BYTES,
    METADATA_SLACK_BYTES,
    NAME_BYTES,
    TARGET_BYTES,
    protocol_bytes,
    share_bytes,
    text_bytes,
)
from floodmark.coordinator.runtime.records import CoordinatorRecord, RecordType

#: By topic id, the indexes of partitions in order.
Target = Mapping[bytes, tuple[int, ...]]

_ALL: tuple[RecordType[Any, Any], ...]
_ALL = (GROUP_EPOCH, MEMBER_METADATA, TARGET_EPOCH, TARGET, CURRENT_ASSIGNMENT)
#: By the number with which their keys begin.
RECORD_TYPES = {each.key.VERSIONS[0]: each for each in _ALL}

NOTHING_ASSIGNED = CurrentAssignment()
_EPOCH_MAX = 2**31 - 1


class StoredGroup:
    """Its members, targets and assignments are replaced and never changed, so they may be kept."""

    def __init__(self, group_id: str) -> None:
        self.group_id = group_id
        #: Whether it has a record of its epoch. Any others are left over from a conversion.
        self.exists = False
        self.group = GroupEpochValue()
        self.target_epoch = TargetEpochValue()
        self.members: dict[str, MemberMetadataValue] = {}
        self.targets: dict[str, Target] = {}
        self.assignments: dict[str, CurrentAssignment] = {}
        self._has_target_epoch = False

        # The rest are indexes of the above.
        #: By instance id, the member's id.
        self.static: dict[str, str] = {}
        #: How many members hold each partition. Only a classic group's leader can make that two.
        self.holders: Counter[PartitionKey] = Counter()
        #: How many members ask for each assignor.
        self.assignors: Counter[str] = Counter()
        #: How many members speak the classic protocol, and how many of them offer each of its own.
        self.classic_count = 0
        self.classic_protocols: Counter[str] = Counter()
        #: The members that subscribe to each list of names, of which they share one copy.
        self.subscribers: dict[tuple[str, ...], dict[str, None]] = {}
        self._names_bytes = 0
        self._members_bytes = 0

    @property
    def size(self) -> int:
        """About how many bytes its members take."""
        return self._names_bytes + self._members_bytes

    @property
    def has_records(self) -> bool:
        return (
            self.exists
            or self._has_target_epoch
            or bool(self.members or self.targets or self.assignments)
        )

    @property
    def is_target_stale(self) -> bool:
        return self.group.epoch > self.target_epoch.epoch

    def assignment(self, member_id: str) -> CurrentAssignment:
        return self.assignments.get(member_id, NOTHING_ASSIGNED)

    def names_bytes_with(self, names: tuple[str, ...], former_id: str) -> int:
        """What the lists of names would take, with a new one in place of this member's."""
        former = self.members.get(former_id)
        total = self._names_bytes + _bytes_of(names)
        if former and len(self.subscribers[former.topic_names]) == 1:
            total -= _bytes_of(former.topic_names)
        return total

    def room_needed(self, member_id: str, member: MemberMetadataValue, former_id: str) -> int:
        """The bytes that a new member or a larger subscription would add. Others need none."""
        size = _member_bytes(member_id, member)
        if member.topic_names not in self.subscribers:
            size += self.names_bytes_with(member.topic_names, former_id) - self._names_bytes
        if not (former := self.members.get(former_id)):
            return size
        owned_bytes = _held_bytes(self.assignment(former_id))
        if _subscription_bytes(member, owned_bytes) <= _subscription_bytes(former, owned_bytes):
            return 0
        return max(size - _member_bytes(former_id, former), 0)

    def replay(self, key: object, value: Any) -> None:
        match key:
            case GroupEpochKey():
                self.exists, self.group = value is not None, value or GroupEpochValue()
            case TargetEpochKey():
                self._has_target_epoch = value is not None
                self.target_epoch = value or TargetEpochValue()
            case MemberMetadataKey(_, member_id):
                self._replay_member(member_id, value)
            case TargetKey(_, member_id):
                self._replay_target(member_id, value)
            case CurrentAssignmentKey(_, member_id):
                self._replay_assignment(member_id, value)

    def _replay_member(self, member_id: str, new: MemberMetadataValue | None) -> None:
        if old := self.members.get(member_id):
            self._count_member(old, -1)
            self._members_bytes -= _member_bytes(member_id, old)
            del self.subscribers[old.topic_names][member_id]
            if not self.subscribers[old.topic_names]:
                del self.subscribers[old.topic_names]
                self._names_bytes -= _bytes_of(old.topic_names)
            # In a compacted log, the instance's next member may come before this one's removal.
            if old.instance_id is not None and self.static.get(old.instance_id) == member_id:
                del self.static[old.instance_id]
        if new is None:
            self.members.pop(member_id, None)
            return
        new.topic_names = tuple(new.topic_names)
        if alike := self.subscribers.setdefault(new.topic_names, {}):
            new.topic_names = self.members[next(iter(alike))].topic_names
        else:
            self._names_bytes += _bytes_of(new.topic_names)
        alike[member_id] = None
        self.members[member_id] = new
        self._count_member(new, 1)
        self._members_bytes += _member_bytes(member_id, new)
        if new.instance_id is not None:
            self.static[new.instance_id] = member_id

    def _count_member(self, member: MemberMetadataValue, change: int) -> None:
        if member.assignor is not None:
            _count(self.assignors, member.assignor, change)
        if member.classic:
            self.classic_count += change
            for protocol in member.classic.protocols:
                _count(self.classic_protocols, protocol.name, change)

    def _replay_target(self, member_id: str, value: TargetValue | None) -> None:
        self._members_bytes -= share_bytes(self.targets.get(member_id, {}), *TARGET_BYTES)
        if value:
            self.targets[member_id] = {t.topic_id: tuple(t.partitions) for t in value.topics}
            self._members_bytes += share_bytes(self.targets[member_id], *TARGET_BYTES)
        else:
            self.targets.pop(member_id, None)

    def _replay_assignment(self, member_id: str, value: CurrentAssignmentValue | None) -> None:
        self._members_bytes -= _held_bytes(self.assignment(member_id))
        for partition in self.assignments.pop(member_id, NOTHING_ASSIGNED).held():
            _count(self.holders, partition, -1)
        if value:
            assigned, revoking = (
                {t.topic_id: _epochs(t, value.epoch) for t in topics}
                for topics in (value.assigned, value.revoking)
            )
            new = CurrentAssignment(
                value.epoch, value.previous_epoch, value.state, assigned, revoking
            )
            self.assignments[member_id] = new
            self.holders.update(new.held())
            self._members_bytes += _held_bytes(new)

    # The records for each change. None makes a tombstone.

    def epoch_record(self, value: GroupEpochValue | None) -> CoordinatorRecord:
        return GROUP_EPOCH.encode(GroupEpochKey(self.group_id), value)

    def next_epoch_record(self, now_ms: int) -> CoordinatorRecord:
        epoch = min(self.group.epoch + 1, _EPOCH_MAX)
        return self.epoch_record(GroupEpochValue(epoch, self.group.metadata_hash, now_ms))

    def target_epoch_record(self, value: TargetEpochValue | None) -> CoordinatorRecord:
        return TARGET_EPOCH.encode(TargetEpochKey(self.group_id), value)

    def member_record(self, member_id: str, value: MemberMetadataValue | None) -> CoordinatorRecord:
        return MEMBER_METADATA.encode(MemberMetadataKey(self.group_id, member_id), value)

    def target_record(self, member_id: str, target: Target | None) -> CoordinatorRecord:
        return TARGET.encode(TargetKey(self.group_id, member_id), target_value(target))

    def assignment_record(self, member_id: str, new: CurrentAssignment | None) -> CoordinatorRecord:
        value = None
        if new is not None:
            held = _topics(new.assigned), _topics(new.revoking)
            value = CurrentAssignmentValue(new.epoch, new.previous_epoch, new.state, *held)
        return CURRENT_ASSIGNMENT.encode(CurrentAssignmentKey(self.group_id, member_id), value)

    def member_tombstones(self, member_id: str) -> list[CoordinatorRecord]:
        """The member goes last, so that a write which is cut short leaves no partition held."""
        return [
            self.assignment_record(member_id, None),
            self.target_record(member_id, None),
            self.member_record(member_id, None),
        ]

    def leftover_tombstones(self) -> list[CoordinatorRecord]:
        """For all but the record of its epoch."""
        member_ids = dict.fromkeys((*self.members, *self.targets, *self.assignments))
        records = [record for each in member_ids for record in self.member_tombstones(each)]
        return [*records, self.target_epoch_record(None)]


def _bytes_of(names: tuple[str, ...]) -> int:
    return NAME_BYTES * len(names) + text_bytes("".join(names))


def _member_bytes(member_id: str, member: MemberMetadataValue) -> int:
    """Without its list of names, which it may share."""
    texts = member.instance_id, member.rack_id, member.client_id, member.pattern, member.principal
    protocols = member.classic.protocols if member.classic else ()
    classic_bytes = sum(protocol_bytes(each.name, each.metadata) for each in protocols)
    return MEMBER_BYTES + text_bytes(member_id, *texts) + classic_bytes


def _subscription_bytes(member: MemberMetadataValue, owned_bytes: int) -> int:
    """Classic metadata counts only where it is more than a list of its topics and what it owns."""
    names_bytes = _bytes_of(member.topic_names)
    protocols = member.classic.protocols if member.classic else ()
    classic_bytes = sum(protocol_bytes(each.name, each.metadata) for each in protocols)
    excess = classic_bytes - 4 * (names_bytes + owned_bytes + METADATA_SLACK_BYTES)
    return names_bytes + text_bytes(member.pattern, member.rack_id) + max(excess, 0)


def _held_bytes(current: CurrentAssignment) -> int:
    return share_bytes(current.assigned, *HELD_BYTES) + share_bytes(current.revoking, *HELD_BYTES)


def _topics(held: Held) -> list[TopicPartitions]:
    return [TopicPartitions(t, list(epochs), list(epochs.values())) for t, epochs in held.items()]


def _epochs(topic: TopicPartitions, member_epoch: int) -> dict[int, int]:
    epochs = topic.epochs or [member_epoch] * len(topic.partitions)
    return dict(zip(topic.partitions, epochs, strict=False))


def _count(counts: Counter[Any], key: object, change: int) -> None:
    if count := counts[key] + change:
        counts[key] = count
    else:
        counts.pop(key)


def target_value(target: Target | None) -> TargetValue | None:
    if target is None:
        return None
    return TargetValue([TopicPartitions(*topic) for topic in target.items()])
