"""The APIs of a share group's members (KIP-932), which the feature `share.version` turns on."""

from typing import Any, cast

from floodmark.cluster.features import Feature
from floodmark.cluster.view import ClusterView
from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.group.share.heartbeat import ShareHeartbeat, share_refusal
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.share_group_describe import (
    DescribedGroup,
    ShareGroupDescribeRequest,
    ShareGroupDescribeResponse,
)
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from floodmark.server.apis.consumer_groups import Describer
from floodmark.server.auth.acls import Operation, ResourceType
from floodmark.server.network.long_work import LongWork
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
        # The codec goes by the names of fields, and a consumer group's description has them all.
        return ShareGroupDescribeResponse(groups=cast(Any, groups))
