"""The APIs, other than Produce and Fetch, that a partition's leader answers from its log.

A leader may have been replaced without knowing it, so it shows that it still leads before it gives
an offset that a client would act on.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterable, Callable

from floodmark.cluster.controller.administration import check_topic_name
from floodmark.cluster.records import INTERNAL_TOPICS
from floodmark.partition.fetch.read_index import ReadIndex
from floodmark.partition.leadership import Leadership
from floodmark.partition.offsets import (
    LATEST,
    NOT_FOUND,
    end_of_epoch,
    find_offset,
    first_record_from,
    first_younger,
)
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import BY_OFFSET, BY_RETENTION_AGE
from floodmark.protocol.messages.delete_records import (
    DeleteRecordsPartitionResult,
    DeleteRecordsRequest,
    DeleteRecordsResponse,
    DeleteRecordsTopicResult,
)
from floodmark.protocol.messages.describe_producers import (
    DescribeProducersRequest,
    DescribeProducersResponse,
    PartitionResponse,
    ProducerState,
    TopicResponse,
)
from floodmark.protocol.messages.list_offsets import (
    ListOffsetsPartition,
    ListOffsetsPartitionResponse,
    ListOffsetsRequest,
    ListOffsetsResponse,
    ListOffsetsTopicResponse,
)
from floodmark.protocol.messages.offset_for_leader_epoch import (
    EpochEndOffset,
    OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
    OffsetForLeaderPartition,
    OffsetForLeaderTopicResult,
)
from floodmark.protocol.schema import NEVER
from floodmark.server.auth.acls import Operation
from floodmark.server.network.long_work import LongWork
from floodmark.server.requests.api import Api, check_repeats
from floodmark.server.requests.call import Call
from floodmark.server.requests.rules import Each, Unless, on_topic
from floodmark.storage.log_manager import LogManager

#: A tool that gives this as its replica id may ask any replica where its log ends.
_DEBUGGING_REPLICA = -2
#: The version in which each special timestamp appeared.
_SINCE = {-1: 1, -2: 1, -3: 7, -4: 8, -5: 9, -6: 11}

#: Given a topic, a partition's index and the client's leader epoch, finds the partition or raises.
_FindLeader = Callable[[str, int, int], Partition]
_ANY_EPOCH = -1
_DELETIONS_AT_ONCE = 256


class ListOffsetsApi(Api):
    """Finds the offset for a time, or the start or end of a log."""

    versions = range(1, 12)
    needs = Each("topics", on_topic(Operation.DESCRIBE), "topics")

    storage: LogManager
    replicas: ReplicaManager
    read_index: ReadIndex
    long_work: LongWork

    async def handle(self, call: Call, request: ListOffsetsRequest) -> ListOffsetsResponse:
        each = self.long_work.each
        asked: dict[str, Counter[int]] = defaultdict(Counter)
        async for topic in each(request.topics):
            asked[topic.name].update(wanted.partition_index for wanted in topic.partitions)
        topics = []
        read: list[tuple[Partition, Leadership | None, ListOffsetsPartitionResponse]] = []
        async for topic in each(request.topics):
            answers = []
            async for wanted in each({p.partition_index: p for p in topic.partitions}.values()):
                answer = ListOffsetsPartitionResponse(wanted.partition_index)
                if asked[topic.name][wanted.partition_index] > 1:
                    answer.error_code = ErrorCode.INVALID_REQUEST
                elif request.replica_id == _DEBUGGING_REPLICA and wanted.timestamp == LATEST:
                    self._give_own_end(topic.name, answer)
                elif partition := await self._look_up(call, topic.name, wanted, answer, request):
                    read.append((partition, partition.leadership, answer))
                answers.append(answer)
            topics.append(ListOffsetsTopicResponse(topic.name, answers))
        unproven = await self.read_index.unproven(partition for partition, _, _ in read)
        async for partition, leadership, answer in each(read):
            # The proof is of the present leadership, and the answer may be from an earlier one.
            if partition in unproven or partition.leadership is not leadership:
                answer.error_code = ErrorCode.NOT_LEADER_OR_FOLLOWER
                answer.timestamp, answer.offset, answer.leader_epoch = NOT_FOUND
        return ListOffsetsResponse(topics=topics)

    def _give_own_end(self, topic_name: str, answer: ListOffsetsPartitionResponse) -> None:
        try:
            partition = self.replicas.named(topic_name, answer.partition_index)
            answer.offset = partition.log.log_end_offset
            answer.leader_epoch = partition.leader_epoch
        except KafkaError as error:
            answer.error_code = error.code

    async def _look_up(
        self,
        call: Call,
        topic: str,
        wanted: ListOffsetsPartition,
        answer: ListOffsetsPartitionResponse,
        request: ListOffsetsRequest,
    ) -> Partition | None:
        """The partition that gave the answer, unless that is an error."""
        index, timestamp = wanted.partition_index, wanted.timestamp
        try:
            if timestamp < 0 and call.version < _SINCE.get(timestamp, NEVER):
                raise KafkaError(ErrorCode.UNSUPPORTED_VERSION)
            partition = self.replicas.leader(topic, index, wanted.current_leader_epoch)
            read_committed = request.isolation_level == 1
            if request.replica_id == BY_RETENTION_AGE:
                found = first_younger(partition, timestamp)
            elif request.replica_id == BY_OFFSET:
                found = await first_record_from(
                    partition, self.storage.reader, timestamp, read_committed=read_committed
                )
            else:
                found = await find_offset(
                    partition, self.storage.reader, timestamp, read_committed=read_committed
                )
            answer.timestamp, answer.offset, answer.leader_epoch = found
        except KafkaError as error:
            is_too_new = error.code == ErrorCode.OFFSET_NOT_AVAILABLE and call.version < 5
            answer.error_code = ErrorCode.LEADER_NOT_AVAILABLE if is_too_new else error.code
            return None
        return partition


class OffsetForLeaderEpochApi(Api):
    """Says where an epoch ended, by which a consumer learns that its position was truncated."""

    versions = range(2, 5)
    needs = Unless(
        Operation.CLUSTER_ACTION, Each("topics", on_topic(Operation.DESCRIBE, "topic"), "topics")
    )

    replicas: ReplicaManager
    read_index: ReadIndex
    long_work: LongWork

    async def handle(
        self, call: Call, request: OffsetForLeaderEpochRequest
    ) -> OffsetForLeaderEpochResponse:
        each = self.long_work.each
        asked = ((t.topic, p.partition) for t in request.topics for p in t.partitions)
        leader = await _proven_leaders(self.replicas, self.read_index, each(asked))

        def look_up(topic: str, wanted: OffsetForLeaderPartition) -> EpochEndOffset:
            try:
                partition = leader(topic, wanted.partition, wanted.current_leader_epoch)
            except KafkaError as error:
                return EpochEndOffset(error.code, wanted.partition)
            end = end_of_epoch(partition, wanted.leader_epoch)
            return EpochEndOffset(0, wanted.partition, *end)

        topics = [
            OffsetForLeaderTopicResult(
                t.topic, [look_up(t.topic, p) async for p in each(t.partitions)]
            )
            async for t in each(request.topics)
        ]
        return OffsetForLeaderEpochResponse(topics=topics)


class DescribeProducersApi(Api):
    """What the partitions that this broker leads remember of their producers."""

    versions = range(0, 1)
    needs = Each("topics", on_topic(Operation.READ), "topics")

    replicas: ReplicaManager
    read_index: ReadIndex
    long_work: LongWork

    async def handle(
        self, call: Call, request: DescribeProducersRequest
    ) -> DescribeProducersResponse:
        check_repeats([(t.name, index) for t in request.topics for index in {*t.partition_indexes}])
        each = self.long_work.each
        named = ((t.name, index) for t in request.topics for index in t.partition_indexes)
        leader = await _proven_leaders(self.replicas, self.read_index, each(named))

        def describe(name: str, index: int) -> PartitionResponse:
            try:
                check_topic_name(name)
                partition = leader(name, index, _ANY_EPOCH)
            except KafkaError as error:
                return PartitionResponse(index, error.code, error.message)
            producers = [ProducerState(*facts) for facts in partition.log.producers.describe()]
            return PartitionResponse(index, active_producers=producers)

        topics = [
            TopicResponse(
                t.name,
                [describe(t.name, i) async for i in each(dict.fromkeys(t.partition_indexes))],
            )
            async for t in each(request.topics)
        ]
        return DescribeProducersResponse(topics=topics)


async def _proven_leaders(
    replicas: ReplicaManager, read_index: ReadIndex, asked: AsyncIterable[tuple[str, int]]
) -> _FindLeader:
    """Finds only those of `asked` that this broker has just shown that it leads."""
    led: dict[Partition, Leadership | None] = {}
    async for topic, index in asked:
        with contextlib.suppress(KafkaError):
            partition = replicas.leader(topic, index)
            led[partition] = partition.leadership
    unproven = await read_index.unproven(led)

    def leader(topic: str, index: int, current_leader_epoch: int) -> Partition:
        partition = replicas.leader(topic, index, current_leader_epoch)
        if partition in unproven or led.get(partition) is not partition.leadership:
            raise KafkaError(ErrorCode.NOT_LEADER_OR_FOLLOWER)
        return partition

    return leader


class DeleteRecordsApi(Api):
    """Moves the start of partitions that this broker leads."""

    versions = range(0, 3)
    needs = Each("topics", on_topic(Operation.DELETE), "topics")

    replicas: ReplicaManager
    long_work: LongWork

    async def handle(self, call: Call, request: DeleteRecordsRequest) -> DeleteRecordsResponse:
        each, now = self.long_work.each, self.replicas.clock.monotonic
        deadline = now() + max(request.timeout_ms, 0) / 1000
        offsets = {
            (topic.name, partition.partition_index): partition.offset
            async for topic in each(request.topics)
            async for partition in each(topic.partitions)
        }
        results: dict[str, list[DeleteRecordsPartitionResult]] = {}
        deletions = []
        async for (name, index), offset in each(offsets.items()):
            result = DeleteRecordsPartitionResult(index, low_watermark=-1)
            results.setdefault(name, []).append(result)
            try:
                if name in INTERNAL_TOPICS:
                    raise KafkaError(ErrorCode.INVALID_TOPIC_EXCEPTION)
                partition = self.replicas.leader(name, index)
            except KafkaError as error:
                result.error_code = error.code
            else:
                deletions.append((partition, offset, result))
        for start in range(0, len(deletions), _DELETIONS_AT_ONCE):
            some, timeout_s = deletions[start : start + _DELETIONS_AT_ONCE], deadline - now()
            await asyncio.gather(*(_delete(*deletion, timeout_s) for deletion in some))
        return DeleteRecordsResponse(topics=[DeleteRecordsTopicResult(*t) for t in results.items()])


async def _delete(
    partition: Partition, offset: int, result: DeleteRecordsPartitionResult, timeout_s: float
) -> None:
    try:
        result.low_watermark = await partition.delete_records(offset, timeout_s)
    except KafkaError as error:
        result.error_code = error.code
