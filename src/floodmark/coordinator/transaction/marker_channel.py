"""Takes a transaction's markers to the leaders of its partitions, and writes them there.

A marker is delivered once it is committed. Until then it is sent again, for as long as it takes.
Kafka's counterpart is `TransactionMarkerChannelManager`.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from floodmark.cluster.records import NO_LEADER
from floodmark.cluster.view import ClusterView
from floodmark.coordinator.runtime.inter_broker import InterBrokerSender
from floodmark.coordinator.runtime.runtime import resolve
from floodmark.coordinator.transaction.inter_broker import (
    TxnMarkerEntry,
    TxnMarkersRequest,
    TxnMarkerTopic,
)
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.partition.waiters import Callback
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.write_txn_markers import (
    WritableTxnMarkerPartitionResult,
    WritableTxnMarkerResult,
    WritableTxnMarkerTopicResult,
    WriteTxnMarkersResponse,
)
from floodmark.protocol.records.markers import Marker
from floodmark.protocol.schema import NO_UUID
from floodmark.runtime.backoff import backoff_s
from floodmark.runtime.network import Network
from floodmark.runtime.tasks import TaskScope

logger = logging.getLogger(__name__)

_ATTEMPTS_BEFORE_WARNING = 15
#: How long a leader waits for a coordinator's markers to commit. It is short, because responses
#: leave in order and others wait behind. A marker that is sent again is not written again.
_COORDINATOR_WAIT_S = 0.5
_TOOL_WAIT_S = 15.0


class MarkerChannel:
    def __init__(
        self, network: Network, view: ClusterView, replicas: ReplicaManager, tasks: TaskScope
    ) -> None:
        self._view = view
        self._replicas = replicas
        self._sender = InterBrokerSender[TxnMarkerEntry, WritableTxnMarkerResult](
            network, view, tasks, _to_request, lambda r: r.markers
        )

    async def send(
        self, marker: Marker, partitions: Iterable[PartitionId], done: Callable[[], None]
    ) -> None:
        remaining = list(partitions)
        attempts = 0
        while failures := await self._attempt(marker, remaining):
            remaining = list(failures)
            await asyncio.sleep(backoff_s(attempts))
            attempts += 1
            if attempts == _ATTEMPTS_BEFORE_WARNING:
                topic = self._view.image.topics_by_id.get(remaining[0].topic_id)
                logger.warning(
                    "The transaction of producer %d cannot end yet: %d of its partitions have"
                    " not taken their marker, such as %s-%d (%s)",
                    marker.producer_id,
                    len(remaining),
                    topic and topic.name,
                    remaining[0].partition,
                    failures[remaining[0]].name,
                )
        done()

    async def _attempt(
        self, marker: Marker, partitions: Sequence[PartitionId]
    ) -> dict[PartitionId, ErrorCode]:
        """Ask every leader once, and return the partitions that still need the marker."""
        image = self._view.image
        failures: dict[PartitionId, ErrorCode] = {}
        by_leader: dict[int, dict[bytes, list[int]]] = {}
        for partition_id in partitions:
            # A missing topic is deleted, not late. Whoever added it to the transaction had seen
            # its creation but no later coordinator's election, and this broker has seen its own.
            if partition_id.topic_id in image.topics_by_id:
                failures[partition_id] = ErrorCode.LEADER_NOT_AVAILABLE
                state = image.partitions.get(partition_id)
                if state and state.leader != NO_LEADER:
                    by_topic = by_leader.setdefault(state.leader, {})
                    by_topic.setdefault(partition_id.topic_id, []).append(partition_id.partition)
        entries = {leader: self._entry(marker, by_topic) for leader, by_topic in by_leader.items()}
        own = entries.pop(self._view.node_id, None)
        asked = [(entry, self._sender.send(leader, entry)) for leader, entry in entries.items()]
        if own:
            response = await MarkerWrite(self._replicas, [own]).response
            _note_results(own, response.markers[0], failures)
        for entry, answer in asked:
            if result := await answer:
                _note_results(entry, result, failures)
        return failures

    def _entry(self, marker: Marker, by_topic: dict[bytes, list[int]]) -> TxnMarkerEntry:
        topics = self._view.image.topics_by_id
        return TxnMarkerEntry(
            marker.producer_id,
            marker.producer_epoch,
            marker.is_commit,
            [TxnMarkerTopic(topics[key].name, indexes, key) for key, indexes in by_topic.items()],
            marker.coordinator_epoch,
            marker.transaction_version,
            marker.serial,
        )


def _to_request(entries: Sequence[TxnMarkerEntry]) -> tuple[TxnMarkersRequest, int]:
    """Release 0.1.0 has only version 1, and is gone before any transaction has a version."""
    return TxnMarkersRequest(entries), 2 if any(e.transaction_version for e in entries) else 1


def _note_results(
    entry: TxnMarkerEntry, result: WritableTxnMarkerResult, failures: dict[PartitionId, ErrorCode]
) -> None:
    for topic, answered in zip(entry.topics, result.topics, strict=False):
        for partition in answered.partitions:
            partition_id = PartitionId(topic.topic_id, partition.partition_index)
            # A partition that knows a later epoch of the producer is past this transaction.
            if partition.error_code in (ErrorCode.NONE, ErrorCode.INVALID_PRODUCER_EPOCH):
                failures.pop(partition_id, None)
            else:
                failures[partition_id] = ErrorCode(partition.error_code)


class MarkerWrite:
    """Appends markers at once. Its `response` comes when they are committed, or time is up."""

    def __init__(self, replicas: ReplicaManager, entries: Sequence[TxnMarkerEntry]) -> None:
        loop = asyncio.get_running_loop()
        self.response: asyncio.Future[WriteTxnMarkersResponse] = loop.create_future()
        self._replicas = replicas
        self._waiters: list[tuple[Partition, Callback]] = []
        self._results = [
            WritableTxnMarkerResult(each.producer_id, [self._append(each, t) for t in each.topics])
            for each in entries
        ]
        is_from_tool = any(entry.serial < 0 for entry in entries)
        wait_s = _TOOL_WAIT_S if is_from_tool else _COORDINATOR_WAIT_S
        self._timer = loop.call_later(wait_s, self._time_out)
        self._uncommitted = len(self._waiters)
        if not self._waiters:
            self._respond()
        for partition, waiter in self._waiters:
            partition.wait_for_commit(waiter)

    def _append(self, entry: TxnMarkerEntry, topic: TxnMarkerTopic) -> WritableTxnMarkerTopicResult:
        marker = Marker(
            entry.producer_id,
            entry.producer_epoch,
            entry.transaction_result,
            entry.coordinator_epoch,
            entry.serial,
            entry.transaction_version,
        )
        results = []
        for index in topic.partition_indexes:
            result = WritableTxnMarkerPartitionResult(index, ErrorCode.REQUEST_TIMED_OUT)
            results.append(result)
            try:
                key = topic.name if topic.topic_id == NO_UUID else topic.topic_id
                partition = self._replicas.leader(key, index)
                if marker.producer_id < 0 or marker.producer_epoch < 0:
                    raise KafkaError(ErrorCode.INVALID_PRODUCER_EPOCH)
                end_offset = partition.append_marker(marker)
                waiter = Callback(end_offset, partial(self._on_committed, result))
                self._waiters.append((partition, waiter))
            except KafkaError as error:
                result.error_code = error.code
        return WritableTxnMarkerTopicResult(topic.name, results)

    def _on_committed(self, result: WritableTxnMarkerPartitionResult, outcome: ErrorCode) -> None:
        result.error_code = outcome
        self._uncommitted -= 1
        if not self._uncommitted:
            self._respond()

    def _time_out(self) -> None:
        for partition, waiter in self._waiters:
            partition.forget(waiter)
        self._respond()

    def _respond(self) -> None:
        self._timer.cancel()
        resolve(self.response, WriteTxnMarkersResponse(self._results))
