"""Finds the groups whose unread records retention is about to delete, or has deleted."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from floodmark.audit import live
from floodmark.audit.model import Backlog, Topic
from floodmark.cli.kafka.connection import Connection, Partition
from floodmark.cli.kafka.errors import explain

_READ_TIMEOUT_S = 5


def find_backlogs(
    connection: Connection, topics: Mapping[str, Topic], notes: list[str]
) -> list[Backlog]:
    served = {
        (name, partition.index)
        for name, topic in topics.items()
        if live.expires(topic)
        for partition in topic.partitions
        if partition.leader is not None
    }
    try:
        groups = dict(_committed_offsets(connection, served, notes))
        return list(_backlogs(connection, topics, groups))
    except KafkaException as error:
        # A cluster in trouble is when the other findings matter most.
        notes.append(f"The lag of groups was not checked: {explain(error.args[0])}")
        return []


def _committed_offsets(
    connection: Connection, served: set[Partition], notes: list[str]
) -> Iterator[tuple[str, dict[Partition, int]]]:
    listing = connection.ask(connection.admin.list_consumer_groups)
    if listing.errors:
        notes.append("Some brokers did not list their groups, whose lag was not checked.")
    for group in sorted(found.group_id for found in listing.valid):
        request = [ConsumerGroupTopicPartitions(group)]
        answer = connection.ask(connection.admin.list_consumer_group_offsets, request)
        offsets = {(p.topic, p.partition): p.offset for p in answer.topic_partitions or []}
        yield group, {p: offset for p, offset in offsets.items() if p in served and offset >= 0}


def _backlogs(
    connection: Connection, topics: Mapping[str, Topic], groups: Mapping[str, dict[Partition, int]]
) -> Iterator[Backlog]:
    read = {partition for offsets in groups.values() for partition in offsets}
    starts, ends = connection.start_offsets(read), connection.end_offsets(read)
    old_ends = _ends_of_old_records(connection, topics, ends)
    for group, offsets in groups.items():
        near = {}
        for partition, offset in sorted(offsets.items()):
            extent = live.Extent(starts[partition], ends[partition], old_ends.get(partition, 0))
            found = live.backlog(group, partition, offset, topics[partition[0]], extent)
            if found and found.deleted:
                yield found
            elif found:
                near[partition] = found
        caught_up = _at_their_ends(connection, {p: offsets[p] for p in near})
        yield from (backlog for partition, backlog in near.items() if partition not in caught_up)


def _ends_of_old_records(
    connection: Connection, topics: Mapping[str, Topic], ends: Mapping[Partition, int]
) -> dict[Partition, int]:
    """The offset below which records have used up most of their time."""
    by_moment: dict[int, list[Partition]] = defaultdict(list)
    now_ms = int(time.time() * 1000)
    for partition in ends:
        if (moment := live.old_before_ms(topics[partition[0]], now_ms)) is not None:
            by_moment[moment].append(partition)
    found = {}
    for since_ms, partitions in by_moment.items():
        for partition, offset in connection.offsets_at(partitions, since_ms).items():
            found[partition] = offset if offset >= 0 else ends[partition]
    return found


def _at_their_ends(connection: Connection, offsets: Mapping[Partition, int]) -> set[Partition]:
    """Those with no record from the offset on. A transaction's marker looks like lag."""
    if not offsets:
        return set()
    config = {
        "group.id": "floodmark-audit",
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "enable.partition.eof": True,
        "auto.offset.reset": "earliest",
        "fetch.wait.max.ms": 10,
        "queued.max.messages.kbytes": 4096,
    }
    waiting, ended = set(offsets), set()
    deadline = time.monotonic() + _READ_TIMEOUT_S
    with closing(connection.client(Consumer, config)) as consumer:
        consumer.assign([TopicPartition(*p, offset) for p, offset in offsets.items()])
        while waiting and time.monotonic() < deadline:
            message = consumer.poll(0.1)
            if message is None:
                continue
            partition = (message.topic() or "", message.partition() or 0)
            if partition in waiting:
                waiting.remove(partition)
                consumer.pause([TopicPartition(*partition)])
                error = message.error()
                if error is not None and error.code() == KafkaError._PARTITION_EOF:
                    ended.add(partition)
    return ended
