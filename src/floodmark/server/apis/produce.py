"""Produce v3-13: append now, and reply once the batches are committed.

A transaction's first batch for a partition waits for its coordinator's consent before the append.
From version 12 on, it also adds the partition to the transaction (KIP-890).
What becomes of each batch is decided in `partition/delayed_produce.py`.
"""

from floodmark.cluster.view import ClusterView
from floodmark.config.topic import takes_dead_letters
from floodmark.coordinator.transaction.shard import TransactionalProducer
from floodmark.coordinator.transaction.verification import TransactionVerifier, VerificationErrors
from floodmark.partition.batch_scanner import BatchScanner
from floodmark.partition.delayed_produce import DelayedProduce, Unverified, attributes
from floodmark.partition.fetch.read_index import ReadIndex
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.produce import (
    LeaderIdAndEpoch,
    NodeEndpoint,
    PartitionProduceResponse,
    ProduceRequest,
    ProduceResponse,
    TopicProduceData,
)
from floodmark.protocol.records.batches import TRANSACTIONAL
from floodmark.runtime.waiting import Deadlines
from floodmark.server.apis.endpoints import current_leader
from floodmark.server.auth.acls import Operation, ResourceType
from floodmark.server.network.slow_queue import TURN_S, SlowQueue
from floodmark.server.requests.api import Api, CloseConnection, Needs, Reply
from floodmark.server.requests.call import Call
from floodmark.server.requests.charges import REQUEST_TIME
from floodmark.server.requests.rules import Each, Whole, on_topic, verdict

_on_write = on_topic(Operation.WRITE)


class ProduceApi(Api):
    versions = range(3, 14)

    view: ClusterView
    replicas: ReplicaManager
    read_index: ReadIndex
    verifier: TransactionVerifier
    deadlines: Deadlines
    slow_queue: SlowQueue
    scanner: BatchScanner

    @property
    def needs(self) -> Needs:
        topics = Each(
            "topic_data", self._authorize_topic, "responses", self.refuse_all, self.handle
        )
        return Whole(_authorize_transaction, self.refuse_all), topics

    def handle(self, call: Call, request: ProduceRequest) -> Reply:
        produce = self._begin(call, request)
        unverified = request.transactional_id is not None and produce.begin_verification()
        if unverified:
            return self._verify_and_append(call, request, produce, unverified)
        if self._take_turn(call, produce):
            return _reply(request, produce)
        return self._append_rest(call, request, produce)

    def refuse_all(self, call: Call, request: ProduceRequest, code: ErrorCode) -> ProduceResponse:
        if request.acks == 0 and code == ErrorCode.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            raise CloseConnection(f"a produce request with acks=0 failed: {code.name}")
        produce = self._begin(call, request)
        while not self._take_turn(call, produce, KafkaError(code)):
            pass
        return produce.response

    def _authorize_topic(
        self, call: Call, request: ProduceRequest, data: TopicProduceData
    ) -> ErrorCode:
        if name := data.name or call.authorizer.topic_name(data.topic_id):
            if call.may(Operation.WRITE, ResourceType.TOPIC, name):
                return ErrorCode.NONE
            # Brokers bring each other dead letters, with no right but the one to replicate.
            topic = self.view.image.topics.get(name)
            if topic and takes_dead_letters(topic.settings) and call.may(Operation.CLUSTER_ACTION):
                return ErrorCode.NONE
        return _on_write(call, request, data)

    def _begin(self, call: Call, request: ProduceRequest) -> DelayedProduce:
        parts = self.replicas, self.read_index, self.deadlines
        return DelayedProduce(request, call.version, call.produce_order, *parts)

    def _take_turn(
        self, call: Call, produce: DelayedProduce, error: KafkaError | None = None
    ) -> bool:
        """Say whether all is appended. A short request can hold minutes of decompression."""
        is_done = produce.append_some(TURN_S, error)
        if produce.refused:
            for topic, answer in produce.refused:
                self._explain(call, topic, answer, produce.response)
            produce.refused.clear()
        return is_done

    async def _verify_and_append(
        self, call: Call, request: ProduceRequest, produce: DelayedProduce, unverified: Unverified
    ) -> Reply:
        # Producers retry on NOT_ENOUGH_REPLICAS, and know no code that says what is really amiss.
        codes = VerificationErrors(
            ErrorCode.TRANSACTION_ABORTABLE if call.version >= 11 else ErrorCode.INVALID_TXN_STATE,
            ErrorCode.NOT_ENOUGH_REPLICAS,
        )
        for id_and_epoch, guards in unverified.items():
            producer = TransactionalProducer(request.transactional_id or "", *id_and_epoch)
            errors = await self.verifier.verify(
                producer, list(guards), codes, adds=call.version >= 12
            )
            for (partition, guard), error in zip(guards.items(), errors, strict=True):
                produce.verdicts[partition] = error or guard
        if self._take_turn(call, produce):
            return _reply(request, produce)
        return await self._append_rest(call, request, produce)

    async def _append_rest(
        self, call: Call, request: ProduceRequest, produce: DelayedProduce
    ) -> Reply:
        while True:
            if (unscanned := produce.unscanned) is not None:
                produce.note_scanned(await self.scanner.scan(*unscanned))
                is_done = self._take_turn(call, produce)
            else:
                is_done = await self.slow_queue.run(lambda: self._take_turn(call, produce))
                if call.charges and not is_done:
                    call.charges.spend(REQUEST_TIME, TURN_S)  # It ran outside this coroutine.
            if is_done:
                return _reply(request, produce)

    def _explain(
        self, call: Call, key: str | bytes, answer: PartitionProduceResponse, whole: ProduceResponse
    ) -> None:
        if found := current_leader(self.view, call, key, answer.index, answer.error_code):
            leader, epoch = found
            answer.current_leader = LeaderIdAndEpoch(leader.node_id, epoch)
            if (endpoint := NodeEndpoint(*leader)) not in whole.node_endpoints:
                whole.node_endpoints = [*whole.node_endpoints, endpoint]
        if answer.error_code == ErrorCode.KAFKA_STORAGE_ERROR and call.version < 4:
            answer.error_code = ErrorCode.NOT_LEADER_OR_FOLLOWER  # Such clients retry only this.


def _reply(request: ProduceRequest, produce: DelayedProduce) -> Reply:
    if request.acks:
        return produce.reply()
    if produce.refusal:
        raise CloseConnection(f"a produce request with acks=0 failed: {produce.refusal}")
    return None


def _authorize_transaction(call: Call, request: ProduceRequest) -> ErrorCode:
    for topic in request.topic_data:
        for data in topic.partition_data:
            if attributes(data) & TRANSACTIONAL:
                if (name := request.transactional_id) is None:
                    return ErrorCode.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
                return verdict(call, Operation.WRITE, ResourceType.TRANSACTIONAL_ID, name)
    return ErrorCode.NONE
