"""The requests about share groups, for which librdkafka has no calls.

They fail as its calls do, with a `KafkaException`, and with `BadInput` for a login that only
librdkafka has. A broker that is too old for them has no queues.
"""

from collections.abc import Callable
from typing import Any, cast

from confluent_kafka import KafkaError, KafkaException

from floodmark.admin.errors import Failure
from floodmark.admin.kafka import direct
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.retries import REQUEST_TIMEOUT_S, ignoring, retried
from floodmark.admin.offsets import Offsets, by_topic
from floodmark.protocol.messages import alter_share_group_offsets as altering
from floodmark.protocol.messages import describe_share_group_offsets as describing
from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.protocol.messages.list_groups import ListGroupsRequest
from floodmark.protocol.messages.share_group_describe import (
    DescribedGroup,
    ShareGroupDescribeRequest,
)
from floodmark.protocol.schema import Request

_Offsets = describing.DescribeShareGroupOffsetsResponseGroup

_ASK_AGAIN = [KafkaError._TRANSPORT]
_NO_QUEUES = KafkaError.UNSUPPORTED_VERSION
#: The first with a filter for types.
_LIST_GROUPS_VERSION = 5


def list_states(connection: Connection) -> dict[str, str]:
    """Each queue's state, by its name. It fails rather than leave out those of a silent broker."""

    def ask_all() -> dict[str, str]:
        states: dict[str, str] = {}
        for node in connection.brokers():
            with ignoring(_NO_QUEUES):
                request = ListGroupsRequest(types_filter=["share"])
                listing = _checked(_ask(connection, node, request, _LIST_GROUPS_VERSION))
                states |= {group.group_id: group.group_state.lower() for group in listing.groups}
        return states

    return retried(ask_all, also=_ASK_AGAIN)


def describe(connection: Connection, name: str) -> DescribedGroup | None:
    request = ShareGroupDescribeRequest([name])
    with ignoring(KafkaError.GROUP_ID_NOT_FOUND, KafkaError.INVALID_GROUP_ID, _NO_QUEUES):
        return cast(DescribedGroup, _ask_coordinator(connection, name, request, _only_group))
    return None


def describe_offsets(connection: Connection, name: str) -> _Offsets:
    """Of every partition that the queue has a state for, and that the user may describe."""
    asked = describing.DescribeShareGroupOffsetsRequestGroup(name, topics=None)
    request = describing.DescribeShareGroupOffsetsRequest([asked])
    return cast(_Offsets, _ask_coordinator(connection, name, request, _only_group))


def alter_offsets(connection: Connection, name: str, offsets: Offsets) -> None:
    """It creates a queue that does not exist."""
    topics = [
        altering.AlterShareGroupOffsetsRequestTopic(
            topic,
            [
                altering.AlterShareGroupOffsetsRequestPartition(i, offsets[topic, i])
                for i in indexes
            ],
        )
        for topic, indexes in by_topic(offsets).items()
    ]

    def first_refusal(response: Any) -> Any:
        answers = (answer for topic in response.responses for answer in topic.partitions)
        return next((answer for answer in answers if answer.error_code), response)

    with ignoring(_NO_QUEUES):
        request = altering.AlterShareGroupOffsetsRequest(name, topics)
        _ask_coordinator(connection, name, request, first_refusal)
        return
    raise Failure(f"The brokers at {connection.bootstrap} have no queues. Upgrade them.")


def _ask_coordinator(
    connection: Connection, name: str, request: Request, answer_in: Callable[[Any], Any]
) -> Any:
    def ask() -> Any:
        # librdkafka takes a queue for a group that does not exist, but finds its coordinator.
        node = connection.ask(connection.admin.describe_consumer_groups, [name]).coordinator
        return _checked(answer_in(_ask(connection, node, request, request.VERSIONS[0])))

    return retried(ask, also=_ASK_AGAIN)


def _ask(connection: Connection, node: Any, request: Request, version_min: int) -> Any:
    """In the highest version that both know. A broker hangs up on one that it does not know."""
    identity = direct.identity_of(connection.settings)

    def send(request: Request, version: int, timeout_s: float) -> Any:
        asked = {node.id: ((node.host, node.port), request)}
        response = direct.ask_each(identity, asked, version, timeout_s)[node.id]
        if isinstance(response, OSError):
            cause = f"Broker {node.id} cannot be asked about queues: {str(response) or 'no answer'}"
            raise KafkaException(KafkaError(KafkaError._TRANSPORT, cause))
        return response

    apis = send(ApiVersionsRequest(), 0, direct.READ_TIMEOUT_S).api_keys
    highest = next((api.max_version for api in apis if api.api_key == request.API_KEY), -1)
    if highest < version_min:
        raise KafkaException(KafkaError(_NO_QUEUES))
    return send(request, min(highest, request.VERSIONS[-1]), REQUEST_TIMEOUT_S)


def _only_group(response: Any) -> Any:
    return response.groups[0]


def _checked(answer: Any) -> Any:
    if not answer.error_code:
        return answer
    text = getattr(answer, "error_message", None)
    raise KafkaException(KafkaError(answer.error_code, *([text] if text else [])))
