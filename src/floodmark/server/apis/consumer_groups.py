"""The APIs of the consumer group protocol (KIP-848), which the feature `group.version` turns on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from floodmark.cluster.features import Feature
from floodmark.cluster.view import ClusterView
from floodmark.coordinator.group.consumer.description import Description
from floodmark.coordinator.group.consumer.heartbeat import Heartbeat, heartbeat_refusal
from floodmark.coordinator.group.consumer.modern_group import ModernGroup
from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.group.shard import GroupCoordinatorShard
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.consumer_group_describe import (
    ConsumerGroupDescribeRequest,
    ConsumerGroupDescribeResponse,
    DescribedGroup,
)
from floodmark.protocol.messages.consumer_group_heartbeat import ConsumerGroupHeartbeatRequest
from floodmark.protocol.messages.share_group_describe import ShareGroupDescribeRequest
from floodmark.server.auth.acls import Operation, ResourceType
from floodmark.server.network.long_work import LongWork, Steps
from floodmark.server.requests.api import Api, Reply, check_repeats
from floodmark.server.requests.call import Call
from floodmark.server.requests.rules import Each, Every, On, on_name, refuse_outright

_OFF = "The feature group.version is off, so groups must use the classic protocol."


def _is_on(view: ClusterView) -> bool:
    return view.image.feature_level(Feature.GROUP_VERSION) >= 1


class ConsumerGroupHeartbeatApi(Api):
    """A member joins, reports what it owns, learns what it is to own, or leaves."""

    versions = range(0, 2)
    needs = (
        On(Operation.READ, ResourceType.GROUP, "group_id", refuse_outright),
        Every("subscribed_topic_names", on_name(Operation.DESCRIBE, ResourceType.TOPIC)),
    )

    view: ClusterView
    groups: GroupCoordinator

    def handle(self, call: Call, request: ConsumerGroupHeartbeatRequest) -> Reply:
        if not _is_on(self.view):
            return heartbeat_refusal(ErrorCode.UNSUPPORTED_VERSION, _OFF)
        who = call.client_id, call.session.host, call.session.principal, call.connection
        return self.groups.consumer_heartbeat(Heartbeat(request, call.version, *who))


class ConsumerGroupDescribeApi(Api):
    """The epochs, members and assignments of consumer groups that this broker coordinates."""

    versions = range(0, 2)
    needs = Each("group_ids", on_name(Operation.DESCRIBE, ResourceType.GROUP), "groups")

    view: ClusterView
    groups: GroupCoordinator
    long_work: LongWork

    async def handle(
        self, call: Call, request: ConsumerGroupDescribeRequest
    ) -> ConsumerGroupDescribeResponse:
        names = request.group_ids
        check_repeats(names)
        if not _is_on(self.view):
            refused = [DescribedGroup(ErrorCode.UNSUPPORTED_VERSION, _OFF, name) for name in names]
            return ConsumerGroupDescribeResponse(groups=refused)
        describer = Describer(self.view, self.groups, self.long_work, call)
        groups = await describer.describe(request, lambda shard, name: shard.consumer.group(name))
        return ConsumerGroupDescribeResponse(groups=groups)


@dataclass(frozen=True)
class Describer:
    """Describes consumer groups or share groups to one client."""

    _view: ClusterView
    _groups: GroupCoordinator
    _long_work: LongWork
    _call: Call

    async def describe(
        self,
        request: ConsumerGroupDescribeRequest | ShareGroupDescribeRequest,
        find: Callable[[GroupCoordinatorShard, str], ModernGroup],
    ) -> list[DescribedGroup]:
        def read(name: str, shard: GroupCoordinatorShard) -> Description | KafkaError:
            try:
                return Description(find(shard, name))
            except KafkaError as error:
                return error

        names = request.group_ids
        found = await self._long_work.gather(
            self._groups.submit(name, partial(read, name), KafkaError) for name in names
        )
        groups = []
        async for name, each in self._long_work.each(zip(names, found, strict=True)):
            if not name:
                group = DescribedGroup(ErrorCode.INVALID_GROUP_ID)
            elif isinstance(each, KafkaError):
                group = DescribedGroup(each.code, each.message, name)
            else:
                group = await self._long_work.run(self._spell_out(each))
            if request.include_authorized_operations and not group.error_code:
                group.authorized_operations = self._call.operations(ResourceType.GROUP, name)
            groups.append(group)
        return groups

    def _spell_out(self, description: Description) -> Steps[DescribedGroup]:
        """As in Kafka, a group that has a topic which the client may not see is refused whole."""
        call = self._call
        group = yield from description.spell_out(self._view.image)
        for member in group.members if call.authorizer.is_on else ():
            for assignment in filter(None, (member.assignment, member.target_assignment)):
                for topic in assignment.topic_partitions:
                    if not call.demand(Operation.DESCRIBE, ResourceType.TOPIC, topic.topic_name):
                        error = ErrorCode.TOPIC_AUTHORIZATION_FAILED
                        reason = "The group reads a topic that the client may not describe."
                        return DescribedGroup(error, reason, group.group_id)
                    yield
        return group
