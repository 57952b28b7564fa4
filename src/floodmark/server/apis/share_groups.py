"""The APIs of a share group's members (KIP-932), which the feature `share.version` turns on."""

from floodmark.cluster.features import Feature
from floodmark.cluster.view import ClusterView
from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.group.share.heartbeat import ShareHeartbeat, share_refusal
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages import consumer_group_describe
from floodmark.protocol.messages.share_group_describe import (
    Assignment,
    DescribedGroup,
    Member,
    ShareGroupDescribeRequest,
    ShareGroupDescribeResponse,
    TopicPartitions,
)
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from floodmark.server.apis.consumer_groups import Describer
from floodmark.server.auth.acls import Operation, ResourceType
from floodmark.server.network.long_work import LongWork, Steps
from floodmark.server.requests.api import Api, Reply, check_repeats
from floodmark.server.requests.call import Call
from floodmark.server.requests.rules import Each, Every, On, on_name, refuse_outright


def check_is_on(view: ClusterView) -> None:
    if view.image.feature_level(Feature.SHARE_VERSION) < 1:
        reason = "The feature share.version is off. `floodmark features list` says why."
        raise KafkaError(ErrorCode.UNSUPPORTED_VERSION, reason)


class ShareGroupHeartbeatApi(Api):
    """A member joins, learns which partitions to fetch from, or leaves."""

    versions = range(1, 2)
    needs = (
        On(Operation.READ, ResourceType.GROUP, "group_id", refuse_outright),
        Every("subscribed_topic_names", on_name(Operation.DESCRIBE, ResourceType.TOPIC)),
    )

    view: ClusterView
    groups: GroupCoordinator

    def handle(self, call: Call, request: ShareGroupHeartbeatRequest) -> Reply:
        who = call.client_id, call.session.host, call.session.principal, call.connection
        heartbeat = ShareHeartbeat(request, *who)
        try:
            check_is_on(self.view)
            heartbeat.validate()
        except KafkaError as error:
            return share_refusal(error.code, error.message)
        return self.groups.share_heartbeat(heartbeat)


class ShareGroupDescribeApi(Api):
    """The epochs, members and assignments of share groups that this broker coordinates."""

    versions = range(1, 2)
    needs = Each("group_ids", on_name(Operation.DESCRIBE, ResourceType.GROUP), "groups")

    view: ClusterView
    groups: GroupCoordinator
    long_work: LongWork

    async def handle(
        self, call: Call, request: ShareGroupDescribeRequest
    ) -> ShareGroupDescribeResponse:
        names = request.group_ids
        check_repeats(names)
        try:
            check_is_on(self.view)
        except KafkaError as error:
            refused = [DescribedGroup(error.code, error.message, name) for name in names]
            return ShareGroupDescribeResponse(groups=refused)
        describer = Describer(self.view, self.groups, self.long_work, call)
        groups = await describer.describe(request, lambda shard, name: shard.share.group(name))
        return ShareGroupDescribeResponse(groups=await self.long_work.run(_as_share_groups(groups)))


def _as_share_groups(
    groups: list[consumer_group_describe.DescribedGroup],
) -> Steps[list[DescribedGroup]]:
    """A consumer group's description has all that a share group's does, and more."""
    converted = []
    for group in groups:
        members = []
        for each in group.members:
            topics = []
            for topic in each.assignment.topic_partitions if each.assignment else ():
                topics.append(TopicPartitions(topic.topic_id, topic.topic_name, topic.partitions))
                yield
            who = each.member_id, each.rack_id, each.member_epoch, each.client_id, each.client_host
            members.append(Member(*who, each.subscribed_topic_names, Assignment(topics)))
            yield
        converted.append(
            DescribedGroup(
                *(group.error_code, group.error_message, group.group_id, group.group_state),
                *(group.group_epoch, group.assignment_epoch, group.assignor_name),
                members,
                group.authorized_operations,
            )
        )
        yield
    return converted
