"""Which groups there are, who is in one, and what each member owns, under each group protocol.

librdkafka answers with any login, so it is asked first. It leaves out queues, and the consumer
protocol's epochs and two of its states. Those are asked of the brokers directly, where that can be.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from confluent_kafka import ConsumerGroupState, ConsumerGroupType, KafkaError, KafkaException

from floodmark.admin.errors import BadInput
from floodmark.admin.kafka import direct, share_groups
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.retries import ignoring, retried
from floodmark.admin.offsets import Partition
from floodmark.protocol.messages.consumer_group_describe import ConsumerGroupDescribeRequest
from floodmark.protocol.messages.list_groups import ListGroupsRequest

SHARE = "share"

_LIST_GROUPS_VERSION = 5
_DESCRIBE_VERSION = 1
#: A consumer group that is assigning or reconciling, until a broker has said which.
_REBALANCING = "rebalancing"
_MEMBER_TYPES = {0: "classic", 1: "consumer"}


class ListedGroup(NamedTuple):
    name: str
    state: str
    type: str


class Member(NamedTuple):
    id: str
    client_id: str
    host: str
    instance_id: str | None
    #: Its own protocol. A consumer group has classic members while it migrates.
    type: str | None
    epoch: int | None
    assignment: list[Partition]
    #: What it is to have in the end. Only a consumer group knows.
    target: list[Partition] | None


class Membership(NamedTuple):
    state: str
    type: str
    assignor: str | None
    members: list[Member]
    #: librdkafka's `Node`.
    coordinator: Any
    epoch: int | None = None
    assignment_epoch: int | None = None
    #: Known only of a queue.
    subscribed: Collection[str] = ()

    @property
    def owners(self) -> dict[Partition, str]:
        return {partition: each.id for each in self.members for partition in each.assignment}

    @property
    def topics(self) -> set[str]:
        """A partition that is on its way to a member has no owner, and counts too."""
        targets = (partition for each in self.members for partition in each.target or ())
        return {topic for topic, _ in (*self.owners, *targets)}.union(self.subscribed)


def list_groups(connection: Connection) -> list[ListedGroup]:
    """It fails rather than leave out those of a broker that does not answer."""

    def complete_listing() -> Any:
        listing = connection.ask(connection.admin.list_consumer_groups)
        for error in listing.errors:
            raise error if isinstance(error, KafkaException) else KafkaException(error)
        return listing.valid

    groups = [ListedGroup(g.group_id, _state(g), _type(g)) for g in retried(complete_listing)]
    states: dict[str, str] = {}
    if any(group.state == _REBALANCING for group in groups):
        request = ListGroupsRequest(["Assigning", "Reconciling", "Stable"], ["consumer"])
        asked = [(node, request) for node in connection.brokers()]
        for answer in direct.ask_if_able(connection.settings, asked, _LIST_GROUPS_VERSION).values():
            states |= {group.group_id: group.group_state.lower() for group in answer.groups}
    groups = [group._replace(state=states.get(group.name, group.state)) for group in groups]
    try:
        queues = share_groups.list_states(connection)
    except BadInput as error:
        queues = {}
        connection.note(f"Queues are left out. {error}")
    return sorted(groups + [ListedGroup(name, state, SHARE) for name, state in queues.items()])


def find_membership(connection: Connection, name: str) -> Membership | None:
    found = None
    with ignoring(KafkaError.GROUP_ID_NOT_FOUND):
        found = connection.ask(connection.admin.describe_consumer_groups, [name])
    if found is None:
        return None
    if found.state == ConsumerGroupState.DEAD:
        return _find_queue(connection, name, found.coordinator)
    kind = _type(found)
    members = [
        Member(
            *(each.member_id, each.client_id, each.host, each.group_instance_id or None),
            type=None,
            epoch=None,
            assignment=_partitions(each.assignment),
            target=_partitions(each.target_assignment) if kind == "consumer" else None,
        )
        for each in found.members
    ]
    assignor = found.partition_assignor or None
    return Membership(_state(found), kind, assignor, members, found.coordinator)


def find_epochs(connection: Connection, name: str, known: Membership) -> Membership:
    """All is taken from the new answer, so that epochs and assignments are of one moment."""
    if known.type != "consumer":
        return known
    node = known.coordinator
    asked = [(node, ConsumerGroupDescribeRequest([name]))]
    response = direct.ask_if_able(connection.settings, asked, _DESCRIBE_VERSION).get(node.id)
    if response is None or (group := response.groups[0]).error_code:
        return known
    members = [
        Member(
            *(each.member_id, each.client_id, each.client_host, each.instance_id),
            type=_MEMBER_TYPES.get(each.member_type),
            epoch=each.member_epoch,
            assignment=_described(each.assignment),
            target=_described(each.target_assignment),
        )
        for each in group.members
    ]
    return known._replace(
        state=group.group_state.lower(),
        members=members,
        epoch=group.group_epoch,
        assignment_epoch=group.assignment_epoch,
    )


def _find_queue(connection: Connection, name: str, coordinator: Any) -> Membership | None:
    try:
        group = share_groups.describe(connection, name)
    except BadInput as error:
        connection.note(f"Whether '{name}' is a queue is unknown. {error}")
        return None
    if group is None:
        return None
    members = [
        Member(
            *(each.member_id, each.client_id, each.client_host, None),
            type=None,
            epoch=each.member_epoch,
            assignment=_described(each.assignment),
            target=None,
        )
        for each in group.members
    ]
    return Membership(
        *(group.group_state.lower(), SHARE, group.assignor_name or None, members, coordinator),
        epoch=group.group_epoch,
        assignment_epoch=group.assignment_epoch,
        subscribed={topic for each in group.members for topic in each.subscribed_topic_names},
    )


def _described(assignment: Any) -> list[Partition]:
    return sorted((t.topic_name, i) for t in assignment.topic_partitions for i in t.partitions)


def _type(group: Any) -> str:
    """A broker that names no type has only classic groups."""
    return "consumer" if group.type == ConsumerGroupType.CONSUMER else "classic"


def _state(group: Any) -> str:
    if group.state == ConsumerGroupState.UNKNOWN and _type(group) == "consumer":
        return _REBALANCING
    return str(group.state.name).lower()


def _partitions(assignment: Any) -> list[Partition]:
    return sorted((p.topic, p.partition) for p in assignment.topic_partitions) if assignment else []
