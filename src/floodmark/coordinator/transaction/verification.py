"""Before a transaction's first append, a leader asks its coordinator whether a marker will follow.

A write that no marker follows would hold the last stable offset back for ever (KIP-890). Kafka's
counterpart is `AddPartitionsToTxnManager`. The marker may come

- after the append, as it should;
- between the question and the append, which voids the partition's `VerificationGuard`;
- before the question. Its coordinator then says no. Only an earlier coordinator, replaced without
  knowing it, can still say yes, so a yes counts only from the marker's epoch or a later one.

In version 2 of the protocol, the same question also adds the partition to the transaction. Release
0.1.0 would drop what that stores, so version 2 is served once that release is gone. As in Kafka,
`transaction.version` only tells clients what to send.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from floodmark.cluster.view import ClusterView
from floodmark.coordinator.runtime.inter_broker import InterBrokerSender
from floodmark.coordinator.runtime.shard import TransactionalWriter
from floodmark.coordinator.transaction.coordinator import MARKER_WAIT_S, TransactionCoordinator
from floodmark.coordinator.transaction.inter_broker import (
    AddPartitionsRequest,
    AddPartitionsTopic,
    AddPartitionsTransaction,
)
from floodmark.coordinator.transaction.shard import TransactionalProducer
from floodmark.partition.partition import Partition
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.add_partitions_to_txn import AddPartitionsToTxnResult
from floodmark.runtime.backoff import backoff_s
from floodmark.runtime.network import Network
from floodmark.runtime.tasks import TaskScope

#: What a coordinator's answer means to the writer. Any other means "try again".
_VERDICTS: dict[int, ErrorCode] = {
    ErrorCode.NONE: ErrorCode.NONE,
    ErrorCode.PRODUCER_FENCED: ErrorCode.INVALID_PRODUCER_EPOCH,
    ErrorCode.INVALID_PRODUCER_ID_MAPPING: ErrorCode.INVALID_PRODUCER_ID_MAPPING,
    ErrorCode.TRANSACTION_ABORTABLE: ErrorCode.TRANSACTION_ABORTABLE,
    ErrorCode.INVALID_REQUEST: ErrorCode.INVALID_REQUEST,
}


class VerificationErrors(NamedTuple):
    """How to tell the writer, in codes that its version of the request knows."""

    not_added: ErrorCode
    try_again: ErrorCode


def _has_missed_marker(partition: Partition, producer: TransactionalProducer) -> bool:
    """Whether an earlier transaction is still open here, as on a leader that has been replaced."""
    producers, producer_id = partition.log.producers, producer.producer_id
    return producer_id in producers.open and not producers.is_open(producer_id, producer.epoch)


@dataclass(eq=False, repr=False)
class TransactionVerifier:
    _network: Network
    _view: ClusterView
    _coordinator: TransactionCoordinator
    _tasks: TaskScope

    def __post_init__(self) -> None:
        self._sender = InterBrokerSender[AddPartitionsTransaction, AddPartitionsToTxnResult](
            self._network,
            self._view,
            self._tasks,
            to_request=lambda transactions: (AddPartitionsRequest(transactions=transactions), 5),
            from_response=lambda response: response.results_by_transaction,
        )

    async def verify(
        self,
        producer: TransactionalProducer,
        partitions: Sequence[Partition],
        errors: VerificationErrors,
        *,
        adds: bool,
    ) -> list[ErrorCode]:
        """Whether each partition may take the write. The caller has taken their guards."""
        if adds and not self._view.image.is_upgraded:
            # The client may have heard of the feature before this broker has.
            adds, errors = False, errors._replace(not_added=errors.try_again)
        leaderships = [partition.leadership for partition in partitions]
        ask = self._add(producer, partitions) if adds else self._ask(producer, partitions)
        codes, coordinator_epoch = await ask
        verdicts = []
        for partition, leadership, code in zip(partitions, leaderships, codes, strict=True):
            marked_epoch = partition.log.producers.coordinator_epoch(producer.producer_id)
            verdict = _VERDICTS.get(code, errors.try_again)
            if coordinator_epoch < marked_epoch or partition.leadership is not leadership:
                verdict = errors.try_again
            elif verdict == ErrorCode.TRANSACTION_ABORTABLE:
                verdict = errors.not_added
            elif adds and code == ErrorCode.CONCURRENT_TRANSACTIONS:
                verdict = ErrorCode.CONCURRENT_TRANSACTIONS
            elif adds and not verdict and _has_missed_marker(partition, producer):
                verdict = errors.try_again
            verdicts.append(verdict)
        return verdicts

    async def verify_offset_commit(
        self,
        producer: TransactionalProducer,
        partition: Partition,
        not_added: ErrorCode,
        *,
        adds: bool,
    ) -> TransactionalWriter:
        """Raise unless the producer may write to this partition of the offsets topic."""
        try:
            guard = partition.begin_verification(producer.producer_id, producer.epoch)
        except KafkaError:
            raise KafkaError(ErrorCode.NOT_COORDINATOR) from None
        if guard is not None:
            errors = VerificationErrors(not_added, ErrorCode.COORDINATOR_LOAD_IN_PROGRESS)
            if verdict := (await self.verify(producer, [partition], errors, adds=adds))[0]:
                raise KafkaError(verdict)
        return TransactionalWriter(producer.producer_id, producer.epoch, guard)

    async def _add(
        self, producer: TransactionalProducer, partitions: Sequence[Partition]
    ) -> tuple[list[int], int]:
        """Wait here for the last transaction's markers, so that the client need not back off."""
        loop, attempts = asyncio.get_running_loop(), 0
        deadline = loop.time() + MARKER_WAIT_S
        while True:
            codes, coordinator_epoch = await self._ask(producer, partitions, verify_only=False)
            if codes[0] != ErrorCode.CONCURRENT_TRANSACTIONS or loop.time() >= deadline:
                return codes, coordinator_epoch
            await asyncio.sleep(backoff_s(attempts, 0.005, 0.2))
            attempts += 1

    async def _ask(
        self,
        producer: TransactionalProducer,
        partitions: Sequence[Partition],
        *,
        verify_only: bool = True,
    ) -> tuple[list[int], int]:
        """An answer for each partition, and the earliest epoch that they can be from."""
        unanswered: list[int] = [ErrorCode.COORDINATOR_NOT_AVAILABLE] * len(partitions)
        state = self._coordinator.partition_state(producer.transactional_id)
        if state is None:
            return unanswered, -1
        topics = [
            AddPartitionsTopic(p.topic_name, [p.index], p.partition_id.topic_id) for p in partitions
        ]
        asked = AddPartitionsTransaction(
            producer.transactional_id,
            producer.producer_id,
            producer.epoch,
            verify_only=verify_only,
            topics=topics,
            coordinator_epoch=state.leader_epoch,
        )
        if state.leader == self._view.node_id:
            serve = self._coordinator.verify if verify_only else self._coordinator.add_for_write
            return list(await serve(asked)), state.leader_epoch
        result = await self._sender.send(state.leader, asked)
        answered = result.topic_results if result else ()
        codes = [p.partition_error_code for t in answered for p in t.results_by_partition]
        return codes if len(codes) == len(partitions) else unanswered, state.leader_epoch
