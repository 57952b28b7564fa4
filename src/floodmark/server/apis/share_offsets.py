"""The APIs that describe, alter and delete where a share group stands in its partitions."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from floodmark.cluster.view import ClusterView
from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.group.shard import GroupCoordinatorShard
from floodmark.coordinator.group.share.offsets import NO_START_OFFSET, Progress, ShareOffsets
from floodmark.coordinator.runtime.records import fits
from floodmark.coordinator.share.high_watermarks import HighWatermarks
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.alter_share_group_offsets import (
    AlterShareGroupOffsetsRequest,
    AlterShareGroupOffsetsResponse,
    AlterShareGroupOffsetsResponsePartition,
    AlterShareGroupOffsetsResponseTopic,
)
from floodmark.protocol.messages.delete_share_group_offsets import (
    DeleteShareGroupOffsetsRequest,
    DeleteShareGroupOffsetsResponse,
    DeleteShareGroupOffsetsResponseTopic,
)
from floodmark.protocol.messages.describe_share_group_offsets import (
    DescribeShareGroupOffsetsRequest,
    DescribeShareGroupOffsetsRequestGroup,
    DescribeShareGroupOffsetsRequestTopic,
    DescribeShareGroupOffsetsResponse,
    DescribeShareGroupOffsetsResponseGroup,
    DescribeShareGroupOffsetsResponsePartition,
    DescribeShareGroupOffsetsResponseTopic,
)
from floodmark.protocol.schema import NO_UUID
from floodmark.server.apis.share_groups import check_is_on
from floodmark.server.auth.acls import Operation, ResourceType
from floodmark.server.network.long_work import LongWork, Steps
from floodmark.server.requests.api import Api, Needs, check_repeats
from floodmark.server.requests.call import Call
from floodmark.server.requests.rules import Each, On, Redacted, on_name, refuse_outright

R = TypeVar("R")
_Partition = DescribeShareGroupOffsetsResponsePartition
#: The answers that wait for a high watermark.
_Lagging = list[tuple[PartitionId, Progress, _Partition]]

_UNKNOWN = ErrorCode.UNKNOWN_TOPIC_OR_PARTITION
#: So many partitions are altered in one step.
_ALTERED_AT_ONCE = 250


def _submit(
    groups: GroupCoordinator, group_id: str, operation: Callable[[GroupCoordinatorShard], R]
) -> asyncio.Future[R | KafkaError]:
    """A refusal is the result, and keeps its message."""

    def attempt(shard: GroupCoordinatorShard) -> R | KafkaError:
        try:
            return operation(shard)
        except KafkaError as error:
            return error

    return groups.submit(group_id, attempt, KafkaError)


def _refuse_groups(
    call: Call, request: DescribeShareGroupOffsetsRequest, error: ErrorCode
) -> DescribeShareGroupOffsetsResponse:
    refused = [
        DescribeShareGroupOffsetsResponseGroup(g.group_id, (), error) for g in request.groups
    ]
    return DescribeShareGroupOffsetsResponse(groups=refused)


def _hide_topics(
    call: Call,
    request: DescribeShareGroupOffsetsRequest,
    response: DescribeShareGroupOffsetsResponse,
) -> None:
    """A hidden topic is refused if the client named it, and otherwise left out."""
    error = ErrorCode.TOPIC_AUTHORIZATION_FAILED
    for asked, group in zip(request.groups, response.groups, strict=True):
        may, topics = call.may if asked.topics is None else call.demand, []
        for topic in group.topics:
            if may(Operation.DESCRIBE, ResourceType.TOPIC, topic.topic_name):
                topics.append(topic)
            elif asked.topics is not None:
                indexes = (each.partition_index for each in topic.partitions)
                blank = [_Partition(index, NO_START_OFFSET, error_code=error) for index in indexes]
                topics.append(replace(topic, topic_id=NO_UUID, partitions=blank))
        group.topics = topics


class DescribeShareGroupOffsetsApi(Api):
    """Start offsets and lag, and in fields of Floodmark's own what the unfinished records do."""

    versions = range(0, 2)
    needs = (
        Each(
            "groups",
            on_name(Operation.DESCRIBE, ResourceType.GROUP, "group_id"),
            "groups",
            _refuse_groups,
        ),
        Redacted(_hide_topics),
    )

    view: ClusterView
    groups: GroupCoordinator
    high_watermarks: HighWatermarks
    long_work: LongWork

    async def handle(
        self, call: Call, request: DescribeShareGroupOffsetsRequest
    ) -> DescribeShareGroupOffsetsResponse:
        check_repeats([group.group_id for group in request.groups])
        try:
            check_is_on(self.view)
        except KafkaError as error:
            return _refuse_groups(call, request, error.code)
        found = await self.long_work.gather(self._read(each.group_id) for each in request.groups)
        groups = []
        lagging: _Lagging = []
        async for asked, offsets in self.long_work.each(zip(request.groups, found, strict=True)):
            group = DescribeShareGroupOffsetsResponseGroup(asked.group_id)
            if isinstance(offsets, KafkaError):
                group.error_code = offsets.code
            else:
                group.topics = await self.long_work.finish(self._describe(asked, offsets, lagging))
            groups.append(group)
        if call.version >= 1:
            ends = await self.high_watermarks.of(key for key, _, _ in lagging)
            async for key, progress, partition in self.long_work.each(lagging):
                if key in ends:
                    partition.lag = progress.lag(ends[key])
        return DescribeShareGroupOffsetsResponse(groups=groups)

    def _read(self, group_id: str) -> asyncio.Future[ShareOffsets | KafkaError]:
        return _submit(self.groups, group_id, lambda shard: shard.share_offsets.snapshot(group_id))

    def _describe(
        self, asked: DescribeShareGroupOffsetsRequestGroup, offsets: ShareOffsets, lagging: _Lagging
    ) -> Steps[list[DescribeShareGroupOffsetsResponseTopic]]:
        # A request may name a partition with a long state many times over.
        topics, progress_in = [], functools.cache(offsets.progress)
        for wanted in (yield from self._all(offsets)) if asked.topics is None else asked.topics:
            topic = self.view.image.topics.get(wanted.topic_name)
            topic_id, partitions = topic.topic_id if topic else NO_UUID, []
            for index in wanted.partitions:
                partitions.append(partition := _Partition(index, NO_START_OFFSET))
                if progress := progress_in(key := PartitionId(topic_id, index)):
                    partition.start_offset = progress.start_offset
                    partition.leader_epoch = progress.leader_epoch
                    partition.in_flight = progress.in_flight
                    partition.redelivered = progress.redelivered
                    partition.archiving = progress.archiving
                    lagging.append((key, progress, partition))
                yield
            topics.append(
                DescribeShareGroupOffsetsResponseTopic(wanted.topic_name, topic_id, partitions)
            )
            yield
        return topics

    def _all(self, offsets: ShareOffsets) -> Steps[Sequence[DescribeShareGroupOffsetsRequestTopic]]:
        indexes: dict[str, set[int]] = {}
        for topic, index in offsets.partitions(self.view.image):
            indexes.setdefault(topic.name, set()).add(index)
            yield
        return [DescribeShareGroupOffsetsRequestTopic(t, sorted(indexes[t])) for t in indexes]


