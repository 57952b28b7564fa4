"""Partitions by name, and ListOffsets in terms of them, for whoever sends the request. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from floodmark.protocol.messages.list_offsets import (
    ListOffsetsPartition,
    ListOffsetsRequest,
    ListOffsetsResponse,
    ListOffsetsTopic,
)

#: A topic's name and a partition's index: Kafka's `TopicPartition`.
Partition = tuple[str, int]
Offsets = Mapping[Partition, int]

#: In place of a timestamp: a log's end, and its start.
LATEST, EARLIEST = -1, -2
#: In place of a replica's id. Only a leader answers a consumer, and with its high watermark. Any
#: replica answers the debugging id, and with the end of its own log.
CONSUMER_ID, DEBUGGING_REPLICA_ID = -1, -2


def by_topic(partitions: Iterable[Partition]) -> dict[str, list[int]]:
    topics = defaultdict(list)
    for topic, index in partitions:
        topics[topic].append(index)
    return dict(topics)


def list_offsets_request(
    partitions: Iterable[Partition], timestamp: int, replica_id: int
) -> ListOffsetsRequest:
    return request_for_each(dict.fromkeys(partitions, timestamp), replica_id)


def request_for_each(timestamps: Mapping[Partition, int], replica_id: int) -> ListOffsetsRequest:
    topics = [
        ListOffsetsTopic(t, [ListOffsetsPartition(i, -1, timestamps[t, i]) for i in indexes])
        for t, indexes in by_topic(timestamps).items()
    ]
    return ListOffsetsRequest(replica_id, topics=topics)


def listed_offsets(response: ListOffsetsResponse) -> dict[Partition, int]:
    """A partition that was answered with an error is left out."""
    return {
        (topic.name, answer.partition_index): answer.offset
        for topic in response.topics
        for answer in topic.partitions
        if not answer.error_code
    }
