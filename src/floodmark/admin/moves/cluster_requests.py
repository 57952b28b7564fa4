"""The requests that managing brokers and replicas needs, each sent to any broker that will answer.

The metadata comes this way too, so that it is from the same broker as the list of moves.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from confluent_kafka.admin import AdminClient

from floodmark import __version__
from floodmark.admin.errors import Failure
from floodmark.admin.kafka import direct
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.direct import READ_TIMEOUT_S
from floodmark.admin.kafka.retries import REQUEST_TIMEOUT_S, attempts
from floodmark.admin.moves.planner import Location, Plan
from floodmark.admin.offsets import Partition, by_topic
from floodmark.admin.wording import host_and_port
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.alter_partition_reassignments import (
    AlterPartitionReassignmentsRequest,
    ReassignablePartition,
    ReassignableTopic,
)
from floodmark.protocol.messages.api_versions import ApiVersionsRequest, ApiVersionsResponse
from floodmark.protocol.messages.describe_cluster import DescribeClusterRequest
from floodmark.protocol.messages.describe_log_dirs import (
    DescribableLogDirTopic,
    DescribeLogDirsRequest,
)
from floodmark.protocol.messages.list_partition_reassignments import (
    ListPartitionReassignmentsRequest,
)
from floodmark.protocol.messages.metadata import MetadataRequest
from floodmark.protocol.messages.unregister_broker import UnregisterBrokerRequest
from floodmark.protocol.schema import Request
from floodmark.security.client import LoginFailed

_RETRY_PAUSE_S = 0.2
_ASK_ANOTHER = (ErrorCode.NOT_CONTROLLER, ErrorCode.REQUEST_TIMED_OUT)
_FENCED_BROKERS_SINCE = 2
#: Before this version, ApiVersions leaves out the features that can be off.
_ALL_FEATURES_SINCE = 4
_CHECK_ADDRESSES = "Check that the brokers are up at the addresses that they advertise."

#: By partition, then by broker. It is empty for a partition that no broker told of.
Sizes = Mapping[Partition, Mapping[int, int]]


class NoAnswer(Failure):
    """No broker answered in time."""


class Snapshot(NamedTuple):
    up: dict[int, Location]
    replicas: Plan
    leaders: dict[Partition, int]

    def replicas_on(self, node_id: int) -> int:
        return sum(node_id in replicas for replicas in self.replicas.values())


class Move(NamedTuple):
    target: tuple[int, ...]
    adding: tuple[int, ...]
    removing: tuple[int, ...]

    def copied_bytes(self, sizes: Mapping[int, int]) -> tuple[int, int]:
        """How much the new replicas have, and how much they need, given each broker's size."""
        whole = max(sizes.values(), default=0)
        return sum(sizes.get(node, 0) for node in self.adding), whole * len(self.adding)


