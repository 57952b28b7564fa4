"""Decides what a ShareGroupHeartbeat means: a member joins, goes on, or leaves.

A member names its topics when it joins, when they change, and after an error.
"""

from dataclasses import dataclass, replace

from floodmark.coordinator.group.consumer.heartbeat import (
    NAME_LENGTH_MAX,
    ids_problem,
    names_problem,
)
from floodmark.coordinator.group.consumer.reconciliation import (
    JOIN_EPOCH,
    LEAVE_EPOCH,
    CurrentAssignment,
)
from floodmark.coordinator.group.consumer.records import MemberMetadataValue
from floodmark.coordinator.group.share.group import ShareGroup
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.share_group_heartbeat import (
    Assignment,
    ShareGroupHeartbeatRequest,
    ShareGroupHeartbeatResponse,
    TopicPartitions,
)

#: That of a UUID, as in Kafka.
MEMBER_ID_LENGTH_MAX = 36


@dataclass(frozen=True, slots=True)
class ShareHeartbeat:
    request: ShareGroupHeartbeatRequest
    client_id: str
    client_host: str
    principal: str
    #: A connection that this broker accepted later has a higher number.
    connection: int = 0

    def validate(self) -> None:
        """Refuse what no group could accept."""
        if problem := self._problem():
            raise KafkaError(ErrorCode.INVALID_REQUEST, problem)

    def _problem(self) -> str | None:
        request, names = self.request, self.request.subscribed_topic_names
        if request.member_epoch < LEAVE_EPOCH:
            return f"The member epoch cannot be {request.member_epoch}."
        if len(request.member_id) > MEMBER_ID_LENGTH_MAX:
            return f"A member's id may have {MEMBER_ID_LENGTH_MAX} characters."
        if request.member_epoch == JOIN_EPOCH and not names:
            return "A member that joins must give the names of topics."
        problem = ids_problem(
            member=request.member_id, group=request.group_id, rack=request.rack_id
        )
        return problem or names_problem(names or ())

    def applied_to(self, member: MemberMetadataValue) -> MemberMetadataValue:
        names = self.request.subscribed_topic_names
        return replace(
            member,
            rack_id=self.request.rack_id or member.rack_id,
            client_id=self.client_id[:NAME_LENGTH_MAX],
            client_host=f"/{self.client_host}",  # As Java prints an address.
            topic_names=member.topic_names if names is None else tuple(sorted(set(names))),
            principal=self.principal,
        )


def share_refusal(code: ErrorCode, reason: str | None = None) -> ShareGroupHeartbeatResponse:
    return ShareGroupHeartbeatResponse(error_code=code, error_message=reason)


def handle(group: ShareGroup, heartbeat: ShareHeartbeat) -> ShareGroupHeartbeatResponse:
    """Handle a request that has passed `ShareHeartbeat.validate`, or raise `KafkaError`."""
    request, stored = heartbeat.request, group.stored
    member_id, epoch = request.member_id, request.member_epoch
    if epoch == JOIN_EPOCH:
        group.check_room(member_id)
    else:
        group.member(member_id)
    group.connections.check_not_late(member_id, heartbeat.connection)
    if epoch == LEAVE_EPOCH:
        group.remove([member_id], "it left")
        return ShareGroupHeartbeatResponse(member_id=member_id, member_epoch=epoch)

    before = stored.assignment(member_id)
    if epoch not in (JOIN_EPOCH, before.epoch, before.previous_epoch):
        reason = f"The member is in epoch {before.epoch}, not {epoch}. It must join again."
        raise KafkaError(ErrorCode.FENCED_MEMBER_EPOCH, reason)
    member = heartbeat.applied_to(stored.members.get(member_id) or MemberMetadataValue())
    current = group.update(member_id, member)
    group.connections.note(member_id, heartbeat.connection)

    interval_ms = group.context.view.group_settings(group.group_id).share_heartbeat_interval_ms
    response = ShareGroupHeartbeatResponse(
        member_id=member_id, member_epoch=current.epoch, heartbeat_interval_ms=interval_ms
    )
    # One that repeats an old epoch has missed a reply, and any partitions that came with it.
    may_not_know = epoch != before.epoch or request.subscribed_topic_names is not None
    if may_not_know or (current is not before and _partitions(current) != _partitions(before)):
        topics = [TopicPartitions(*topic) for topic in _partitions(current).items()]
        response.assignment = Assignment(topics)
    return response


def _partitions(current: CurrentAssignment) -> dict[bytes, list[int]]:
    return {topic_id: sorted(indexes) for topic_id, indexes in current.assigned.items()}