def _check_may_change(view: ClusterView, group_id: str) -> None:
    check_is_on(view)
    if not group_id or not fits(group_id):
        raise KafkaError(ErrorCode.INVALID_GROUP_ID)


_ON_TOPIC = on_name(Operation.READ, ResourceType.TOPIC, "topic_name")


class AlterShareGroupOffsetsApi(Api):
    """Has an empty group deliver everything from the given offsets on, as if for the first time."""

    versions = range(0, 1)
    needs = (
        On(Operation.READ, ResourceType.GROUP, "group_id", refuse_outright),
        Each("topics", _ON_TOPIC, "responses"),
    )

    view: ClusterView
    groups: GroupCoordinator
    long_work: LongWork

    async def handle(
        self, call: Call, request: AlterShareGroupOffsetsRequest
    ) -> AlterShareGroupOffsetsResponse:
        try:
            _check_may_change(self.view, request.group_id)
        except KafkaError as error:
            return AlterShareGroupOffsetsResponse(0, error.code, error.message)
        topics = []
        changes: list[tuple[PartitionId, int, AlterShareGroupOffsetsResponsePartition]] = []
        async for asked in self.long_work.each(request.topics):
            topic, results = self.view.image.topics.get(asked.topic_name), []
            async for item in self.long_work.each(asked.partitions):
                results.append(
                    result := AlterShareGroupOffsetsResponsePartition(item.partition_index)
                )
                if not topic or not 0 <= item.partition_index < len(topic.assignment):
                    result.error_code = _UNKNOWN
                elif item.start_offset < NO_START_OFFSET:
                    result.error_code = ErrorCode.INVALID_REQUEST
                    result.error_message = "A start offset is at least 0, or -1 for none."
                else:
                    key = PartitionId(topic.topic_id, item.partition_index)
                    changes.append((key, item.start_offset, result))
            topic_id = topic.topic_id if topic else NO_UUID
            topics.append(AlterShareGroupOffsetsResponseTopic(asked.topic_name, topic_id, results))
        for start in range(0, len(changes) or 1, _ALTERED_AT_ONCE):
            some = changes[start : start + _ALTERED_AT_ONCE]
            if refusal := await self._alter(request.group_id, {key: at for key, at, _ in some}):
                if not start:
                    return AlterShareGroupOffsetsResponse(0, refusal.code, refusal.message)
                async for _, _, result in self.long_work.each(changes[start:]):
                    result.error_code, result.error_message = refusal.code, refusal.message
                break
            await self.long_work.give_way()
        return AlterShareGroupOffsetsResponse(responses=topics)

    async def _alter(self, group_id: str, offsets: dict[PartitionId, int]) -> KafkaError | None:
        return await _submit(
            self.groups, group_id, lambda shard: shard.share_offsets.alter(group_id, offsets)
        )


