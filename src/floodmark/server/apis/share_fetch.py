"""ShareFetch and ShareAcknowledge, v1-2. What a member gets is decided in `coordinator/share/`."""

import asyncio
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from floodmark.cluster.view import ClusterView
from floodmark.coordinator.group.share.heartbeat import MEMBER_ID_LENGTH_MAX
from floodmark.coordinator.share.acknowledgements import Batch, Outcomes, acknowledge
from floodmark.coordinator.share.delayed_fetch import DelayedShareFetch, FetchLimits
from floodmark.coordinator.share.manager import SharePartitionManager
from floodmark.coordinator.share.sessions import (
    CLOSING_EPOCH,
    CONNECTION_PARTITIONS_MAX,
    OPENING_EPOCH,
    SessionKey,
    ShareSession,
    ShareSessionCache,
)
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages import share_acknowledge, share_fetch
from floodmark.protocol.messages.share_acknowledge import (
    ShareAcknowledgeRequest,
    ShareAcknowledgeResponse,
)
from floodmark.protocol.messages.share_fetch import ShareFetchRequest, ShareFetchResponse
from floodmark.runtime.tasks import paced
from floodmark.server.apis.endpoints import BrokerEndpoint, current_leader
from floodmark.server.apis.share_groups import check_is_on
from floodmark.server.auth.acls import Operation, ResourceType
from floodmark.server.requests.api import Api, Reply
from floodmark.server.requests.call import Call
from floodmark.server.requests.charges import FETCH
from floodmark.server.requests.rules import OnCluster, When, Whole, refuse_outright, verdict

ShareRequest = ShareFetchRequest | ShareAcknowledgeRequest

_BATCH_OPTIMIZED, _RECORD_LIMIT = 0, 1


def _may_read_group(call: Call, request: ShareRequest) -> ErrorCode:
    if request.group_id is None:
        return ErrorCode.INVALID_REQUEST
    return verdict(call, Operation.READ, ResourceType.GROUP, request.group_id)


_READS_GROUP = Whole(_may_read_group, refuse_outright)


