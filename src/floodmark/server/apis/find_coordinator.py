"""FindCoordinator: the leader of a group's partition of the offsets topic, made on first use."""

from floodmark.metadata.model import OFFSETS_TOPIC, Registration
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.find_coordinator import (
    Coordinator,
    FindCoordinatorRequest,
    FindCoordinatorResponse,
)
from floodmark.server.api import Api, Call

GROUP = 0
TRANSACTION = 1
#: Long enough for a new topic to get its leaders, so that the first client need not retry.
LEADER_WAIT_S = 2.0


async def handle(call: Call, request: FindCoordinatorRequest) -> FindCoordinatorResponse:
    keys = request.coordinator_keys if call.version >= 4 else [request.key]
    try:
        _check_key_type(request.key_type)
        await _create_topic(call)
    except KafkaError as error:
        found = [Coordinator(key, -1, "", -1, error.code, error.message) for key in keys]
    else:
        await call.broker.view.until(lambda: all(_is_up(call, k) for k in keys), LEADER_WAIT_S)
        found = [_coordinator(call, key) for key in keys]
    if call.version >= 4:
        return FindCoordinatorResponse(coordinators=found)
    (only,) = found
    return FindCoordinatorResponse(
        error_code=only.error_code,
        error_message=only.error_message,
        node_id=only.node_id,
        host=only.host,
        port=only.port,
    )


def _check_key_type(key_type: int) -> None:
    if key_type == TRANSACTION:
        # librdkafka retries all but authorization errors, and Java shows the message for this one.
        reason = "This broker does not support transactions. Unset transactional.id."
        raise KafkaError(ErrorCode.CLUSTER_AUTHORIZATION_FAILED, reason)
    if key_type != GROUP:
        reason = f"This broker coordinates consumer groups, but not keys of type {key_type}."
        raise KafkaError(ErrorCode.INVALID_REQUEST, reason)


async def _create_topic(call: Call) -> None:
    if OFFSETS_TOPIC in call.broker.view.image.topics:
        return
    try:
        await call.broker.administration.create_topic(OFFSETS_TOPIC)
    except KafkaError as error:
        if error.code != ErrorCode.TOPIC_ALREADY_EXISTS:
            reason = f"Cannot create {OFFSETS_TOPIC}: {error}"
            raise KafkaError(ErrorCode.COORDINATOR_NOT_AVAILABLE, reason) from None


def _leader(call: Call, key: str) -> Registration | None:
    image = call.broker.view.image
    if (topic := image.topics.get(OFFSETS_TOPIC)) is None:
        return None
    partition = call.broker.groups.partition_for(key)
    state = image.partitions.get(PartitionId(topic.topic_id, partition))
    return image.brokers.get(state.leader) if state else None


def _is_up(call: Call, key: str) -> bool:
    """Whether there is a leader which, if it is this broker, has taken up the partition."""
    leader, groups = _leader(call, key), call.broker.groups
    if leader and leader.node_id == call.broker.node_id:
        return groups.partition_for(key) in groups.led
    return leader is not None


def _coordinator(call: Call, key: str) -> Coordinator:
    if leader := _leader(call, key):
        return Coordinator(key, leader.node_id, leader.host, leader.port)
    reason = f"The group's partition of {OFFSETS_TOPIC} has no leader."
    return Coordinator(key, -1, "", -1, ErrorCode.COORDINATOR_NOT_AVAILABLE, reason)


API = Api(FindCoordinatorRequest, range(0, 7), handle)
