"""A consumer group: its members' comings and goings, their deadlines, and who may commit.

All that it decides goes through the log, and only its timers are in memory. A member keeps its
partitions from every other member until it has given them up or is removed.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import StrEnum
from functools import partial

from floodmark.coordinator.group.classic.join import PENDING_MEMBERS_MAX
from floodmark.coordinator.group.consumer.modern_group import ModernGroup
from floodmark.coordinator.group.consumer.planner import Planning
from floodmark.coordinator.group.consumer.reconciliation import (
    STABLE,
    STATIC_LEAVE_EPOCH,
    UNRELEASED,
    UNREVOKED,
    CurrentAssignment,
    PartitionKey,
    Partitions,
    flatten,
    reconcile,
)
from floodmark.coordinator.group.consumer.records import MemberMetadataValue
from floodmark.coordinator.group.consumer.stored import StoredGroup
from floodmark.coordinator.group.groups import CONSUMER, Committer
from floodmark.coordinator.group.memory import MemberMemory, pending_bytes
from floodmark.coordinator.runtime.shard import ShardContext
from floodmark.protocol.errors import ErrorCode, KafkaError


class ConsumerGroupState(StrEnum):
    EMPTY = "Empty"
    #: The target assignment is older than the group's epoch.
    ASSIGNING = "Assigning"
    #: Some member has yet to reach its target.
    RECONCILING = "Reconciling"
    STABLE = "Stable"


class Duty(StrEnum):
    """What a member must do within its rebalance time-out. The last two are a classic one's."""

    REVOKE = "give up its partitions"
    JOIN = "join the rebalance"
    SYNC = "ask for its assignment"