class ShareFetchApi(Api):
    """A session has partitions that its request omits, so each is authorized as it is used."""

    versions = range(1, 3)
    needs = _READS_GROUP

    view: ClusterView
    manager: SharePartitionManager
    sessions: ShareSessionCache

    async def handle(self, call: Call, request: ShareFetchRequest) -> ShareFetchResponse:
        try:
            session = self._session(call, request)
            if request.share_session_epoch != CLOSING_EPOCH:
                await self._update(session, request)
        except KafkaError as error:
            if error.code == ErrorCode.SHARE_SESSION_LIMIT_REACHED:
                await asyncio.sleep(request.max_wait_ms / 1000)  # Its client would ask at once.
            return ShareFetchResponse(error_code=error.code, error_message=error.message)
        outcomes = await _acknowledge(self.manager, self.sessions, call, session, request)
        check_rights = functools.partial(_check_rights, call)
        limits = await self._limits(call, session, request)
        fetch = DelayedShareFetch(self.manager, session, limits, call.reader, check_rights)
        if not session.is_closed:
            await fetch.run()
        if fetch.deliveries:
            session.turn = math.inf

        is_opening = request.share_session_epoch == OPENING_EPOCH
        listed = (*(session.partitions if is_opening else ()), *outcomes, *fetch.refusals)
        answers: dict[PartitionId, share_fetch.PartitionData] = {}
        leaders: dict[int, BrokerEndpoint] = {}
        keys = dict.fromkeys((*listed, *fetch.deliveries))
        async for key in paced(keys, self.manager.replicas.clock):
            answer = answers[key] = share_fetch.PartitionData(key.partition)
            answer.error_code = _as_fetch_error(fetch.refusals.get(key, ErrorCode.NONE))
            answer.acknowledge_error_code, answer.acknowledge_error_message = await _result(
                outcomes.get(key)
            )
            errors = answer.error_code, answer.acknowledge_error_code
            hint = _leader_hint(self.view, call, key, errors, leaders)
            answer.current_leader = share_fetch.LeaderIdAndEpoch(*hint)
            if delivery := fetch.deliveries.get(key):
                answer.records = b"".join(delivery.batches)
                pieces = delivery.pieces(0 if limits.is_exact else request.batch_size)
                answer.acquired_records = [
                    share_fetch.AcquiredRecords(first, end - 1, count)
                    for first, end, count in pieces
                ]
        return ShareFetchResponse(
            acquisition_lock_timeout_ms=_lock_ms(self.view, session),
            responses=[share_fetch.ShareFetchableTopicResponse(*t) for t in _by_topic(answers)],
            node_endpoints=[share_fetch.NodeEndpoint(*leader) for leader in leaders.values()],
        )

    def _session(self, call: Call, request: ShareFetchRequest) -> ShareSession:
        key = _session_key(self.view, call, request)
        asks = request.max_wait_ms, request.min_bytes, request.max_bytes, request.max_records
        is_known_mode = request.share_acquire_mode in (_BATCH_OPTIMIZED, _RECORD_LIMIT)
        if (request.is_renew_ack and any(asks)) or not is_known_mode:
            raise KafkaError(ErrorCode.INVALID_REQUEST)
        if request.share_session_epoch != OPENING_EPOCH:
            return self.sessions.resume(key, request.share_session_epoch)
        if any(batches for _, batches in _named(request)):
            raise KafkaError(ErrorCode.INVALID_REQUEST)
        return self.sessions.open(key, call.connection)

    async def _update(self, session: ShareSession, request: ShareFetchRequest) -> None:
        clock = self.manager.replicas.clock
        async for key, _ in paced(_named(request), clock):
            self.sessions.add(session, key)
        if request.share_session_epoch != OPENING_EPOCH:
            topics = request.forgotten_topics_data
            forgotten = (PartitionId(t.topic_id, index) for t in topics for index in t.partitions)
            async for key in paced(forgotten, clock):
                self.sessions.forget(session, key)

    async def _limits(
        self, call: Call, session: ShareSession, request: ShareFetchRequest
    ) -> FetchLimits:
        bytes_max = min(request.max_bytes, self.view.settings.fetch_max_bytes)
        wait_max_s = max(request.max_wait_ms / 1000, 0)
        if request.share_session_epoch == CLOSING_EPOCH:
            wait_max_s = 0
        if charges := call.charges:
            # It sits out its quota here. If it were muted, its acknowledgements would go unread
            # while its locks ran out. Debts that others run up meanwhile do not put its turn off.
            now = self.manager.replicas.clock.monotonic()
            session.turn = min(session.turn, now + charges.debt_s(FETCH))
            left_s = max(session.turn - now, 0)
            charges.has_waited, charges.held_s = True, min(left_s, wait_max_s)
            await asyncio.sleep(charges.held_s)
            bytes_max = 0 if left_s > wait_max_s else charges.fetch_bytes_max(bytes_max)
            wait_max_s -= charges.held_s
        if request.min_bytes <= 0:
            wait_max_s = 0
        is_exact = request.share_acquire_mode == _RECORD_LIMIT
        return FetchLimits(wait_max_s, request.min_bytes, bytes_max, request.max_records, is_exact)


class ShareAcknowledgeApi(Api):
    """It also carries the delivery state that a partition's leader sends to a coordinator."""

    versions = range(1, 3)
    needs = (
        When(
            lambda call, request: request.state_request,
            OnCluster(Operation.CLUSTER_ACTION, refuse=refuse_outright),
        ),
        When(lambda call, request: not request.state_request, _READS_GROUP),
    )

    view: ClusterView
    manager: SharePartitionManager
    sessions: ShareSessionCache

    def handle(self, call: Call, request: ShareAcknowledgeRequest) -> Reply:
        if not request.state_request:
            return self._answer(call, request)
        if call.charges:
            call.charges.is_exempt = True
        return self.manager.persister.serve(request)

    async def _answer(
        self, call: Call, request: ShareAcknowledgeRequest
    ) -> ShareAcknowledgeResponse:
        try:
            session_key = _session_key(self.view, call, request)
            if request.share_session_epoch == OPENING_EPOCH:
                raise KafkaError(ErrorCode.INVALID_SHARE_SESSION_EPOCH)
            session = self.sessions.resume(session_key, request.share_session_epoch)
        except KafkaError as error:
            return ShareAcknowledgeResponse(error_code=error.code, error_message=error.message)
        outcomes = await _acknowledge(self.manager, self.sessions, call, session, request)
        answers: dict[PartitionId, share_acknowledge.PartitionData] = {}
        leaders: dict[int, BrokerEndpoint] = {}
        async for key, outcome in paced(outcomes.items(), self.manager.replicas.clock):
            code, message = await _result(outcome)
            hint = _leader_hint(self.view, call, key, [code], leaders)
            answers[key] = share_acknowledge.PartitionData(
                key.partition, code, message, share_acknowledge.LeaderIdAndEpoch(*hint)
            )
        topics = _by_topic(answers)
        return ShareAcknowledgeResponse(
            acquisition_lock_timeout_ms=_lock_ms(self.view, session),
            responses=[share_acknowledge.ShareAcknowledgeTopicResponse(*each) for each in topics],
            node_endpoints=[share_acknowledge.NodeEndpoint(*each) for each in leaders.values()],
        )


