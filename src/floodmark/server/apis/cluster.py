"""The APIs by which an operator sees where replicas are, and moves them or their leadership."""

from floodmark.cluster.controller.partition_requests import PartitionRequests, TopicPartition
from floodmark.cluster.view import ClusterView
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.alter_partition_reassignments import (
    AlterPartitionReassignmentsRequest,
    AlterPartitionReassignmentsResponse,
    ReassignablePartitionResponse,
    ReassignableTopicResponse,
)
from floodmark.protocol.messages.describe_log_dirs import (
    DescribeLogDirsPartition,
    DescribeLogDirsRequest,
    DescribeLogDirsResponse,
    DescribeLogDirsResult,
    DescribeLogDirsTopic,
)
from floodmark.protocol.messages.elect_leaders import (
    ElectLeadersRequest,
    ElectLeadersResponse,
    PartitionResult,
    ReplicaElectionResult,
)
from floodmark.protocol.messages.list_partition_reassignments import (
    ListPartitionReassignmentsRequest,
    ListPartitionReassignmentsResponse,
    OngoingPartitionReassignment,
    OngoingTopicReassignment,
)
from floodmark.protocol.messages.unregister_broker import (
    UnregisterBrokerRequest,
    UnregisterBrokerResponse,
)
from floodmark.protocol.schema import Response
from floodmark.runtime.environment import Environment
from floodmark.server.apis.changes import error_of
from floodmark.server.auth.acls import Operation
from floodmark.server.requests.api import Api
from floodmark.server.requests.call import Call
from floodmark.server.requests.refusals import Refuser
from floodmark.server.requests.rules import OnCluster, refuse_outright
from floodmark.storage.log_manager import LogManager

_PREFERRED, _UNCLEAN = 0, 1


class ElectLeadersApi(Api):
    """Holds preferred or unclean elections."""

    versions = range(0, 3)
    needs = OnCluster(Operation.ALTER)

    view: ClusterView
    partition_requests: PartitionRequests

    async def handle(self, call: Call, request: ElectLeadersRequest) -> Response:
        requests, named = self.partition_requests, request.topic_partitions
        elections = {_PREFERRED: requests.elect_preferred, _UNCLEAN: requests.elect_unclean}
        if (elect := elections.get(request.election_type)) is None:
            reason = f"There is no election of type {request.election_type}."
            return Refuser(call.version, ErrorCode.INVALID_REQUEST, reason).refuse(request)
        if named is None:
            partitions = await requests.without_preferred_leader()
        else:
            partitions = [TopicPartition(t.topic, index) for t in named for index in t.partitions]
        results: dict[str, list[PartitionResult]] = {t.topic: [] for t in named or ()}
        if named is None:
            results = {name: [] for name in self.view.image.topics}
        for (topic, partition), outcome in (await elect(partitions)).items():
            code, message = error_of(outcome)
            found = results.setdefault(topic, [])
            if named is not None or code != ErrorCode.ELECTION_NOT_NEEDED:
                found.append(PartitionResult(partition, code, message))
        topics = [ReplicaElectionResult(*entry) for entry in results.items()]
        return ElectLeadersResponse(replica_election_results=topics)


class AlterPartitionReassignmentsApi(Api):
    """Begins, redirects and cancels moves."""

    versions = range(0, 2)
    needs = OnCluster(Operation.ALTER)

    partition_requests: PartitionRequests

    async def handle(
        self, call: Call, request: AlterPartitionReassignmentsRequest
    ) -> AlterPartitionReassignmentsResponse:
        targets = {
            TopicPartition(topic.name, partition.partition_index): partition.replicas
            for topic in request.topics
            for partition in topic.partitions
        }
        may_change = request.allow_replication_factor_change
        outcomes = await self.partition_requests.reassign(
            targets, may_change_replication_factor=may_change
        )
        results: dict[str, list[ReassignablePartitionResponse]] = {
            t.name: [] for t in request.topics
        }
        for (topic, partition), outcome in outcomes.items():
            results[topic].append(ReassignablePartitionResponse(partition, *error_of(outcome)))
        return AlterPartitionReassignmentsResponse(
            allow_replication_factor_change=may_change,
            error_message=None,
            responses=[ReassignableTopicResponse(*entry) for entry in results.items()],
        )


class ListPartitionReassignmentsApi(Api):
    """The moves that are under way."""

    versions = range(0, 1)
    needs = OnCluster(Operation.DESCRIBE, refuse=refuse_outright)

    view: ClusterView

    def handle(
        self, call: Call, request: ListPartitionReassignmentsRequest
    ) -> ListPartitionReassignmentsResponse:
        image = self.view.image
        wanted = {(t.name, index) for t in request.topics or () for index in t.partition_indexes}
        topics = []
        for topic in image.topics.values():
            moves = [
                OngoingPartitionReassignment(s.partition, s.replicas, s.adding, s.removing)
                for s in image.states(topic)
                if s.target and (request.topics is None or (topic.name, s.partition) in wanted)
            ]
            if moves:
                topics.append(OngoingTopicReassignment(topic.name, moves))
        return ListPartitionReassignmentsResponse(error_message=None, topics=topics)


class UnregisterBrokerApi(Api):
    """Takes a broker that is down off the cluster's list."""

    versions = range(0, 1)
    needs = OnCluster(Operation.ALTER)

    partition_requests: PartitionRequests

    async def handle(
        self, call: Call, request: UnregisterBrokerRequest
    ) -> UnregisterBrokerResponse:
        try:
            await self.partition_requests.remove_broker(request.broker_id)
        except KafkaError as error:
            return UnregisterBrokerResponse(error_code=error.code, error_message=error.message)
        return UnregisterBrokerResponse(error_message=None)


class DescribeLogDirsApi(Api):
    """The space in this broker's one data directory, and what each replica takes."""

    versions = range(1, 5)
    needs = OnCluster(Operation.DESCRIBE, refuse=refuse_outright)

    storage: LogManager
    replicas: ReplicaManager
    environment: Environment

    def handle(self, call: Call, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse:
        path = self.storage.data_dir
        directory = DescribeLogDirsResult(log_dir=path)
        try:
            directory.total_bytes, directory.usable_bytes = self.environment.disk.space(path)
        except OSError:
            directory.error_code = ErrorCode.KAFKA_STORAGE_ERROR
            return DescribeLogDirsResponse(results=[directory])

        asked = {(t.topic, partition) for t in request.topics or () for partition in t.partitions}
        topics: dict[str, list[DescribeLogDirsPartition]] = {}
        for replica in sorted(self.replicas.local.values(), key=lambda r: (r.topic_name, r.index)):
            if request.topics is None or (replica.topic_name, replica.index) in asked:
                lag = max(replica.high_watermark - replica.log.log_end_offset, 0)
                described = DescribeLogDirsPartition(replica.index, replica.log.size_bytes, lag)
                topics.setdefault(replica.topic_name, []).append(described)
        directory.topics = [DescribeLogDirsTopic(*topic) for topic in topics.items()]
        return DescribeLogDirsResponse(results=[directory])