class ConsumerGroup(ModernGroup):
    TYPE = "consumer"
    protocol_type = CONSUMER

    def __init__(
        self,
        stored: StoredGroup,
        context: ShardContext,
        planning: Planning,
        memory: MemberMemory,
        on_removal: Callable[["ConsumerGroup"], object],
    ) -> None:
        super().__init__(stored, context, planning, memory)
        #: Ids that classic members were given with MEMBER_ID_REQUIRED, and have yet to use.
        self.pending: dict[str, None] = {}
        self._on_removal = on_removal
        self._duties: dict[str, Duty] = {}
        for member_id, member in stored.members.items():
            self.keep_alive(member_id)
            if stored.assignment(member_id).state == UNREVOKED and not member.classic:
                self.expect(member_id, Duty.REVOKE)

    # What the shard asks of any group.

    @property
    def state(self) -> ConsumerGroupState:  # type: ignore[override]
        stored, epoch = self.stored, self.stored.target_epoch.epoch
        if not stored.members:
            return ConsumerGroupState.EMPTY
        if stored.is_target_stale:
            return ConsumerGroupState.ASSIGNING
        if all(stored.assignment(each).is_reconciled_to(epoch) for each in stored.members):
            return ConsumerGroupState.STABLE
        return ConsumerGroupState.RECONCILING

    def validate_offset_commit(
        self, committer: Committer, partitions: Iterable[PartitionKey], *, in_transaction: bool
    ) -> None:
        member_id, epoch = committer.member_id, committer.generation
        # A producer from before KIP-447 names no member, and is fenced by its epoch alone.
        if (epoch < 0 and self.is_empty) or (in_transaction and committer == Committer()):
            return
        member, current = self.member(member_id), self.stored.assignment(member_id)
        if not member.classic and not committer.knows_member_epochs:
            raise KafkaError(ErrorCode.UNSUPPORTED_VERSION)
        if epoch == current.epoch:
            return
        # An older epoch will do for partitions that the member has held ever since (KIP-1251).
        held_since = (current.held_since(*partition) for partition in partitions)
        if epoch > current.epoch or any(since is None or since > epoch for since in held_since):
            raise _wrong_epoch(member)

    def validate_offset_fetch(self, member_id: str | None, epoch: int) -> None:
        if member_id is not None or epoch >= 0:
            member = self.member(member_id or "")
            if epoch != self.stored.assignment(member_id or "").epoch:
                raise _wrong_epoch(member)

    def close(self) -> None:
        for member_id in list(self.pending):
            self.drop_pending(member_id)
        super().close()

    # Members.

    def identify(self, member_id: str, instance_id: str | None) -> MemberMetadataValue:
        """The member that a request speaks for, unless it has been removed or replaced."""
        if instance_id is not None:
            if instance_id not in self.stored.static:
                reason = f"No member of the group has the instance id {instance_id[:1000]}."
                raise KafkaError(ErrorCode.UNKNOWN_MEMBER_ID, reason)
            if self.stored.static[instance_id] != member_id:
                reason = f"Another member has taken over the instance id {instance_id[:1000]}."
                raise KafkaError(ErrorCode.FENCED_INSTANCE_ID, reason)
        return self.member(member_id)

    def check_room(self, member_id: str, instance_id: str | None) -> None:
        if member_id not in self.stored.members and instance_id not in self.stored.static:
            check_size(len(self.stored.members) + 1, self.context)

    def add_pending(self, member_id: str, timeout_ms: int) -> None:
        self._memory.check_room(pending_bytes(member_id))
        if len(self.pending) >= PENDING_MEMBERS_MAX:
            self.drop_pending(next(iter(self.pending)))
        self.pending[member_id] = None
        self._memory.used += pending_bytes(member_id)
        expire = partial(self.drop_pending, member_id)
        self.context.set_timer((self.group_id, member_id, "pending"), timeout_ms, expire)

    def drop_pending(self, member_id: str) -> None:
        if member_id in self.pending:
            del self.pending[member_id]
            self._memory.used -= pending_bytes(member_id)
        self.context.cancel_timer((self.group_id, member_id, "pending"))

    def update(
        self,
        member_id: str,
        member: MemberMetadataValue,
        owned: Partitions | None,
        *,
        predecessor_id: str | None = None,
    ) -> CurrentAssignment:
        """Store what a member says of itself, and take it a step towards its target.

        With a predecessor, it is a static member that has restarted and takes that one's place.
        """
        stored, has_resubscribed = self.stored, False
        if predecessor_id is not None or member != stored.members.get(member_id):
            has_resubscribed = self._write_member(member_id, member, predecessor_id)
        self.keep_alive(member_id)
        self.planner.advance()

        current = stored.assignment(member_id)
        new = reconcile(
            current,
            stored.targets.get(member_id, {}),
            stored.target_epoch.epoch,
            owned,
            stored.holders.__getitem__,
            has_resubscribed=has_resubscribed,
        )
        if new is not current and new != current:
            for partition in flatten(new.assigned):
                is_free = (
                    not stored.holders[partition] or current.held_since(*partition) is not None
                )
                assert is_free, f"{self} would give {partition} to a second member"
            self.context.write([stored.assignment_record(member_id, new)])
        if not member.classic:
            if new.state != UNREVOKED or new.revoking != current.revoking:
                self.excuse(member_id)
            if new.state == UNREVOKED:
                self.expect(member_id, Duty.REVOKE)
        return new

    def suspend(self, member_id: str) -> None:
        """A static member has stopped. Its partitions wait for it until its session ends."""
        current = self.stored.assignment(member_id)
        state = STABLE if current.state == STABLE else UNRELEASED
        away = replace(current, epoch=STATIC_LEAVE_EPOCH, state=state, revoking={})
        self.context.write([self.stored.assignment_record(member_id, away)])
        self.excuse(member_id)

    def _go_on_without_some(self) -> None:
        self._on_removal(self)

    # Deadlines.

    def _session_timeout_ms(self, member: MemberMetadataValue) -> int:
        if member.classic:
            return member.classic.session_timeout_ms
        return self.context.view.group_settings(self.group_id).consumer_session_timeout_ms

    def expect(self, member_id: str, duty: Duty) -> None:
        """Start the member's rebalance time-out, unless it is running for this duty already."""
        if self._duties.get(member_id) is not duty:
            self._duties[member_id] = duty
            timeout_ms = self.stored.members[member_id].rebalance_timeout_ms
            self._set_timer(member_id, "duty", timeout_ms, f"it did not {duty} in time")

    def excuse(self, member_id: str) -> None:
        if self._duties.pop(member_id, None):
            self.context.cancel_timer((self.group_id, member_id, "duty"))

    def _forget(self, member_id: str) -> None:
        self.excuse(member_id)
        super()._forget(member_id)


def check_size(size: int, context: ShardContext) -> None:
    if size > (size_max := context.view.settings.group_consumer_max_size):
        reason = f"The group has {size_max} members, which is group.consumer.max.size."
        raise KafkaError(ErrorCode.GROUP_MAX_SIZE_REACHED, reason)


def _wrong_epoch(member: MemberMetadataValue) -> KafkaError:
    is_classic = member.classic is not None
    return KafkaError(ErrorCode.ILLEGAL_GENERATION if is_classic else ErrorCode.STALE_MEMBER_EPOCH)
