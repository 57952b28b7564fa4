"""The response with which `fail_next` refuses a request, for any API."""

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.describe_log_dirs import (
    DescribeLogDirsRequest,
    DescribeLogDirsResponse,
    DescribeLogDirsResult,
)
from floodmark.protocol.messages.metadata import (
    MetadataRequest,
    MetadataRequestTopic,
    MetadataResponse,
    MetadataResponseBroker,
)
from floodmark.protocol.schema import Request, Response
from floodmark.server.api import Call
from floodmark.server.cluster_facts import live_brokers
from floodmark.server.refusals import Refuser


def api_name(request: type[Request]) -> str:
    # Some requests are served as a subclass with a name of its own.
    return request.RESPONSE.__name__.removesuffix("Response")


def refusal(call: Call, request: Request, error: ErrorCode) -> Response | None:
    """None if the response has no place for an error, as when the request names nothing."""
    image = call.broker.view.image
    if isinstance(request, DescribeLogDirsRequest):
        return DescribeLogDirsResponse(error_code=error, results=[DescribeLogDirsResult(error)])
    if isinstance(request, MetadataRequest) and request.topics is None:
        request = MetadataRequest([MetadataRequestTopic(name=name) for name in image.topics])
    refuser = Refuser(call.version, error)
    response: Response = refuser.refuse(request)
    if isinstance(response, MetadataResponse):
        # Clients discard a response without brokers, and would not see the error.
        response.brokers = [
            MetadataResponseBroker(*broker) for broker in live_brokers(image, call.session.listener)
        ]
        response.cluster_id = image.cluster.cluster_id if image.cluster else None
    return response if refuser.has_error else None
