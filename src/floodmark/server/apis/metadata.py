"""The APIs that describe the cluster: its brokers, and who leads each partition."""

import asyncio
import bisect
import contextlib
import itertools
import logging
from collections.abc import Container, Iterable

from floodmark.cluster.controller.administration import REQUEST_PARTITIONS_MAX, Administration
from floodmark.cluster.records import INTERNAL_TOPICS, NO_LEADER, PartitionState
from floodmark.cluster.view import ClusterView
from floodmark.config.topic import topic_name_problem
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.describe_cluster import (
    DescribeClusterBroker,
    DescribeClusterRequest,
    DescribeClusterResponse,
)
from floodmark.protocol.messages.describe_topic_partitions import (
    Cursor,
    DescribeTopicPartitionsRequest,
    DescribeTopicPartitionsResponse,
    DescribeTopicPartitionsResponsePartition,
    DescribeTopicPartitionsResponseTopic,
)
from floodmark.protocol.messages.metadata import (
    MetadataRequest,
    MetadataRequestTopic,
    MetadataResponse,
    MetadataResponseBroker,
    MetadataResponsePartition,
    MetadataResponseTopic,
)
from floodmark.protocol.schema import NO_UUID
from floodmark.server.apis.changes import wait_until_served
from floodmark.server.apis.endpoints import BrokerEndpoint, live_brokers
from floodmark.server.auth.acls import Operation, ResourceType
from floodmark.server.network.listeners import Listeners
from floodmark.server.network.long_work import LongWork, Steps
from floodmark.server.requests.api import Api, Needs, Reply
from floodmark.server.requests.call import Call
from floodmark.server.requests.rules import ANYONE, Each, Listed, on_topic, verdict

logger = logging.getLogger(__name__)

#: Clients ask again for a topic that is not there yet, so a slow store need not hold them up.
AUTO_CREATE_WAIT_MS = 2000
#: Short, since the connection's later answers wait too, and the store may be down.
FIRST_ELECTION_WAIT_MS = 500

_TOPIC_IDS_SINCE = 12
_NO_ERROR = int(ErrorCode.NONE)
_BROKER_ENDPOINTS, _CONTROLLER_ENDPOINTS = 1, 2


