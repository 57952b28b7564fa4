"""Traffic that is the same request for request, however many partitions, clients or groups take it.

A real client would make smaller batches over more partitions, and so change the work itself.
"""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.loads import KIB
from floodmark.partition.offsets import LATEST
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import fetch, list_offsets, offset_commit, produce
from floodmark.protocol.messages.create_topics import CreatableTopic, CreateTopicsRequest
from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.heartbeat import HeartbeatRequest
from floodmark.protocol.messages.init_producer_id import InitProducerIdRequest
from floodmark.protocol.messages.join_group import JoinGroupRequest, JoinGroupRequestProtocol
from floodmark.protocol.messages.sync_group import SyncGroupRequest
from floodmark.protocol.records import batches
from floodmark.testing.wire import Connection
from tests.support import BrokerProcess, wait_until

#: How many requests are sent before their replies are read.
WINDOW = 50
PATIENCE_S = 600

_PARTITIONS_PER_TOPIC = 100
_SESSION_MS = 1_800_000


@dataclass(slots=True)
class Partition:
    topic: str
    index: int
    end_offset: int = 0


@dataclass(frozen=True, slots=True)
class Member:
    group: str
    generation: int
    member_id: str


def batch_of(records: int) -> memoryview:
    now_ms = time.time_ns() // 1_000_000
    return batches.build([batches.Record(None, bytes(KIB), now_ms)] * records)


def connect(broker: BrokerProcess) -> Connection:
    return Connection(broker.bootstrap, timeout_s=PATIENCE_S)


def create_partitions(broker: BrokerProcess, count: int) -> list[Partition]:
    """In topics of a hundred, with one request for each."""
    partitions: list[Partition] = []
    with connect(broker) as connection:
        for first in range(0, count, _PARTITIONS_PER_TOPIC):
            name, size = f"topic{first}", min(_PARTITIONS_PER_TOPIC, count - first)
            response = connection.call(CreateTopicsRequest([CreatableTopic(name, size, 1)]), 5)
            _check(response.topics)
            partitions += (Partition(name, index) for index in range(size))
    return partitions


def wait_until_served(broker: BrokerProcess, partitions: Sequence[Partition]) -> None:
    """Until each reports the end that it should have."""

    def is_served(connection: Connection, name: str, some: list[Partition]) -> bool:
        asked = [list_offsets.ListOffsetsPartition(p.index, timestamp=LATEST) for p in some]
        topics = [list_offsets.ListOffsetsTopic(name, asked)]
        (topic,) = connection.call(list_offsets.ListOffsetsRequest(-1, topics=topics), 5).topics
        found = {each.partition_index: each.offset for each in topic.partitions}
        return found == {each.index: each.end_offset for each in some}

    def attempt() -> bool:
        if not broker.running:
            raise RuntimeError(f"{broker.kind} has ended:\n{broker.output()[-3000:]}")
        try:
            with connect(broker) as connection:
                while topics and is_served(connection, *topics[-1]):
                    topics.pop()
        except ConnectionError:
            return False
        return not topics

    topics = _by_topic(partitions)
    wait_until(attempt, PATIENCE_S, f"{broker.kind} to serve its partitions")


class Writer:
    """An idempotent producer with a connection of its own."""

    def __init__(self, broker: BrokerProcess) -> None:
        self.connection = connect(broker)
        self._sequences: dict[tuple[str, int], int] = {}
        self._identity: Any = wait_until(self._ask_for_identity, PATIENCE_S, "a producer id")

    def send(self, partition: Partition, batch: memoryview) -> None:
        header, key = batches.read_header(batch), (partition.topic, partition.index)
        sequence = self._sequences.get(key, 0)
        self._sequences[key] = sequence + header.record_count
        header = replace(
            header,
            producer_id=self._identity.producer_id,
            producer_epoch=self._identity.producer_epoch,
            base_sequence=sequence,
        )
        batches.rewrite_header(batch, header)
        data = [produce.PartitionProduceData(partition.index, batch)]
        topics = [produce.TopicProduceData(partition.topic, partition_data=data)]
        self.connection.send(produce.ProduceRequest(None, -1, PATIENCE_S * 1000, topics), 9)
        partition.end_offset += header.record_count

    def receive(self) -> None:
        _check(self.connection.receive().responses[0].partition_responses)

    def _ask_for_identity(self) -> Any:
        response = self.connection.call(InitProducerIdRequest(None, _SESSION_MS), 1)
        return None if response.error_code else response


def write(pairs: Sequence[tuple[Writer, Partition]], batch: memoryview) -> None:
    """One request for each pair, all sent before any reply is read."""
    for writer, partition in pairs:
        writer.send(partition, batch)
    for writer, _ in pairs:
        writer.receive()


def write_to_each(broker: BrokerProcess, partitions: Sequence[Partition], records: int) -> None:
    writer, batch = Writer(broker), batch_of(records)
    with writer.connection:
        for start in range(0, len(partitions), WINDOW):
            write([(writer, partition) for partition in partitions[start : start + WINDOW]], batch)


def read_last(connection: Connection, partitions: Sequence[Partition], batch: memoryview) -> None:
    """Fetch each partition's last batch, in one request."""

    def last_of(partition: Partition) -> fetch.FetchPartition:
        return fetch.FetchPartition(
            partition.index, fetch_offset=partition.end_offset - 1, partition_max_bytes=1 << 20
        )

    topics = [
        fetch.FetchTopic(name, partitions=list(map(last_of, some)))
        for name, some in _by_topic(partitions)
    ]
    response = connection.call(fetch.FetchRequest(topics=topics), 12)
    sizes = [len(each.records or b"") for topic in response.responses for each in topic.partitions]
    if sizes != [len(batch)] * len(partitions):
        raise RuntimeError(f"fetched {sizes} bytes, and not {len(batch)} from each partition")


def join(connection: Connection, group: str) -> Member:
    """Become the only member of a group."""
    protocols = [JoinGroupRequestProtocol("range", b"")]

    def attempt() -> Any:
        connection.call(FindCoordinatorRequest(group), 2)
        request = JoinGroupRequest(group, _SESSION_MS, _SESSION_MS, "", None, "bench", protocols)
        response = connection.call(request, 3)
        return None if response.error_code else response

    joined = wait_until(attempt, PATIENCE_S, f"a place in group {group}")
    _check([connection.call(SyncGroupRequest(group, joined.generation_id, joined.member_id), 3)])
    return Member(group, joined.generation_id, joined.member_id)


def commit(turns: Sequence[tuple[Connection, Member, Partition]]) -> None:
    """Each member sends a heartbeat, and commits a partition's end."""
    for connection, member, partition in turns:
        identity = member.group, member.generation, member.member_id
        offsets = [
            offset_commit.OffsetCommitRequestPartition(partition.index, partition.end_offset)
        ]
        topics = [offset_commit.OffsetCommitRequestTopic(partition.topic, partitions=offsets)]
        connection.send(HeartbeatRequest(*identity), 3)
        connection.send(offset_commit.OffsetCommitRequest(*identity, topics=topics), 7)
    for connection, _, _ in turns:
        _check([connection.receive(), *connection.receive().topics[0].partitions])


def _by_topic(partitions: Sequence[Partition]) -> list[tuple[str, list[Partition]]]:
    grouped = itertools.groupby(partitions, lambda partition: partition.topic)
    return [(name, list(some)) for name, some in grouped]


def _check(answers: Iterable[Any]) -> None:
    for answer in answers:
        if answer.error_code:
            raise RuntimeError(f"the broker answered {ErrorCode(answer.error_code).name}")
