"""A share group's members, which may all read the same partition.

The partitions' leaders lock each record, so an assignment only spreads the load. A member takes
its target at its next heartbeat, and has nothing to give up first.
"""

from enum import StrEnum

from floodmark.coordinator.group.consumer.assignors import GroupSpec
from floodmark.coordinator.group.consumer.backlog import Work
from floodmark.coordinator.group.consumer.modern_group import ModernGroup
from floodmark.coordinator.group.consumer.planner import Planner
from floodmark.coordinator.group.consumer.reconciliation import CurrentAssignment
from floodmark.coordinator.group.consumer.records import MemberMetadataValue
from floodmark.coordinator.group.consumer.stored import Target
from floodmark.coordinator.group.share.assignor import SIMPLE, assign_simply
from floodmark.protocol.errors import ErrorCode, KafkaError


class ShareGroupState(StrEnum):
    EMPTY = "Empty"
    STABLE = "Stable"


class SharePlanner(Planner):
    def assignor(self, leaving: str | None = None, joining: str | None = None) -> str:
        return SIMPLE

    def _assign(self, assignor: str, spec: GroupSpec) -> Work[list[Target]]:
        return assign_simply(spec)

    def _interval_ms(self) -> int:
        return self._context.view.group_settings(self._stored.group_id).share_assignment_interval_ms


class ShareGroup(ModernGroup):
    TYPE = "share"
    HAS_OFFSETS = False
    PLANNER = SharePlanner
    protocol_type = "share"

    @property
    def state(self) -> ShareGroupState:  # type: ignore[override]
        return ShareGroupState.EMPTY if self.is_empty else ShareGroupState.STABLE

    def check_room(self, member_id: str) -> None:
        members, size_max = self.stored.members, self.context.view.settings.group_share_max_size
        if member_id not in members and len(members) >= size_max:
            reason = f"The group has {size_max} members, which is group.share.max.size."
            raise KafkaError(ErrorCode.GROUP_MAX_SIZE_REACHED, reason)

    def update(self, member_id: str, member: MemberMetadataValue) -> CurrentAssignment:
        """Store what a member says of itself, and give it its target."""
        stored, has_resubscribed = self.stored, False
        if member != stored.members.get(member_id):
            has_resubscribed = self._write_member(member_id, member, None)
        self.keep_alive(member_id)
        self.planner.advance()

        current, epoch = stored.assignment(member_id), stored.target_epoch.epoch
        if current.epoch != epoch or has_resubscribed:
            target = stored.targets.get(member_id, {})
            assigned = {t: dict.fromkeys(indexes, epoch) for t, indexes in target.items()}
            previous_epoch = current.previous_epoch if current.epoch == epoch else current.epoch
            new = CurrentAssignment(epoch, previous_epoch, assigned=assigned)
            if new != current:
                self.context.write([stored.assignment_record(member_id, new)])
        return stored.assignment(member_id)

    def _session_timeout_ms(self, member: MemberMetadataValue) -> int:
        return self.context.view.group_settings(self.group_id).share_session_timeout_ms