class MetadataApi(Api):
    """The brokers, and who leads each partition. Asking about a topic may create it."""

    versions = range(0, 14)

    view: ClusterView
    replicas: ReplicaManager
    administration: Administration
    listeners: Listeners
    long_work: LongWork

    @property
    def needs(self) -> Needs:
        each = Each(
            "topics", self._check_rights, "topics", _refuse, otherwise=self._respond_to_none
        )
        return each, Listed("topics", ResourceType.TOPIC, "name")

    def handle(self, call: Call, request: MetadataRequest) -> Reply:
        return self.long_work.reply(self._serve(call, request))

    def _serve(self, call: Call, request: MetadataRequest) -> Steps[Reply]:
        asked, image = request.topics or (), self.view.image
        if request.topics is None or (call.version == 0 and not asked):
            return (yield from self._respond(call, request, sorted(image.topics), only_known=True))
        names: dict[str, None] = {}
        ids: dict[bytes, None] = {}
        for topic in asked:
            if call.version < _TOPIC_IDS_SINCE and (
                topic.name is None or topic.topic_id != NO_UUID
            ):
                return (yield from _refuse_ids(asked))
            if topic.topic_id != NO_UUID:
                ids[topic.topic_id] = None
            names[topic.name or ""] = None
            yield
        if ids:
            return (yield from self._respond(call, request, ids))
        if missing := (yield from self._missing(call, request, names)):
            return self._create_and_respond(call, request, names, missing)
        response = yield from self._respond(call, request, names)
        unled = []
        for described in response.topics:
            if described.name and _awaits_first_leader(described):
                unled.append(described.name)
            yield
        if unled:
            # Kafka never shows a new partition without a leader. librdkafka's admin client would
            # keep that answer, and fail for minutes without asking again.
            return self._respond_once_served(call, request, names, unled, FIRST_ELECTION_WAIT_MS)
        return response

    def _respond_to_none(self, call: Call, request: MetadataRequest) -> Reply:
        return self.long_work.reply(self._respond(call, request, ()))

    def _missing(
        self, call: Call, request: MetadataRequest, names: Iterable[str]
    ) -> Steps[list[str]]:
        """The topics to create. One may have been deleted since the rules let its name pass."""
        missing = []
        for name in names if self._may_create(request) else ():
            if name not in self.view.image.topics and not topic_name_problem(name):
                may_create = call.may(Operation.CREATE, ResourceType.TOPIC, name)
                if may_create or call.may(Operation.CREATE):
                    missing.append(name)
            yield
        return missing

    def _may_create(self, request: MetadataRequest) -> bool:
        return request.allow_auto_topic_creation and self.view.settings.auto_create_topics_enable

    async def _create_and_respond(
        self, call: Call, request: MetadataRequest, names: Iterable[str], missing: list[str]
    ) -> MetadataResponse:
        missing = missing[: max(1, REQUEST_PARTITIONS_MAX // self.view.settings.num_partitions)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(AUTO_CREATE_WAIT_MS / 1000):
                async for name in self.long_work.each(missing):
                    try:
                        if call.charges:
                            call.charges.mutate(self.view.settings.num_partitions, may_refuse=True)
                        await self.administration.create_on_demand(name)
                    except KafkaError as error:
                        if error.code is ErrorCode.THROTTLING_QUOTA_EXCEEDED:
                            break  # The client asks again for the topics that are still unknown.
                        if error.code is not ErrorCode.TOPIC_ALREADY_EXISTS:
                            logger.warning("Cannot create topic %s on demand: %s", name, error)
        return await self._respond_once_served(call, request, names, missing, AUTO_CREATE_WAIT_MS)

    async def _respond_once_served(
        self,
        call: Call,
        request: MetadataRequest,
        names: Iterable[str],
        new: list[str],
        wait_ms: int,
    ) -> MetadataResponse:
        topics = map(self.view.image.topics.get, new)
        await wait_until_served(self.view, self.replicas, topics, wait_ms)
        return await self.long_work.run(self._respond(call, request, names))

    def _respond(
        self,
        call: Call,
        request: MetadataRequest,
        asked: Iterable[str | bytes],
        *,
        only_known: bool = False,
    ) -> Steps[MetadataResponse]:
        """`asked` has the names or the ids of topics. Each is described as it is at its turn."""
        view, listener = self.view, call.session.listener
        live = live_brokers(view.image, listener)
        brokers, reachable = list(live.values()), set(live)
        if view.node_id not in live:
            # The leases of all brokers can lapse at once. librdkafka forgets each broker that an
            # answer leaves out, and with none left it can hang for good.
            address = self.listeners.advertised()[listener]
            brokers.append(BrokerEndpoint(view.node_id, *address, view.settings.broker_rack))
        topics = []
        for key in asked:
            topic = yield from self._describe(key, reachable, call.version)
            if request.include_topic_authorized_operations and topic.name is not None:
                topic.topic_authorized_operations = call.operations(ResourceType.TOPIC, topic.name)
            if not (only_known and topic.error_code):
                topics.append(topic)
            yield
        response = MetadataResponse(
            brokers=[MetadataResponseBroker(*broker) for broker in brokers],
            cluster_id=view.image.cluster.cluster_id if view.image.cluster else None,
            controller_id=_controller_id(view, live),
            topics=topics,
        )
        if request.include_cluster_authorized_operations:
            response.cluster_authorized_operations = call.operations()
        return response

    def _describe(
        self, key: str | bytes, live: set[int], version: int
    ) -> Steps[MetadataResponseTopic]:
        image = self.view.image
        topic = image.topics.get(key) if isinstance(key, str) else image.topics_by_id.get(key)
        if topic is None:
            if not isinstance(key, str):
                return MetadataResponseTopic(ErrorCode.UNKNOWN_TOPIC_ID, None, key)
            return MetadataResponseTopic(
                _missing_topic_error(key), key, is_internal=key in INTERNAL_TOPICS
            )
        partitions = []
        for s in image.states(topic):
            partitions.append(
                MetadataResponsePartition(
                    _NO_ERROR, s.partition, s.leader, s.leader_epoch, s.replicas, s.isr
                )
                if s.leader in live and live.issuperset(s.replicas)
                else self._describe_degraded(s, live, version)
            )
            yield
        return MetadataResponseTopic(
            ErrorCode.NONE, topic.name, topic.topic_id, topic.is_internal, partitions
        )

    def _describe_degraded(
        self, state: PartitionState, live: set[int], version: int
    ) -> MetadataResponsePartition:
        leader, replicas, isr, error = state.leader, state.replicas, state.isr, ErrorCode.NONE
        offline = [node for node in replicas if node not in live]
        if offline and version == 0:
            # The first clients expect an address for every broker that is named.
            replicas = tuple(node for node in replicas if node not in offline)
            isr = tuple(node for node in isr if node not in offline)
            error = ErrorCode.REPLICA_NOT_AVAILABLE
        if leader not in live:
            is_elsewhere = leader in self.view.image.brokers and version >= 6
            error = ErrorCode.LISTENER_NOT_FOUND if is_elsewhere else ErrorCode.LEADER_NOT_AVAILABLE
            leader = NO_LEADER
        return MetadataResponsePartition(
            error, state.partition, leader, state.leader_epoch, replicas, isr, offline
        )

    def _check_rights(
        self, call: Call, request: MetadataRequest, asked: MetadataRequestTopic
    ) -> ErrorCode:
        image, kind, name = self.view.image, ResourceType.TOPIC, asked.name or ""
        if asked.topic_id != NO_UUID:
            topic = image.topics_by_id.get(asked.topic_id)
            return verdict(call, Operation.DESCRIBE, kind, topic.name) if topic else ErrorCode.NONE
        if error := verdict(call, Operation.DESCRIBE, kind, name):
            return error
        if name in image.topics or not self._may_create(request) or call.may(Operation.CREATE):
            return ErrorCode.NONE
        return verdict(call, Operation.CREATE, kind, name)


def _awaits_first_leader(topic: MetadataResponseTopic) -> bool:
    return any(
        partition.leader_epoch < 0
        and len(partition.offline_replicas) < len(partition.replica_nodes)
        for partition in topic.partitions
    )


def _refuse_ids(asked: Iterable[MetadataRequestTopic]) -> Steps[MetadataResponse]:
    refused = []
    for topic in asked:
        error = ErrorCode.INVALID_REQUEST
        refused.append(MetadataResponseTopic(error, topic.name or "", topic.topic_id))
        yield
    return MetadataResponse(topics=refused)


def _refuse(call: Call, request: MetadataRequest, error: ErrorCode) -> MetadataResponse:
    """It gives neither the name for an id, nor the id for a name."""
    refused = []
    for name, topic_id in dict.fromkeys((t.name or "", t.topic_id) for t in request.topics or ()):
        if topic_id != NO_UUID and call.version >= _TOPIC_IDS_SINCE:
            refused.append(MetadataResponseTopic(error, None, topic_id))
        else:
            # A client that may describe the topic was refused only its creation.
            is_internal = name in INTERNAL_TOPICS and call.may(
                Operation.DESCRIBE, ResourceType.TOPIC, name
            )
            refused.append(MetadataResponseTopic(error, name, is_internal=is_internal))
    return MetadataResponse(topics=refused)


class DescribeClusterApi(Api):
    """The cluster's id and its brokers."""

    versions = range(0, 3)
    needs = ANYONE

    view: ClusterView

    def handle(self, call: Call, request: DescribeClusterRequest) -> DescribeClusterResponse:
        if request.endpoint_type != _BROKER_ENDPOINTS:
            code = ErrorCode.UNSUPPORTED_ENDPOINT_TYPE
            if request.endpoint_type == _CONTROLLER_ENDPOINTS:
                code = ErrorCode.MISMATCHED_ENDPOINT_TYPE
            reason = "There are only broker endpoints."
            return DescribeClusterResponse(error_code=code, error_message=reason)
        image = self.view.image
        live = live_brokers(image, call.session.listener)
        brokers = [DescribeClusterBroker(*broker) for broker in live.values()]
        if request.include_fenced_brokers:
            # A broker's address goes with its session.
            down = [node_id for node_id in image.members if node_id not in image.brokers]
            brokers += [DescribeClusterBroker(node_id, "", -1, is_fenced=True) for node_id in down]
        response = DescribeClusterResponse(
            cluster_id=image.cluster.cluster_id if image.cluster else "",
            controller_id=_controller_id(self.view, live),
            brokers=brokers,
        )
        if request.include_cluster_authorized_operations:
            response.cluster_authorized_operations = call.operations()
        return response


class DescribeTopicPartitionsApi(Api):
    """Partitions in pages, ordered by topic name, with eligible replicas."""

    versions = range(0, 1)
    needs = Each("topics", on_topic(Operation.DESCRIBE), "topics")

    view: ClusterView
    long_work: LongWork

    def handle(self, call: Call, request: DescribeTopicPartitionsRequest) -> Reply:
        return self.long_work.reply(self._serve(call, request))

    def _serve(self, call: Call, request: DescribeTopicPartitionsRequest) -> Steps[Reply]:
        view = self.view
        asked = [topic.name for topic in request.topics]
        cursor = request.cursor or Cursor()
        is_cursor_unasked = request.cursor and asked and cursor.topic_name not in asked
        if cursor.partition_index < 0 or is_cursor_unasked:
            refused = [
                DescribeTopicPartitionsResponseTopic(ErrorCode.INVALID_REQUEST, n) for n in asked
            ]
            return DescribeTopicPartitionsResponse(topics=refused)

        live = live_brokers(view.image, call.session.listener)
        limit = view.settings.max_request_partition_size_limit
        room = max(1, min(request.response_partition_limit, limit))
        topics: list[DescribeTopicPartitionsResponseTopic] = []
        names = sorted(dict.fromkeys(asked) or view.image.topics)
        for name in itertools.islice(names, bisect.bisect_left(names, cursor.topic_name), None):
            yield
            # Before the paging, since the next cursor names a topic.
            is_listed = asked or call.may(Operation.DESCRIBE, ResourceType.TOPIC, name)
            if not is_listed or not (asked or name in view.image.topics):
                continue
            if not room:
                return DescribeTopicPartitionsResponse(topics=topics, next_cursor=Cursor(name, 0))
            described = DescribeTopicPartitionsResponseTopic(
                name=name,
                is_internal=name in INTERNAL_TOPICS,
                topic_authorized_operations=call.operations(ResourceType.TOPIC, name),
            )
            topics.append(described)
            topic = view.image.topics.get(name)
            if topic is None:
                described.error_code = _missing_topic_error(name)
                continue
            start = cursor.partition_index if name == cursor.topic_name else 0
            end = start + room
            states = itertools.islice(view.image.states(topic, start), room)
            described.topic_id = topic.topic_id
            described.partitions = [_describe_partition(state, live) for state in states]
            if end < len(topic.assignment):
                return DescribeTopicPartitionsResponse(topics=topics, next_cursor=Cursor(name, end))
            room -= len(described.partitions)
        return DescribeTopicPartitionsResponse(topics=topics)


def _describe_partition(
    state: PartitionState, live: Container[int]
) -> DescribeTopicPartitionsResponsePartition:
    return DescribeTopicPartitionsResponsePartition(
        partition_index=state.partition,
        leader_id=state.leader if state.leader in live else NO_LEADER,
        leader_epoch=state.leader_epoch,
        replica_nodes=state.replicas,
        isr_nodes=state.isr,
        eligible_leader_replicas=state.eligible,
        last_known_elr=state.last_known,
        offline_replicas=[node for node in state.replicas if node not in live],
    )


def _controller_id(view: ClusterView, live: Container[int]) -> int:
    """Clients send admin requests here. Any broker takes them, so there is always an answer."""
    controller = view.image.controller
    return controller.node_id if controller and controller.node_id in live else view.node_id


def _missing_topic_error(name: str) -> ErrorCode:
    if topic_name_problem(name):
        return ErrorCode.INVALID_TOPIC_EXCEPTION
    return ErrorCode.UNKNOWN_TOPIC_OR_PARTITION