class ClusterRequests:
    def __init__(self, connection: Connection) -> None:
        self._identity = direct.identity_of(connection.settings)
        self.connection = connection
        self.admin = connection.admin
        nodes = connection.brokers()
        #: Of every broker seen so far, with the last one that answered first.
        self._addresses: dict[int, direct.Address] = {n.id: (n.host, n.port) for n in nodes}

    def renew_admin(self) -> None:
        """librdkafka can go on waiting for a controller that has gone, so start it afresh."""
        servers = ",".join(host_and_port(*address) for address in self._addresses.values())
        self.admin = self.connection.client(AdminClient, {"bootstrap.servers": servers})

    def snapshot(self) -> Snapshot:
        response = self.ask(MetadataRequest(None, allow_auto_topic_creation=False), 7)
        self._addresses |= {b.node_id: (b.host, b.port) for b in response.brokers}
        found = {(t.name, p.partition_index): p for t in response.topics for p in t.partitions}
        return Snapshot(
            {broker.node_id: Location(broker.rack, broker.host) for broker in response.brokers},
            {name: tuple(found[name].replica_nodes) for name in sorted(found)},
            {name: partition.leader_id for name, partition in found.items()},
        )

    def members(self, snapshot: Snapshot) -> set[int]:
        """The brokers, up or down. Kafka before 4.0 shows one that is down only by its replicas."""
        members = set(snapshot.up).union(*snapshot.replicas.values())
        if any(
            api.api_key == DescribeClusterRequest.API_KEY
            and api.max_version >= _FENCED_BROKERS_SINCE
            for api in self.ask(ApiVersionsRequest(), 0).api_keys
        ):
            request = DescribeClusterRequest(include_fenced_brokers=True)
            members.update(b.broker_id for b in self.ask(request, _FENCED_BROKERS_SINCE).brokers)
        return members

    def api_versions(self, brokers: Iterable[int]) -> dict[int, ApiVersionsResponse]:
        """What each broker says of itself. One that does not answer is left out."""
        request = ApiVersionsRequest("floodmark", __version__)
        # A refused version is answered in the layout of version 0, so that one is asked first.
        asked = {node: (self._addresses[node], request) for node in brokers}
        by_version: dict[int, dict[int, tuple[direct.Address, Request]]] = defaultdict(dict)
        for node, response in direct.ask_each(self._identity, asked, 0, READ_TIMEOUT_S).items():
            for api in () if isinstance(response, OSError) else response.api_keys:
                if api.api_key == request.API_KEY:
                    by_version[min(api.max_version, _ALL_FEATURES_SINCE)][node] = asked[node]
        answers = {
            node: response
            for version, some in by_version.items()
            for node, response in direct.ask_each(
                self._identity, some, version, READ_TIMEOUT_S
            ).items()
            if not isinstance(response, OSError) and not response.error_code
        }
        if not answers:
            raise NoAnswer("No broker answered ApiVersions.", _CHECK_ADDRESSES)
        return answers

    def moves(self) -> dict[Partition, Move]:
        response = self.ask(ListPartitionReassignmentsRequest(topics=None), 0)
        moves = {
            (topic.name, p.partition_index): Move(
                tuple(node for node in p.replicas if node not in p.removing_replicas),
                tuple(p.adding_replicas),
                tuple(p.removing_replicas),
            )
            for topic in response.topics
            for p in topic.partitions
        }
        return dict(sorted(moves.items()))

    def sizes(self, partitions: Iterable[Partition], brokers: Iterable[int]) -> Sizes:
        """The bytes in each replica. A broker that does not answer is left out."""
        topics = [DescribableLogDirTopic(*topic) for topic in by_topic(partitions).items()]
        request = DescribeLogDirsRequest(topics)
        requests = {node: (self._addresses[node], request) for node in brokers if topics}
        sizes: dict[Partition, dict[int, int]] = defaultdict(dict)
        for node, response in direct.ask_each(self._identity, requests, 2, READ_TIMEOUT_S).items():
            for directory in () if isinstance(response, OSError) else response.results:
                for topic in directory.topics:
                    for p in topic.partitions:
                        if not p.is_future_key:
                            sizes[topic.name, p.partition_index][node] = p.partition_size
        return sizes

    def reassign(self, targets: Mapping[Partition, Sequence[int] | None]) -> dict[Partition, str]:
        """Begin each move, or cancel it for None. Gives the reason for each that was refused."""
        if not targets:
            return {}
        topics = [
            ReassignableTopic(topic, [ReassignablePartition(i, targets[topic, i]) for i in indexes])
            for topic, indexes in by_topic(targets).items()
        ]
        request = AlterPartitionReassignmentsRequest(REQUEST_TIMEOUT_S * 1000, topics=topics)
        return {
            (topic.name, p.partition_index): reason_of(p)
            for topic in self.ask(request, 0, REQUEST_TIMEOUT_S).responses
            for p in topic.partitions
            if p.error_code not in (ErrorCode.NONE, ErrorCode.NO_REASSIGNMENT_IN_PROGRESS)
        }

    def unregister(self, node_id: int) -> None:
        # The broker is known to have been a member, so it is gone through an earlier attempt.
        gone = ErrorCode.BROKER_ID_NOT_REGISTERED
        self.ask(UnregisterBrokerRequest(node_id), 0, REQUEST_TIMEOUT_S, harmless=gone)

    def ask(
        self, request: Request, version: int, timeout_s: float = READ_TIMEOUT_S, harmless: int = 0
    ) -> Any:
        cause = _CHECK_ADDRESSES
        for _ in attempts(pause_s=_RETRY_PAUSE_S):
            for node, address in list(self._addresses.items()):
                asked = {node: (address, request)}
                response = direct.ask_each(self._identity, asked, version, timeout_s)[node]
                if isinstance(response, LoginFailed):
                    cause = f"With broker {node}, {response}."
                code = getattr(response, "error_code", ErrorCode.NONE)
                if isinstance(response, OSError) or code in _ASK_ANOTHER:
                    self._addresses[node] = self._addresses.pop(node)
                elif code in (ErrorCode.NONE, harmless):
                    return response
                else:
                    raise Failure(f"The cluster refused the request: {reason_of(response)}")
        name = type(request).__name__.removesuffix("Request")
        raise NoAnswer(f"No broker answered {name}.", cause)


def reason_of(answer: Any) -> str:
    names = {code.value: code.name for code in ErrorCode}
    text = getattr(answer, "error_message", None) or names.get(answer.error_code)
    return f"{text or f'error {answer.error_code}'}".rstrip(".") + "."
