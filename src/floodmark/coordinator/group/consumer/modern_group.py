"""What consumer groups and share groups have in common. Kafka's class has the same name.

Their members join by a heartbeat and get their partitions from the coordinator. Each change of who
reads what raises the group's epoch, and the planner follows that with a target for each member.
"""

import logging
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import ClassVar

from floodmark.coordinator.group.consumer.planner import Planner, Planning
from floodmark.coordinator.group.consumer.reconciliation import JOIN_EPOCH
from floodmark.coordinator.group.consumer.records import MemberMetadataValue, TargetEpochValue
from floodmark.coordinator.group.consumer.stored import StoredGroup
from floodmark.coordinator.group.groups import Group, MemberConnections
from floodmark.coordinator.group.memory import MemberMemory
from floodmark.coordinator.runtime.shard import ShardContext
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.records.batches import NO_TIMESTAMP

logger = logging.getLogger(__name__)

#: How soon the removal of a member is tried again, if it could not be written.
_RETRY_MS = 1000
#: For the distinct lists of topics that members name, which `subscribed_topics` unites in one step.
NAMES_BYTES_MAX = 32 << 20


class ModernGroup(Group):
    PLANNER: ClassVar[type[Planner]] = Planner

    def __init__(
        self, stored: StoredGroup, context: ShardContext, planning: Planning, memory: MemberMemory
    ) -> None:
        self.group_id = stored.group_id
        self.stored = stored
        self.context = context
        self.topics = planning.topics
        self.planner = self.PLANNER(stored, context, planning, memory)
        self.connections = MemberConnections()
        self._memory = memory

    # What the shard asks of any group.

    @property
    def state_timestamp(self) -> int:  # type: ignore[override]
        return self.stored.group.timestamp if self.is_empty else NO_TIMESTAMP

    @property
    def is_empty(self) -> bool:
        return not self.stored.members

    @property
    def is_idle(self) -> bool:
        return self.is_empty

    @property
    def is_rebalancing(self) -> bool:
        return self.stored.is_target_stale and not self.is_empty

    def subscribed_topics(self) -> Collection[str]:
        """The topics that its patterns match are those of the target assignment."""
        topics = self.context.view.image.topics_by_id
        assigned = (t for target in self.stored.targets.values() for t in target)
        return {topics[t].name for t in assigned if t in topics}.union(*self.stored.subscribers)

    def flush(self) -> None:
        """It has no state that the log lacks."""

    def delete(self) -> None:
        self.context.write([*self.stored.leftover_tombstones(), self.stored.epoch_record(None)])
        self.close()

    def close(self) -> None:
        self.planner.cancel()
        for member_id in self.stored.members:
            self._forget(member_id)

    # Members.

    def member(self, member_id: str) -> MemberMetadataValue:
        if member := self.stored.members.get(member_id):
            return member
        reason = f"Member {member_id[:1000]} is not a member of group {self.group_id[:1000]}."
        raise KafkaError(ErrorCode.UNKNOWN_MEMBER_ID, reason)

    def remove(self, member_ids: Collection[str], reason: str) -> None:
        """The new epoch goes first, so that a write which is cut short leaves nothing unread."""
        stored = self.stored
        records = [stored.next_epoch_record(self.context.wall_ms())]
        records += [record for each in member_ids for record in stored.member_tombstones(each)]
        try:
            self.context.write(records, atomic=False)
        finally:
            for member_id in member_ids:
                if member_id not in stored.members:
                    logger.info("Group %r loses member %r: %s", self.group_id, member_id, reason)
                    self._forget(member_id)
        if stored.members:
            self._go_on_without_some()
        else:
            self.planner.cancel()
            self.context.write([stored.target_epoch_record(TargetEpochValue(stored.group.epoch))])

    def _go_on_without_some(self) -> None:
        """Members have been removed, and others are left."""

    def _write_member(
        self, member_id: str, member: MemberMetadataValue, predecessor_id: str | None
    ) -> bool:
        """Say whether its subscription has changed."""
        stored, records = self.stored, []
        former_id = member_id if predecessor_id is None else predecessor_id
        self._check_names(member.topic_names, former_id)
        if size := stored.room_needed(member_id, member, former_id):
            self._memory.check_room(size)
        former = stored.members.get(former_id) or MemberMetadataValue()
        target = former_target = stored.targets.get(former_id, {})
        subscription = self.topics.subscription(member)
        if subscription != self.topics.subscription(former):
            # The next target may be a while, and it must not be given other topics meanwhile.
            target = self.topics.narrow(target, subscription)
        has_resubscribed = (member.topic_names, member.pattern) != (
            former.topic_names,
            former.pattern,
        ) or len(target) < len(former_target)
        assignor = self.planner.assignor(former.assignor, member.assignor)
        if has_resubscribed or assignor != self.planner.assignor():
            records.append(stored.next_epoch_record(self.context.wall_ms()))
        if former_id != member_id:
            if member_id in stored.members:
                reason = f"The member id {member_id[:1000]} belongs to another instance."
                raise KafkaError(ErrorCode.FENCED_INSTANCE_ID, reason)
            records += stored.member_tombstones(former_id)
        records.append(stored.member_record(member_id, member))
        if target != stored.targets.get(member_id, {}):
            records.append(stored.target_record(member_id, target))
        if predecessor_id is not None:
            fresh = replace(stored.assignment(former_id), epoch=JOIN_EPOCH, previous_epoch=0)
            records.append(stored.assignment_record(member_id, fresh))
        self.context.write(records)
        if former_id != member_id:
            self._forget(former_id)
        self.planner.recheck()
        return has_resubscribed

    def _check_names(self, names: tuple[str, ...], former_id: str) -> None:
        is_new = names not in self.stored.subscribers
        if is_new and self.stored.names_bytes_with(names, former_id) > NAMES_BYTES_MAX:
            reason = f"The members' lists of topics would take over {NAMES_BYTES_MAX} bytes."
            raise KafkaError(ErrorCode.GROUP_MAX_SIZE_REACHED, reason)

    # Deadlines.

    @abstractmethod
    def _session_timeout_ms(self, member: MemberMetadataValue) -> int: ...

    def keep_alive(self, member_id: str) -> None:
        timeout_ms = self._session_timeout_ms(self.stored.members[member_id])
        self._set_timer(member_id, "session", timeout_ms, "its session timed out")

    def _set_timer(self, member_id: str, name: str, timeout_ms: int, reason: str) -> None:
        expire = partial(self._expire, member_id, name, reason)
        self.context.set_timer((self.group_id, member_id, name), timeout_ms, expire)

    def _expire(self, member_id: str, name: str, reason: str) -> None:
        try:
            self.remove([member_id], reason)
        except KafkaError:
            if member_id in self.stored.members:
                self._set_timer(member_id, name, _RETRY_MS, reason)

    def _forget(self, member_id: str) -> None:
        self.context.cancel_timer((self.group_id, member_id, "session"))
        self.connections.forget(member_id)

    def __str__(self) -> str:
        return f"group {self.group_id!r}"
