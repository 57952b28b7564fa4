"""The share groups of one shard: replays their members' records, and makes and finds them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from floodmark.coordinator.group.consumer.planner import Planning
from floodmark.coordinator.group.consumer.reconciliation import JOIN_EPOCH
from floodmark.coordinator.group.consumer.records import GroupEpochValue, TargetEpochValue
from floodmark.coordinator.group.groups import GroupKind, GroupMetadataManager
from floodmark.coordinator.group.memory import MEMBER_BYTES
from floodmark.coordinator.group.share.group import ShareGroup
from floodmark.coordinator.group.share.heartbeat import ShareHeartbeat, handle
from floodmark.coordinator.group.share.stored import RECORD_TYPES, StoredShareGroup
from floodmark.coordinator.runtime.records import CoordinatorRecord
from floodmark.coordinator.runtime.shard import ShardContext
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatResponse


@dataclass(eq=False, repr=False)
class ShareGroupManager(GroupKind):
    _context: ShardContext
    _groups: GroupMetadataManager
    _planning: Planning
    #: By group id. It changes only by replay.
    stored: dict[str, StoredShareGroup] = field(default_factory=dict)

    def replay(self, record: CoordinatorRecord) -> bool:
        if (kind := RECORD_TYPES.get(record.type_number)) is None:
            return False
        key, value = kind.decode(record)
        stored = self.stored.get(key.group_id) or StoredShareGroup(key.group_id)
        self.stored[key.group_id], size = stored, stored.size
        stored.replay(key, value)
        self._groups.memory.used += stored.size - size
        if not stored.has_records:
            del self.stored[key.group_id]
        return True

    def load(self) -> Iterator[ShareGroup]:
        return map(self._new_group, self.stored.values())

    def group(self, group_id: str) -> ShareGroup:
        if not isinstance(group := self._groups.get(group_id), ShareGroup):
            reason = f"Group {group_id[:1000]} is not a share group."
            raise KafkaError(ErrorCode.GROUP_ID_NOT_FOUND, reason)
        return group

    def find_or_create(self, group_id: str) -> ShareGroup:
        if group_id not in self._groups.by_id:
            self._groups.check_room()
            blank = StoredShareGroup(group_id)
            epoch = blank.epoch_record(GroupEpochValue(timestamp=self._context.wall_ms()))
            self._context.write([epoch, blank.target_epoch_record(TargetEpochValue())])
            self._groups.by_id[group_id] = self._new_group(self.stored[group_id])
        return self.group(group_id)

    def heartbeat(self, heartbeat: ShareHeartbeat) -> ShareGroupHeartbeatResponse:
        """Handle a request that has passed `ShareHeartbeat.validate`."""
        group_id = heartbeat.request.group_id
        if heartbeat.request.member_epoch == JOIN_EPOCH and group_id not in self._groups.by_id:
            self._groups.memory.check_room(MEMBER_BYTES)
            self.find_or_create(group_id)
        return handle(self.group(group_id), heartbeat)

    def _new_group(self, stored: StoredShareGroup) -> ShareGroup:
        group = ShareGroup(stored, self._context, self._planning, self._groups.memory)
        for member_id in stored.members:
            group.keep_alive(member_id)
        return group
