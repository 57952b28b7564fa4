"""Decides what a ConsumerGroupHeartbeat means: a member joins, goes on, or leaves.

A member sends only what has changed since its last heartbeat, and everything after an error.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from floodmark.config import BrokerSettings
from floodmark.coordinator.group.consumer.group import ConsumerGroup
from floodmark.coordinator.group.consumer.reconciliation import (
    JOIN_EPOCH,
    LEAVE_EPOCH,
    STATIC_LEAVE_EPOCH,
    CurrentAssignment,
    Partitions,
    flatten,
)
from floodmark.coordinator.group.consumer.records import MemberMetadataValue
from floodmark.coordinator.runtime.records import fits
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.consumer_group_heartbeat import (
    Assignment,
    ConsumerGroupHeartbeatRequest,
    ConsumerGroupHeartbeatResponse,
    TopicPartitions,
)

#: They are checked, sorted and stored in one step. About as much fits a record.
TOPIC_NAMES_MAX = 30_000
TOPIC_CHARACTERS_MAX = 1_000_000
#: Characters that surely fit a record's string.
NAME_LENGTH_MAX = 8000


@dataclass(frozen=True, slots=True)
class Heartbeat:
    request: ConsumerGroupHeartbeatRequest
    version: int
    client_id: str
    client_host: str
    principal: str
    #: A connection that this broker accepted later has a higher number.
    connection: int = 0

    def validate(self, settings: BrokerSettings) -> None:
        """Refuse what no group could accept."""
        if problem := self._problem():
            raise KafkaError(ErrorCode.INVALID_REQUEST, problem)
        assignor, offered = self.request.server_assignor, settings.group_consumer_assignors
        if assignor is not None and assignor not in map(str.strip, offered.split(",")):
            reason = f"There is no assignor {assignor[:1000]}. This broker has: {offered}."
            raise KafkaError(ErrorCode.UNSUPPORTED_ASSIGNOR, reason)

    def _problem(self) -> str | None:
        request, epoch = self.request, self.request.member_epoch
        names, pattern = request.subscribed_topic_names, request.subscribed_topic_regex
        # In version 0 the coordinator names a member that joins, and later the member does.
        is_named = self.version >= 1 or epoch > JOIN_EPOCH or epoch == LEAVE_EPOCH
        if problem := ids_problem(
            member=request.member_id if is_named or request.member_id else None,
            group=request.group_id,
            instance=request.instance_id,
            rack=request.rack_id,
        ):
            return problem
        if epoch < STATIC_LEAVE_EPOCH:
            return f"The member epoch cannot be {epoch}."
        if epoch == STATIC_LEAVE_EPOCH and request.instance_id is None:
            return "Only a member with an instance id can leave for a while."
        if problem := names_problem(names or ()):
            return problem
        if not fits(pattern or ""):
            return "The pattern is too long."
        if epoch == JOIN_EPOCH:
            if request.rebalance_timeout_ms == -1:
                return "A member that joins must give its rebalance time-out."
            if request.topic_partitions is None or request.topic_partitions:
                return "A member that joins must give an empty list of the partitions that it owns."
            if names is None and pattern is None:
                return "A member that joins must give the names of topics, or a pattern."
        return None

    def applied_to(self, member: MemberMetadataValue) -> MemberMetadataValue:
        request, names = self.request, self.request.subscribed_topic_names
        timeout_ms, pattern = request.rebalance_timeout_ms, request.subscribed_topic_regex
        return replace(
            member,
            instance_id=request.instance_id or member.instance_id,
            rack_id=request.rack_id or member.rack_id,
            client_id=self.client_id[:NAME_LENGTH_MAX],
            client_host=f"/{self.client_host}",  # As Java prints an address.
            topic_names=member.topic_names if names is None else tuple(sorted(set(names))),
            pattern=member.pattern if pattern is None else pattern,
            rebalance_timeout_ms=member.rebalance_timeout_ms if timeout_ms == -1 else timeout_ms,
            assignor=request.server_assignor or member.assignor,
            classic=None,
            principal=self.principal,
        )

    def owned(self) -> Partitions | None:
        if self.request.topic_partitions is None:
            return None
        owned: dict[bytes, set[int]] = {}
        for topic in self.request.topic_partitions:
            owned.setdefault(topic.topic_id, set()).update(topic.partitions)
        return owned

    @property
    def is_full(self) -> bool:
        """Whether it has all the fields, as after an error or a lost reply."""
        request = self.request
        subscribes = (request.subscribed_topic_names, request.subscribed_topic_regex) != (
            None,
            None,
        )
        return (
            subscribes
            and request.rebalance_timeout_ms != -1
            and request.topic_partitions is not None
        )


def ids_problem(**ids: str | None) -> str | None:
    for kind, text in ids.items():
        if text is not None and not (text.strip() and fits(text)):
            return f"The {kind} id is empty or too long."
    return None


def names_problem(names: Sequence[str]) -> str | None:
    if len(names) > TOPIC_NAMES_MAX:
        return f"A member may name up to {TOPIC_NAMES_MAX} topics."
    if sum(map(len, names)) > TOPIC_CHARACTERS_MAX:
        return f"The names of a member's topics may have {TOPIC_CHARACTERS_MAX} characters."
    return None if all(map(fits, names)) else "A topic's name is too long."


def heartbeat_refusal(code: ErrorCode, reason: str | None = None) -> ConsumerGroupHeartbeatResponse:
    return ConsumerGroupHeartbeatResponse(error_code=code, error_message=reason)


def handle(
    group: ConsumerGroup, heartbeat: Heartbeat, member_id: str
) -> ConsumerGroupHeartbeatResponse:
    """Handle a request that has passed `Heartbeat.validate`, or raise `KafkaError`."""
    request, stored, epoch = heartbeat.request, group.stored, heartbeat.request.member_epoch
    owned, predecessor_id = heartbeat.owned(), None
    if epoch == JOIN_EPOCH:
        group.check_room(member_id, request.instance_id)
        predecessor_id = _predecessor(group, member_id, request.instance_id)
    else:
        group.identify(member_id, request.instance_id)
    group.connections.check_not_late(member_id, heartbeat.connection)
    if epoch < JOIN_EPOCH:
        if epoch == STATIC_LEAVE_EPOCH:
            group.suspend(member_id)
        else:
            group.remove([member_id], "it left")
        return ConsumerGroupHeartbeatResponse(member_id=member_id, member_epoch=epoch)

    before = stored.assignment(member_id)
    if epoch != JOIN_EPOCH:
        _check_epoch(before, epoch, owned)
    former = stored.members.get(predecessor_id or member_id) or MemberMetadataValue()
    member = heartbeat.applied_to(former)
    current = group.update(member_id, member, owned, predecessor_id=predecessor_id)
    group.connections.note(member_id, heartbeat.connection)

    interval_ms = group.context.view.group_settings(group.group_id).consumer_heartbeat_interval_ms
    response = ConsumerGroupHeartbeatResponse(
        member_id=member_id, member_epoch=current.epoch, heartbeat_interval_ms=interval_ms
    )
    # One that repeats an old epoch has missed a reply, and any partitions that came with it.
    has_missed_some = epoch != before.epoch and not _is_within(before.assigned, owned or {})
    has_changed = current is not before and current.assigned != before.assigned
    if epoch == JOIN_EPOCH or heartbeat.is_full or has_changed or has_missed_some:
        topics = [TopicPartitions(t, sorted(indexes)) for t, indexes in current.assigned.items()]
        response.assignment = Assignment(topics)
    return response


def _predecessor(group: ConsumerGroup, member_id: str, instance_id: str | None) -> str | None:
    """The member whose place a static one takes as it joins."""
    if instance_id is None or (holder := group.stored.static.get(instance_id)) is None:
        return None
    # A classic member does not say that it stops.
    if group.stored.assignment(holder).epoch == STATIC_LEAVE_EPOCH or group.member(holder).classic:
        return holder
    if holder == member_id:
        return None  # It was fenced, or the reply to its join was lost.
    reason = f"The instance id {instance_id[:1000]} is in use by member {holder[:1000]}."
    raise KafkaError(ErrorCode.UNRELEASED_INSTANCE_ID, reason)


def _check_epoch(current: CurrentAssignment, epoch: int, owned: Partitions | None) -> None:
    if epoch == current.epoch:
        return
    is_repeat = epoch == current.previous_epoch < current.epoch
    if not (is_repeat and owned is not None and _is_within(owned, current.assigned)):
        reason = (
            f"The member is in epoch {current.epoch}, not {epoch}. It must give up its partitions"
            " and join again."
        )
        raise KafkaError(ErrorCode.FENCED_MEMBER_EPOCH, reason)


def _is_within(some: Partitions, others: Partitions) -> bool:
    return all(index in others.get(topic_id, ()) for topic_id, index in flatten(some))
