"""The APIs by which producers run transactions, and by which operators inspect them."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence

from floodmark.cluster.controller.administration import Administration
from floodmark.cluster.producer_ids import ProducerIdSource
from floodmark.cluster.records import INTERNAL_TOPICS, OFFSETS_TOPIC, Topic
from floodmark.cluster.view import ClusterView
from floodmark.coordinator.runtime.runtime import partition_for
from floodmark.coordinator.transaction.coordinator import TransactionCoordinator
from floodmark.coordinator.transaction.inter_broker import (
    ITEMS_PER_REQUEST_MAX,
    AddPartitionsRequest,
    AddPartitionsTopic,
    AddPartitionsTransaction,
    TxnMarkersRequest,
)
from floodmark.coordinator.transaction.marker_channel import MarkerWrite
from floodmark.coordinator.transaction.metadata import TransactionStatus
from floodmark.coordinator.transaction.shard import (
    OldConnection,
    TransactionalProducer,
    TransactionCoordinatorShard,
)
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.add_offsets_to_txn import (
    AddOffsetsToTxnRequest,
    AddOffsetsToTxnResponse,
)
from floodmark.protocol.messages.add_partitions_to_txn import (
    AddPartitionsToTxnPartitionResult,
    AddPartitionsToTxnResponse,
    AddPartitionsToTxnResult,
    AddPartitionsToTxnTopicResult,
)
from floodmark.protocol.messages.describe_transactions import (
    DescribeTransactionsRequest,
    DescribeTransactionsResponse,
    TopicData,
    TransactionState,
)
from floodmark.protocol.messages.end_txn import EndTxnRequest, EndTxnResponse
from floodmark.protocol.messages.init_producer_id import (
    InitProducerIdRequest,
    InitProducerIdResponse,
)
from floodmark.protocol.messages.list_transactions import (
    ListTransactionsRequest,
    ListTransactionsResponse,
)
from floodmark.protocol.messages.list_transactions import TransactionState as ListedTransaction
from floodmark.protocol.schema import NO_UUID
from floodmark.runtime.environment import Environment
from floodmark.runtime.tasks import TaskScope
from floodmark.server.auth.acls import Operation, ResourceType
from floodmark.server.network.long_work import LongWork
from floodmark.server.requests.api import Api, CloseConnection, Needs, Reply, check_repeats
from floodmark.server.requests.call import Call
from floodmark.server.requests.rules import (
    Each,
    Listed,
    On,
    OnCluster,
    Redacted,
    When,
    Whole,
    on_name,
    refuse_outright,
    verdict,
)

#: Kafka has two more, which it never lists.
_LABELS = (*(state.label for state in TransactionStatus), "Dead", "PrepareEpochFence")


def _may_init(call: Call, request: InitProducerIdRequest) -> ErrorCode:
    if (name := request.transactional_id) is not None:
        return verdict(call, Operation.WRITE, ResourceType.TRANSACTIONAL_ID, name)
    who = call.session.principal, call.session.host
    writes = call.authorizer.allows_some(*who, Operation.WRITE, ResourceType.TOPIC)
    return ErrorCode.NONE if writes else verdict(call, Operation.IDEMPOTENT_WRITE)


def _refuse_init(call: Call, request: object, error: ErrorCode) -> InitProducerIdResponse:
    return InitProducerIdResponse(error_code=error, producer_epoch=-1)


class InitProducerIdApi(Api):
    """Without a transactional id, each request gets a new id, as in Kafka."""

    versions = range(0, 6)
    needs = Whole(_may_init, _refuse_init)

    producer_ids: ProducerIdSource
    transactions: TransactionCoordinator

    async def handle(self, call: Call, request: InitProducerIdRequest) -> InitProducerIdResponse:
        name = request.transactional_id
        try:
            if name == "" or (request.producer_id == -1) != (request.producer_epoch == -1):
                raise KafkaError(ErrorCode.INVALID_REQUEST)
            if name is None:
                return InitProducerIdResponse(producer_id=await self.producer_ids.take())
            producer = TransactionalProducer(
                name, request.producer_id, request.producer_epoch, call.connection
            )
            with _errors_for(call, name, fenced_since=4):
                granted = await self.transactions.init_producer(
                    producer, request.transaction_timeout_ms, self.producer_ids.take
                )
        except KafkaError as error:
            return _refuse_init(call, request, error.code)
        return InitProducerIdResponse(
            producer_id=granted.producer_id, producer_epoch=granted.producer_epoch
        )


class AddPartitionsToTxnApi(Api):
    """Versions 0-3 are for producers; later ones are batches from brokers."""

    versions = range(0, 6)

    view: ClusterView
    replicas: ReplicaManager
    transactions: TransactionCoordinator
    handlers: TaskScope

    @property
    def needs(self) -> Needs:
        return (
            When(
                lambda call, request: call.version >= 4,
                OnCluster(Operation.CLUSTER_ACTION, refuse=refuse_outright),
            ),
            When(
                lambda call, request: call.version < 4,
                On(Operation.WRITE, ResourceType.TRANSACTIONAL_ID, "v3_and_below_transactional_id"),
                Whole(_may_write_all, self._refuse_producer),
            ),
        )

    def handle(self, call: Call, request: AddPartitionsRequest) -> Reply:
        if call.version < 4:
            return self._serve_producer(call, request)
        work = self._serve_broker(call, request)
        if all(asked.verify_only for asked in request.transactions):
            return self.handlers.spawn(work)  # The leader's next requests need not wait.
        return work

    async def _serve_producer(
        self, call: Call, request: AddPartitionsRequest
    ) -> AddPartitionsToTxnResponse:
        asked = _only_transaction(request)
        if any(topic.name in INTERNAL_TOPICS for topic in asked.topics):
            # Its markers would be written there.
            return self._refuse_producer(call, request, ErrorCode.TOPIC_AUTHORIZATION_FAILED)
        result = await self._serve(call, asked, call.connection)
        return AddPartitionsToTxnResponse(results_by_topic_v3_and_below=result.topic_results)

    async def _serve_broker(
        self, call: Call, request: AddPartitionsRequest
    ) -> AddPartitionsToTxnResponse:
        results: list[AddPartitionsToTxnResult] = []
        for start in range(0, len(request.transactions), ITEMS_PER_REQUEST_MAX):
            batch = request.transactions[start : start + ITEMS_PER_REQUEST_MAX]
            results += await asyncio.gather(*(self._serve(call, asked, None) for asked in batch))
        return AddPartitionsToTxnResponse(results_by_transaction=results)

    async def _serve(
        self, call: Call, asked: AddPartitionsTransaction, connection: int | None
    ) -> AddPartitionsToTxnResult:
        if asked.verify_only and all(topic.topic_id != NO_UUID for topic in asked.topics):
            return _result(asked, await self.transactions.verify(asked))
        topics = self.view.image.topics
        found = [
            _partition(topics.get(each.name), index)
            for each in asked.topics
            for index in each.partitions
        ]
        if None in found:
            return _result(asked, map(_why_not_added, found))
        if asked.verify_only:
            return _result(asked, await self.transactions.verify(asked))
        name = asked.transactional_id
        producer = TransactionalProducer(name, asked.producer_id, asked.producer_epoch, connection)
        try:
            added = list(filter(None, found))
            await _add_partitions(self.transactions, self.replicas, call, producer, added)
        except KafkaError as error:
            return _result(asked, [error.code] * len(found))
        return _result(asked, [ErrorCode.NONE] * len(found))

    def _refuse_producer(
        self, call: Call, request: AddPartitionsRequest, denied: ErrorCode
    ) -> AddPartitionsToTxnResponse:
        """No partition is added unless all can be."""

        def error(name: str, index: int) -> ErrorCode:
            if name in INTERNAL_TOPICS or not call.may(Operation.WRITE, ResourceType.TOPIC, name):
                return denied
            return _why_not_added(_partition(self.view.image.topics.get(name), index))

        asked = _only_transaction(request)
        result = _result(asked, [error(t.name, i) for t in asked.topics for i in t.partitions])
        return AddPartitionsToTxnResponse(results_by_topic_v3_and_below=result.topic_results)


def _only_transaction(request: AddPartitionsRequest) -> AddPartitionsTransaction:
    return AddPartitionsTransaction(
        request.v3_and_below_transactional_id,
        request.v3_and_below_producer_id,
        request.v3_and_below_producer_epoch,
        topics=[AddPartitionsTopic(t.name, t.partitions) for t in request.v3_and_below_topics],
    )


def _partition(topic: Topic | None, index: int) -> tuple[Topic, int] | None:
    return (topic, index) if topic and 0 <= index < len(topic.assignment) else None


def _why_not_added(partition: tuple[Topic, int] | None) -> ErrorCode:
    return ErrorCode.OPERATION_NOT_ATTEMPTED if partition else ErrorCode.UNKNOWN_TOPIC_OR_PARTITION


def _result(
    asked: AddPartitionsTransaction, errors: Iterable[ErrorCode]
) -> AddPartitionsToTxnResult:
    remaining = iter(errors)
    topics = [
        AddPartitionsToTxnTopicResult(
            topic.name,
            [AddPartitionsToTxnPartitionResult(p, next(remaining)) for p in topic.partitions],
        )
        for topic in asked.topics
    ]
    return AddPartitionsToTxnResult(asked.transactional_id, topics)


def _may_write_all(call: Call, request: AddPartitionsRequest) -> ErrorCode:
    names = (topic.name for topic in request.v3_and_below_topics)
    errors = (verdict(call, Operation.WRITE, ResourceType.TOPIC, name) for name in names)
    return max(errors, default=ErrorCode.NONE)


class AddOffsetsToTxnApi(Api):
    """Adds a group's partition of the offsets topic to a transaction."""

    versions = range(0, 5)
    needs = (
        On(Operation.WRITE, ResourceType.TRANSACTIONAL_ID, "transactional_id"),
        On(Operation.READ, ResourceType.GROUP, "group_id"),
    )

    replicas: ReplicaManager
    administration: Administration
    transactions: TransactionCoordinator

    async def handle(self, call: Call, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse:
        name = request.transactional_id
        producer = TransactionalProducer(
            name, request.producer_id, request.producer_epoch, call.connection
        )
        try:
            topic = await self.administration.internal_topic(OFFSETS_TOPIC)
            added = [(topic, partition_for(request.group_id, len(topic.assignment)))]
            await _add_partitions(self.transactions, self.replicas, call, producer, added)
        except KafkaError as error:
            return AddOffsetsToTxnResponse(error_code=error.code)
        return AddOffsetsToTxnResponse()


class EndTxnApi(Api):
    """Replies once the outcome is committed. Version 5 is for `transaction.version=2`."""

    versions = range(0, 5)
    needs = On(Operation.WRITE, ResourceType.TRANSACTIONAL_ID, "transactional_id")

    transactions: TransactionCoordinator

    async def handle(self, call: Call, request: EndTxnRequest) -> EndTxnResponse:
        name = request.transactional_id
        producer = TransactionalProducer(
            name, request.producer_id, request.producer_epoch, call.connection
        )
        try:
            with _errors_for(call, name):
                await self.transactions.run(
                    name, lambda s: s.end(producer, commit=request.committed)
                )
        except KafkaError as error:
            return EndTxnResponse(error_code=error.code)
        return EndTxnResponse()


class WriteTxnMarkersApi(Api):
    """From coordinators, and from an operator who aborts a transaction by hand."""

    versions = range(1, 2)
    needs = OnCluster(Operation.CLUSTER_ACTION, Operation.ALTER)

    replicas: ReplicaManager

    def handle(self, call: Call, request: TxnMarkersRequest) -> Reply:
        return MarkerWrite(self.replicas, request.markers).response


def _hide_topics(call: Call, request: object, response: DescribeTransactionsResponse) -> None:
    for state in response.transaction_states:
        state.topics = [
            t for t in state.topics if call.may(Operation.DESCRIBE, ResourceType.TOPIC, t.topic)
        ]


class DescribeTransactionsApi(Api):
    """The state of transactional ids that this broker coordinates."""

    versions = range(0, 1)
    needs = (
        Each(
            "transactional_ids",
            on_name(Operation.DESCRIBE, ResourceType.TRANSACTIONAL_ID),
            "transaction_states",
        ),
        Redacted(_hide_topics),
    )

    transactions: TransactionCoordinator
    long_work: LongWork

    async def handle(
        self, call: Call, request: DescribeTransactionsRequest
    ) -> DescribeTransactionsResponse:
        check_repeats(request.transactional_ids)
        states = await self.long_work.gather(map(self._describe, request.transactional_ids))
        return DescribeTransactionsResponse(transaction_states=states)

    def _describe(self, name: str) -> asyncio.Future[TransactionState]:
        def refuse(error: ErrorCode) -> TransactionState:
            return TransactionState(error if name else ErrorCode.INVALID_REQUEST, name)

        def describe(shard: TransactionCoordinatorShard) -> TransactionState:
            if (found := shard.transactions.get(name)) is None:
                return refuse(ErrorCode.TRANSACTIONAL_ID_NOT_FOUND)
            return TransactionState(
                *(ErrorCode.NONE, name, found.status.label, found.timeout_ms),
                *(found.start_timestamp, found.producer_id, found.producer_epoch),
                [TopicData(topic.name, topic.partitions) for topic in found.topics or ()],
            )

        return self.transactions.submit(name, describe, refuse)


class ListTransactionsApi(Api):
    """The transactional ids that this broker coordinates.

    Version 2 filters by a client's regular expression, which could keep Python busy for hours.
    """

    versions = range(0, 2)
    needs = Listed("transaction_states", ResourceType.TRANSACTIONAL_ID, "transactional_id")

    transactions: TransactionCoordinator
    environment: Environment

    async def handle(
        self, call: Call, request: ListTransactionsRequest
    ) -> ListTransactionsResponse:
        labels = dict.fromkeys(request.state_filters)
        producer_ids = set(request.producer_id_filters)
        begun_before_ms = self.environment.clock.wall_ms() - request.duration_filter

        def collect(shard: TransactionCoordinatorShard) -> list[ListedTransaction]:
            return [
                ListedTransaction(name, found.producer_id, found.status.label)
                for name, found in shard.transactions.items()
                if (not labels or found.status.label in labels)
                and (not producer_ids or found.producer_id in producer_ids)
                and (request.duration_filter < 0 or found.start_timestamp < begun_before_ms)
            ]

        try:
            states = await self.transactions.collect(collect)
        except KafkaError as error:
            return ListTransactionsResponse(error_code=error.code)
        unknown = [label for label in labels if label not in _LABELS]
        return ListTransactionsResponse(unknown_state_filters=unknown, transaction_states=states)


@contextlib.contextmanager
def _errors_for(call: Call, transactional_id: str, fenced_since: int = 2) -> Iterator[None]:
    """Translate refusals. `fenced_since` is the API's first version with PRODUCER_FENCED."""
    try:
        yield
    except OldConnection:
        # After an error code, a client that does still use this connection would retry on it.
        reason = f"transactional id {transactional_id[:200]!r} has moved to a newer one"
        raise CloseConnection(reason) from None
    except KafkaError as error:
        if error.code == ErrorCode.PRODUCER_FENCED and call.version < fenced_since:
            raise KafkaError(ErrorCode.INVALID_PRODUCER_EPOCH) from None
        raise


async def _add_partitions(
    transactions: TransactionCoordinator,
    replicas: ReplicaManager,
    call: Call,
    producer: TransactionalProducer,
    added: Sequence[tuple[Topic, int]],
) -> None:
    """What the producer then writes to them here follows this answer, and so is not late."""
    name = producer.transactional_id
    with _errors_for(call, name):
        await transactions.run(name, lambda shard: shard.add_partitions(producer, added))
    now = replicas.clock.monotonic()
    for topic, index in added:
        partition = replicas.local.get(PartitionId(topic.topic_id, index))
        if partition and partition.is_leader:
            call.produce_order.note_alive(partition, producer.producer_id, producer.epoch, now)
