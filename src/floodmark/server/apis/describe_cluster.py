"""DescribeCluster: the cluster's id and its brokers."""

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.describe_cluster import (
    DescribeClusterBroker,
    DescribeClusterRequest,
    DescribeClusterResponse,
)
from floodmark.server import cluster_facts
from floodmark.server.access import ANYONE
from floodmark.server.api import Api, Call

_BROKER_ENDPOINTS = 1
_CONTROLLER_ENDPOINTS = 2


def handle(call: Call, request: DescribeClusterRequest) -> DescribeClusterResponse:
    if request.endpoint_type != _BROKER_ENDPOINTS:
        known = request.endpoint_type == _CONTROLLER_ENDPOINTS
        code = ErrorCode.MISMATCHED_ENDPOINT_TYPE if known else ErrorCode.UNSUPPORTED_ENDPOINT_TYPE
        return DescribeClusterResponse(
            error_code=code, error_message="There are only broker endpoints."
        )
    image = call.broker.view.image
    brokers = [
        DescribeClusterBroker(*broker)
        for broker in cluster_facts.live_brokers(image, call.session.listener)
    ]
    if request.include_fenced_brokers:
        # A broker's address goes with its session.
        down = [node_id for node_id in image.members if node_id not in image.brokers]
        brokers += [DescribeClusterBroker(node_id, "", -1, is_fenced=True) for node_id in down]
    response = DescribeClusterResponse(
        cluster_id=image.cluster.cluster_id if image.cluster else "",
        controller_id=cluster_facts.controller_id(call.broker.view, call.session.listener),
        brokers=brokers,
    )
    if request.include_cluster_authorized_operations:
        response.cluster_authorized_operations = cluster_facts.cluster_operations(call)
    return response


API = Api(DescribeClusterRequest, range(0, 3), handle, ANYONE)
