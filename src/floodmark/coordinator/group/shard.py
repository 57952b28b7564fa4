"""One partition of `__consumer_offsets`: its groups and their offsets or delivery state.

Each record goes to the manager of its type. Operations raise `KafkaError` to refuse. A group is
deleted after its offsets or its delivery state, so those always have a group, even if the deletion
fails half way. A share group never changes kind, and no other group becomes one.
"""

from collections.abc import Callable, Collection, Sequence

from floodmark.coordinator.group.classic.group import (
    ClassicGroup,
    JoinReply,
    SyncReply,
    join_refusal,
)
from floodmark.coordinator.group.classic.join import Join
from floodmark.coordinator.group.classic.manager import ClassicGroupManager
from floodmark.coordinator.group.consumer import classic_members
from floodmark.coordinator.group.consumer.group import ConsumerGroup
from floodmark.coordinator.group.consumer.manager import ConsumerGroupManager
from floodmark.coordinator.group.consumer.planner import Planning
from floodmark.coordinator.group.groups import GroupMetadataManager
from floodmark.coordinator.group.memory import MemberMemory
from floodmark.coordinator.group.offset_store import OFFSET_COMMIT
from floodmark.coordinator.group.offsets import OffsetMetadataManager
from floodmark.coordinator.group.share.group import ShareGroup
from floodmark.coordinator.group.share.manager import ShareGroupManager
from floodmark.coordinator.group.share.offsets import ShareOffsetManager
from floodmark.coordinator.group.share.state import SHARE_STATE, ShareStateManager
from floodmark.coordinator.runtime.records import CoordinatorRecord
from floodmark.coordinator.runtime.shard import CoordinatorShard, ShardContext
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.heartbeat import HeartbeatRequest
from floodmark.protocol.messages.leave_group import MemberIdentity
from floodmark.protocol.messages.sync_group import SyncGroupRequest, SyncGroupResponse
from floodmark.protocol.records.markers import Marker

GROUP_TYPES = {ClassicGroup.TYPE, ConsumerGroup.TYPE, ShareGroup.TYPE}
_KAFKAS_RETENTION_MINUTES = 7 * 24 * 60


class GroupCoordinatorShard(CoordinatorShard):
    def __init__(
        self,
        context: ShardContext,
        random_bytes: Callable[[int], bytes],
        check_room: Callable[[], None],
        check_memory: Callable[[int, int], None],
        planning: Planning,
    ) -> None:
        self._context = context
        self.groups = GroupMetadataManager(check_room, MemberMemory(check_memory))
        self.classic = ClassicGroupManager(context, self.groups, random_bytes)
        self.consumer = ConsumerGroupManager(
            context, self.groups, self.classic, planning, random_bytes
        )
        self.share = ShareGroupManager(context, self.groups, planning)
        self.groups.kinds += self.classic, self.consumer, self.share
        self.offsets = OffsetMetadataManager(context, self.groups, self.classic.new_group)
        self.share_states = ShareStateManager(context)
        self.share_offsets = ShareOffsetManager(self.groups, self.share, self.share_states)

    def replay(self, record: CoordinatorRecord, producer_id: int = -1) -> None:
        if OFFSET_COMMIT.matches(record):
            self.offsets.store.replay(record, producer_id)
        elif SHARE_STATE.matches(record):
            self.share_states.replay(record)
        else:
            self.groups.replay(record)

    def replay_marker(self, marker: Marker) -> None:
        self.offsets.store.replay_marker(marker)

    def on_loaded(self) -> None:
        self.groups.load()
        self.offsets.load()

    def on_unloaded(self) -> None:
        for group in self.groups.by_id.values():
            group.close()

    def keys(self) -> Collection[str]:
        return self.groups.by_id

    def expire(self, key: str) -> None:
        group, store = self.groups.get(key), self.offsets.store
        group.flush()
        self.offsets.expire(group)
        topics = self._context.view.image.topics_by_id
        self.share_states.delete_in_topics(key, lambda topic_id: topic_id not in topics)
        kept = store.committed, store.pending, self.share_states.by_group
        if group.is_idle and not any(key in each for each in kept):
            self.delete_group(key)

    def join(self, join: Join, reply: JoinReply) -> None:
        """This and the next three are the classic protocol's, which consumer groups serve too."""
        group_id, member_id = join.request.group_id, join.request.member_id
        group = self.groups.by_id.get(group_id)
        if isinstance(group, ShareGroup):
            response = join_refusal(ErrorCode.INCONSISTENT_GROUP_PROTOCOL)
            self._context.when_committed(
                lambda error: reply(join_refusal(error) if error else response)
            )
            return
        if isinstance(group, ConsumerGroup) and not group.is_empty:
            try:
                response = self.consumer.join_classic_member(group, join)
            except KafkaError as refusal:
                response = join_refusal(refusal.code)
            self._context.when_committed(
                lambda error: reply(join_refusal(error) if error else response)
            )
            return
        if isinstance(group, ConsumerGroup) and not member_id:
            group.delete()
            self.groups.by_id[group_id] = self.classic.new_group(group_id)
        self.classic.join(join, reply)

    def sync(self, request: SyncGroupRequest, reply: SyncReply) -> None:
        if isinstance(group := self.groups.by_id.get(request.group_id), ConsumerGroup):
            response = classic_members.sync(group, request)
            self._context.when_committed(
                lambda error: reply(SyncGroupResponse(error_code=error) if error else response)
            )
        else:
            self.classic.group(request.group_id).sync(request, reply)

    def heartbeat(self, request: HeartbeatRequest) -> ErrorCode:
        if isinstance(group := self.groups.by_id.get(request.group_id), ConsumerGroup):
            return classic_members.heartbeat(group, request)
        return self.classic.heartbeat(request)

    def leave(self, group_id: str, members: Sequence[MemberIdentity]) -> list[ErrorCode]:
        if isinstance(group := self.groups.by_id.get(group_id), ConsumerGroup):
            return classic_members.leave(group, members)
        return self.classic.leave(group_id, members)

    def delete_group(self, group_id: str) -> None:
        group = self.groups.get(group_id)
        if not group.is_empty:
            raise KafkaError(ErrorCode.NON_EMPTY_GROUP)
        group.flush()
        self.offsets.delete_all(group_id)
        self.share_states.delete_in_topics(group_id, lambda topic_id: True)
        group.delete()
        del self.groups.by_id[group_id]

    def evictable_since_ms(self, group_id: str) -> int | None:
        """When the group was last active, if Kafka would have expired all its offsets by now.

        Kafka never forgets delivery state, without which finished records would come again.
        """
        group, store = self.groups.get(group_id), self.offsets.store
        if not group.is_idle or group_id in store.pending or group_id in self.share_states.by_group:
            return None
        offsets = store.committed.get(group_id, {})
        since_ms = max([group.state_timestamp, *(v.commit_timestamp for v in offsets.values())])
        minutes = self._context.view.settings.offsets_retention_minutes or _KAFKAS_RETENTION_MINUTES
        if self._context.wall_ms() - since_ms < minutes * 60_000:
            return None
        return since_ms if len(list(self.offsets.expired(group, minutes))) == len(offsets) else None
