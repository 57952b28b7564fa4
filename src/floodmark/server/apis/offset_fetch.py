"""OffsetFetch. Requests for one group, before version 8, are served as a batch of one."""

import asyncio
from functools import partial

from floodmark.coordinators.groups.core import GroupCore
from floodmark.coordinators.groups.records import OffsetValue
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.offset_fetch import (
    OffsetFetchRequest,
    OffsetFetchRequestGroup,
    OffsetFetchRequestTopics,
    OffsetFetchResponse,
    OffsetFetchResponseGroup,
    OffsetFetchResponsePartition,
    OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
)
from floodmark.server.api import Api, Call

_NO_OFFSET = OffsetValue(offset=-1)


async def handle(call: Call, request: OffsetFetchRequest) -> OffsetFetchResponse:
    if call.version >= 8:
        groups = await asyncio.gather(*(_submit(call, request, g) for g in request.groups))
        return OffsetFetchResponse(groups=groups)
    asked = OffsetFetchRequestGroup(request.group_id, topics=None)
    if request.topics is not None:
        asked.topics = [
            OffsetFetchRequestTopics(topic.name, partition_indexes=topic.partition_indexes)
            for topic in request.topics
        ]
    group = await _submit(call, request, asked)
    topics = [
        OffsetFetchResponseTopic(topic.name, [_in_old_form(p) for p in topic.partitions])
        for topic in group.topics
    ]
    return OffsetFetchResponse(topics=topics, error_code=group.error_code)


def _submit(
    call: Call, request: OffsetFetchRequest, asked: OffsetFetchRequestGroup
) -> asyncio.Future[OffsetFetchResponseGroup]:
    def fetch(core: GroupCore) -> OffsetFetchResponseGroup:
        if asked.topics is None:
            topics = _all(call, core, asked.group_id)
        else:
            topics = [_some(call, core, asked.group_id, topic) for topic in asked.topics]
        if request.require_stable and asked.group_id in core.ledger.pending:
            for topic in topics:
                _withhold_unstable(core, asked.group_id, topic)
        return OffsetFetchResponseGroup(asked.group_id, topics)

    return call.broker.groups.submit(asked.group_id, fetch, partial(_refuse, call, asked))


def _refuse(call: Call, asked: OffsetFetchRequestGroup, error: int) -> OffsetFetchResponseGroup:
    # Version 1 has no field for a group's error, and must not look like "no offset".
    topics = [_failed(topic, error) for topic in asked.topics or ()] if call.version < 2 else []
    return OffsetFetchResponseGroup(asked.group_id, topics, error)


def _all(call: Call, core: GroupCore, group_id: str) -> list[OffsetFetchResponseTopics]:
    found: dict[str, list[OffsetFetchResponsePartitions]] = {}
    for name, index, value in core.offsets(group_id):
        found.setdefault(name, []).append(_partition(index, value))
    topics = call.broker.view.image.topics
    return [OffsetFetchResponseTopics(name, topics[name].topic_id, found[name]) for name in found]


def _some(
    call: Call, core: GroupCore, group_id: str, asked: OffsetFetchRequestTopics
) -> OffsetFetchResponseTopics:
    name = asked.name
    if call.version >= 10:
        if (topic := call.broker.view.image.topics_by_id.get(asked.topic_id)) is None:
            return _failed(asked, ErrorCode.UNKNOWN_TOPIC_ID)
        name = topic.name
    partitions = [
        _partition(index, core.offset(group_id, name, index) or _NO_OFFSET)
        for index in asked.partition_indexes
    ]
    return OffsetFetchResponseTopics(name, asked.topic_id, partitions)


def _withhold_unstable(core: GroupCore, group_id: str, topic: OffsetFetchResponseTopics) -> None:
    """A new owner must not start from an offset that a transaction is about to move (KIP-447)."""
    topic.partitions = [
        _partition(found.partition_index, _NO_OFFSET, ErrorCode.UNSTABLE_OFFSET_COMMIT)
        if core.ledger.is_pending(group_id, (topic.name, found.partition_index))
        else found
        for found in topic.partitions
    ]


def _failed(asked: OffsetFetchRequestTopics, error: int) -> OffsetFetchResponseTopics:
    partitions = [_partition(index, _NO_OFFSET, error) for index in asked.partition_indexes]
    return OffsetFetchResponseTopics(asked.name, asked.topic_id, partitions)


def _partition(index: int, value: OffsetValue, error: int = 0) -> OffsetFetchResponsePartitions:
    return OffsetFetchResponsePartitions(
        index, value.offset, value.leader_epoch, value.metadata, error
    )


def _in_old_form(p: OffsetFetchResponsePartitions) -> OffsetFetchResponsePartition:
    return OffsetFetchResponsePartition(
        p.partition_index, p.committed_offset, p.committed_leader_epoch, p.metadata, p.error_code
    )


API = Api(OffsetFetchRequest, range(1, 11), handle)