def _session_key(view: ClusterView, call: Call, request: ShareRequest) -> SessionKey:
    check_is_on(view)
    group_id, member_id = request.group_id, request.member_id
    if group_id is None or not member_id or len(member_id) > MEMBER_ID_LENGTH_MAX:
        raise KafkaError(ErrorCode.INVALID_REQUEST)
    if sum(len(topic.partitions) for topic in request.topics) > CONNECTION_PARTITIONS_MAX:
        reason = f"A request may name {CONNECTION_PARTITIONS_MAX} partitions."
        raise KafkaError(ErrorCode.SHARE_SESSION_LIMIT_REACHED, reason)
    return SessionKey(call.session.principal, group_id, member_id)


def _named(request: ShareRequest) -> Iterator[tuple[PartitionId, Sequence[Batch]]]:
    """Each partition, with its batches of acknowledgements."""
    for topic in request.topics:
        for each in topic.partitions:
            yield PartitionId(topic.topic_id, each.partition_index), each.acknowledgement_batches


def _check_rights(call: Call, partition_id: PartitionId) -> None:
    if call.authorizer.is_on:
        if (name := call.authorizer.topic_name(partition_id.topic_id)) is None:
            raise KafkaError(ErrorCode.UNKNOWN_TOPIC_ID)
        if error := verdict(call, Operation.READ, ResourceType.TOPIC, name):
            raise KafkaError(error)


async def _acknowledge(
    manager: SharePartitionManager,
    sessions: ShareSessionCache,
    call: Call,
    session: ShareSession,
    request: ShareRequest,
) -> Outcomes:
    """Apply the acknowledgements, and then close the session if this is its last request."""
    named, check_rights = _named(request), functools.partial(_check_rights, call)
    outcomes = await acknowledge(
        manager, session, named, check_rights, may_renew=request.is_renew_ack
    )
    if request.share_session_epoch == CLOSING_EPOCH:
        sessions.close(session)
    return outcomes


async def _result(outcome: KafkaError | asyncio.Future[ErrorCode] | None) -> tuple[int, str | None]:
    if isinstance(outcome, KafkaError):
        return outcome.code, outcome.message
    return ErrorCode.NONE if outcome is None else await outcome, None


def _as_fetch_error(refusal: ErrorCode) -> ErrorCode:
    """Clients know no error for a group that has gone. On this one, Kafka's, they go on asking."""
    return ErrorCode.UNKNOWN_SERVER_ERROR if refusal == ErrorCode.GROUP_ID_NOT_FOUND else refusal


def _leader_hint(
    view: ClusterView,
    call: Call,
    key: PartitionId,
    errors: Sequence[int],
    leaders: dict[int, BrokerEndpoint],
) -> tuple[int, int]:
    """The leader's id and epoch if an error calls for them. Its address is added to `leaders`."""
    for error in errors:
        if found := current_leader(view, call, *key, error):
            leader, epoch = found
            leaders[leader.node_id] = leader
            return leader.node_id, epoch
    return (-1, -1) if ErrorCode.NOT_LEADER_OR_FOLLOWER in errors else (0, 0)


def _lock_ms(view: ClusterView, session: ShareSession) -> int:
    return view.group_settings(session.group_id).share_record_lock_duration_ms


def _by_topic(answers: dict[PartitionId, Any]) -> list[tuple[bytes, list[Any]]]:
    topics: dict[bytes, list[Any]] = {}
    for key, answer in answers.items():
        topics.setdefault(key.topic_id, []).append(answer)
    return list(topics.items())
