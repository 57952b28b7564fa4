"""The response that refuses a request with a chosen error, for any API.

A response mirrors its request: an item for each topic, partition or group that was named, with the
same key. So one walk over the two layouts serves every API, given the names in which they differ.
"""

import dataclasses
from typing import Any

from floodmark.metadata.image import Image
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.describe_log_dirs import (
    DescribeLogDirsRequest,
    DescribeLogDirsResponse,
    DescribeLogDirsResult,
)
from floodmark.protocol.messages.fetch import FetchResponse
from floodmark.protocol.messages.metadata import (
    MetadataRequest,
    MetadataRequestTopic,
    MetadataResponse,
    MetadataResponseBroker,
)
from floodmark.protocol.schema import Request, Response, fields_of
from floodmark.server.cluster_facts import live_brokers

_ERROR_FIELDS = ("error_code", "partition_error_code")
_KEY_FIELDS = (
    *("name", "topic", "topic_id", "index", "partition", "partition_index", "partition_id"),
    *("group_id", "member_id", "key", "transactional_id", "producer_id"),
    *("resource_type", "resource_name"),
)
_UNKNOWN_FIELDS = ("base_offset", "high_watermark", "low_watermark", "committed_offset", "node_id")
#: What the request calls a field of the response, if not the same.
_ASKED_AS = {
    "responses": ("topic_data", "topics", "topic_names", "resources"),
    "results": ("topics", "groups_names", "resources"),
    "partition_responses": ("partition_data",),
    "partitions": ("partition_indexes",),
    "partition_index": ("partition",),
    "coordinators": ("coordinator_keys",),
    "transaction_states": ("transactional_ids",),
    "results_by_topic_v3_and_below": ("v3_and_below_topics",),
    "results_by_partition": ("partitions",),
    "replica_election_results": ("topic_partitions",),
    "partition_result": ("partitions",),
}
#: These responses keep their own error field for a few errors, and report others item by item.
_ERRORS_OF_THE_WHOLE: dict[type, tuple[ErrorCode, ...]] = {
    FetchResponse: (ErrorCode.FETCH_SESSION_ID_NOT_FOUND, ErrorCode.INVALID_FETCH_SESSION_EPOCH),
    MetadataResponse: (ErrorCode.REBOOTSTRAP_REQUIRED,),
}


def api_name(request: type[Request]) -> str:
    # Some requests are served as a subclass with a name of its own.
    return request.RESPONSE.__name__.removesuffix("Response")


def refusal(request: Request, version: int, error: ErrorCode, image: Image) -> Response | None:
    """None if the response has no place for an error, as when the request names nothing."""
    if isinstance(request, DescribeLogDirsRequest):
        return DescribeLogDirsResponse(error_code=error, results=[DescribeLogDirsResult(error)])
    if isinstance(request, MetadataRequest) and request.topics is None:
        request = MetadataRequest([MetadataRequestTopic(name=name) for name in image.topics])
    mirror = _Mirror(version, error)
    response: Response = mirror.answer(request.RESPONSE, request)
    if isinstance(response, MetadataResponse):
        # Clients discard a response without brokers, and would not see the error.
        response.brokers = [
            MetadataResponseBroker(broker.node_id, broker.host, broker.port, broker.rack)
            for broker in live_brokers(image)
        ]
        response.cluster_id = image.cluster.cluster_id if image.cluster else None
    return response if mirror.has_error else None


class _Mirror:
    def __init__(self, version: int, error: ErrorCode) -> None:
        self._version = version
        self._error = error
        self.has_error = False

    def answer(self, kind: type, asked: object) -> Any:
        """`asked` is the matching part of the request: a structure, or a bare key."""
        values: dict[str, object] = {}
        bare_keys = [] if dataclasses.is_dataclass(asked) else [asked]
        for name, layout, _ in fields_of(kind):
            if not layout.since <= self._version <= layout.until:
                continue
            if name in _ERROR_FIELDS:
                if self._error in _ERRORS_OF_THE_WHOLE.get(kind, (self._error,)):
                    values[name], self.has_error = self._error, True
            elif name in _UNKNOWN_FIELDS:
                values[name] = -1
            elif name in _KEY_FIELDS:
                if key := bare_keys.pop() if bare_keys else _find(asked, name):
                    values[name] = key
            elif isinstance(layout.kind, list) and name != "configs":
                items = _find(asked, name) or ()
                values[name] = [self.answer(layout.kind[0], item) for item in items]
        return kind(**values)


def _find(asked: object, name: str) -> Any:
    if not dataclasses.is_dataclass(asked):
        return None
    found = (getattr(asked, each, None) for each in (name, *_ASKED_AS.get(name, ())))
    return next(filter(None, found), None)
