"""The APIs by which producers run transactions, and those between their brokers."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence

from floodmark.cluster.controller.administration import Administration
from floodmark.cluster.producer_ids import ProducerIdSource
from floodmark.cluster.records import INTERNAL_TOPICS, OFFSETS_TOPIC, Topic
from floodmark.cluster.view import ClusterView
from floodmark.coordinator.runtime.inter_broker import ITEMS_PER_REQUEST_MAX
from floodmark.coordinator.runtime.runtime import partition_for
from floodmark.coordinator.transaction.coordinator import TransactionCoordinator
from floodmark.coordinator.transaction.inter_broker import (
    AddPartitionsRequest,
    AddPartitionsTopic,
    AddPartitionsTransaction,
    TxnMarkersRequest,
)
from floodmark.coordinator.transaction.marker_channel import MarkerWrite
from floodmark.coordinator.transaction.shard import (
    OldConnection,
    TransactionalProducer,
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
from floodmark.protocol.messages.end_txn import EndTxnRequest, EndTxnResponse
from floodmark.protocol.messages.init_producer_id import (
    InitProducerIdRequest,
    InitProducerIdResponse,
)
from floodmark.protocol.schema import NO_UUID
from floodmark.runtime.tasks import TaskScope
from floodmark.server.auth.acls import Operation, ResourceType
from floodmark.server.requests.api import Api, CloseConnection, Needs, Reply
from floodmark.server.requests.call import Call
from floodmark.server.requests.rules import (
    On,
    OnCluster,
    When,
    Whole,
    refuse_outright,
    verdict,
)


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
        name, timeout_ms = request.transactional_id, request.transaction_timeout_ms
        try:
            if name == "" or (request.producer_id == -1) != (request.producer_epoch == -1):
                raise KafkaError(ErrorCode.INVALID_REQUEST)
            if name is None:
                return InitProducerIdResponse(producer_id=await self.producer_ids.take())
            producer = TransactionalProducer(
                name, request.producer_id, request.producer_epoch, call.connection
            )
            with _errors_for(call, name, fenced_since=4):
                granted = await self.transactions.grant_epoch(
                    name,
                    lambda shard, spare_id: shard.init_producer(producer, timeout_ms, spare_id),
                    self.producer_ids.take,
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
        if all(asked.verify_only or asked.is_from_leader for asked in request.transactions):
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
        if asked.is_from_leader and not asked.verify_only:
            return _result(asked, await self.transactions.add_for_write(asked))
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


def _refuse_end(call: Call, request: object, error: ErrorCode) -> EndTxnResponse:
    return EndTxnResponse(error_code=error)


class EndTxnApi(Api):
    """Replies once the outcome is committed. Version 5 gives the producer its next epoch."""

    versions = range(0, 6)
    needs = On(Operation.WRITE, ResourceType.TRANSACTIONAL_ID, "transactional_id", _refuse_end)

    view: ClusterView
    producer_ids: ProducerIdSource
    transactions: TransactionCoordinator

    async def handle(self, call: Call, request: EndTxnRequest) -> EndTxnResponse:
        name, commit = request.transactional_id, request.committed
        producer = TransactionalProducer(name, request.producer_id, request.producer_epoch)
        try:
            if call.version >= 5:
                return await self._end_with_new_epoch(producer, commit=commit)
            producer = producer._replace(connection=call.connection)
            with _errors_for(call, name):
                await self.transactions.run(name, lambda shard: shard.end(producer, commit=commit))
        except KafkaError as error:
            return EndTxnResponse(error_code=error.code)
        return EndTxnResponse()

    async def _end_with_new_epoch(
        self, producer: TransactionalProducer, *, commit: bool
    ) -> EndTxnResponse:
        if not self.view.image.is_upgraded:
            # The client may have heard of the feature before this broker has, so it must retry.
            raise KafkaError(ErrorCode.COORDINATOR_NOT_AVAILABLE)
        granted = await self.transactions.grant_epoch(
            producer.transactional_id,
            lambda shard, spare_id: shard.end_with_new_epoch(producer, spare_id, commit=commit),
            self.producer_ids.take,
        )
        return EndTxnResponse(
            producer_id=granted.producer_id, producer_epoch=granted.producer_epoch
        )


class WriteTxnMarkersApi(Api):
    """From coordinators, and from an operator who aborts a transaction by hand."""

    versions = range(1, 3)
    needs = OnCluster(Operation.CLUSTER_ACTION, Operation.ALTER)

    replicas: ReplicaManager

    def handle(self, call: Call, request: TxnMarkersRequest) -> Reply:
        return MarkerWrite(self.replicas, request.markers).response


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
