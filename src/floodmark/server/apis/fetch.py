"""Fetch v4-18, from consumers and from followers."""

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.fetch import (
    FetchableTopicResponse,
    FetchRequest,
    FetchResponse,
    LeaderIdAndEpoch,
    NodeEndpoint,
    PartitionData,
)
from floodmark.replication.fetch_sessions import FetchSession, TopicKey
from floodmark.replication.serving import Answers, Fetch, FetchLimits
from floodmark.server.api import Api, Call
from floodmark.server.redirection import current_leader

_READ_COMMITTED = 1


async def handle(call: Call, request: FetchRequest) -> FetchResponse:
    broker = call.broker
    if request.cluster_id is not None and request.cluster_id != broker.storage.identity.cluster_id:
        return FetchResponse(error_code=ErrorCode.INCONSISTENT_CLUSTER_ID)
    try:
        session = broker.fetch_sessions.resolve(request, call.version)
        answers = await _serve(call, request, session)
    except KafkaError as error:
        return FetchResponse(error_code=error.code)
    if request.session_epoch <= 0:
        # Clients match a full response to their request by its order.
        answers = {i: answers[i] for i in session.interests.values() if i in answers}

    endpoints: dict[int, NodeEndpoint] = {}
    topics: list[FetchableTopicResponse] = []
    partitions: list[PartitionData] = []
    previous: TopicKey | None = None
    for interest, answer in answers.items():
        if interest.topic != previous:
            previous, partitions = interest.topic, []
            if isinstance(previous, str):
                topics.append(FetchableTopicResponse(topic=previous, partitions=partitions))
            else:
                topics.append(FetchableTopicResponse(topic_id=previous, partitions=partitions))
        if answer.error_code:
            _explain(call, interest.topic, answer, endpoints)
        elif request.isolation_level != _READ_COMMITTED:
            answer.aborted_transactions = None
        partitions.append(answer)
    return FetchResponse(0, 0, session.session_id, topics, list(endpoints.values()))


async def _serve(call: Call, request: FetchRequest, session: FetchSession) -> Answers:
    bytes_max = min(request.max_bytes, call.broker.view.settings.fetch_max_bytes)
    read_committed = request.isolation_level == _READ_COMMITTED and not session.follower
    bytes_min = min(request.min_bytes, bytes_max)
    limits = FetchLimits(request.max_wait_ms / 1000, bytes_min, bytes_max, read_committed)
    fetch = Fetch(call.broker.replicas, session, limits)
    if session.follower:
        # A follower that has more to ask for ends its long poll by sending another request.
        call.on_followed = fetch.hurry
        if call.is_followed:
            fetch.hurry()
    try:
        return await fetch.answer()
    finally:
        fetch.give_back() if session.session_id else session.close()


def _explain(
    call: Call, topic: TopicKey, answer: PartitionData, endpoints: dict[int, NodeEndpoint]
) -> None:
    image = call.broker.view.image
    found = current_leader(image, topic, answer.partition_index, answer.error_code)
    if found and call.version >= 16:
        leader, epoch = found
        answer.current_leader = LeaderIdAndEpoch(leader.node_id, epoch)
        endpoints[leader.node_id] = NodeEndpoint(
            leader.node_id, leader.host, leader.port, leader.rack
        )
    if answer.error_code == ErrorCode.KAFKA_STORAGE_ERROR and call.version < 6:
        answer.error_code = ErrorCode.NOT_LEADER_OR_FOLLOWER


API = Api(FetchRequest, range(4, 19), handle)