class DeleteShareGroupOffsetsApi(Api):
    """Has an empty group forget all that it has delivered from some topics."""

    versions = range(0, 1)

    view: ClusterView
    groups: GroupCoordinator
    long_work: LongWork

    @property
    def needs(self) -> Needs:
        return (
            On(Operation.DELETE, ResourceType.GROUP, "group_id", refuse_outright),
            Each("topics", _ON_TOPIC, "responses", otherwise=self.handle),
        )

    async def handle(
        self, call: Call, request: DeleteShareGroupOffsetsRequest
    ) -> DeleteShareGroupOffsetsResponse:
        group_id, results = request.group_id, []
        try:
            _check_may_change(self.view, group_id)
        except KafkaError as error:
            return DeleteShareGroupOffsetsResponse(0, error.code, error.message)
        async for asked in self.long_work.each(request.topics):
            topic = self.view.image.topics.get(asked.topic_name)
            topic_id = topic.topic_id if topic else NO_UUID
            results.append(DeleteShareGroupOffsetsResponseTopic(asked.topic_name, topic_id))
        topic_ids = {result.topic_id for result in results}
        had = await _submit(
            self.groups, group_id, lambda shard: shard.share_offsets.delete(group_id, topic_ids)
        )
        if isinstance(had, KafkaError):
            return DeleteShareGroupOffsetsResponse(0, had.code, had.message)
        async for result in self.long_work.each(results):
            if result.topic_id not in had:
                result.topic_id, result.error_code = NO_UUID, _UNKNOWN
                result.error_message = "The group has no offsets in a topic of that name."
        return DeleteShareGroupOffsetsResponse(responses=results)
