"""A new share group works through a backlog, and accepts each record.

The clock starts once every member has the partition, and stops when every acceptance is answered.
Afterwards the group's lag at the broker must agree with the clients' count.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import KafkaException, ShareConsumer

from benchmarks.java_client import JavaHost
from floodmark.protocol.messages import describe_share_group_offsets as offsets
from floodmark.protocol.messages.share_group_describe import ShareGroupDescribeRequest
from tests.integration.wire.driver import GROUP, SET, Driver
from tests.support import wait_until
from tests.support.clients import TIMEOUT_S

CONSUMERS = 16
_POLL_S = 0.02
#: Kafka's lag is off by some of the records that were in flight, of which it allows so many.
_LAG_ERROR_MAX = 2000
_START = "share.auto.offset.reset"

#: Consumes for so many seconds, or until no record is left. Returns how many were accepted.
Consume = Callable[[float], int]


class Backlog(NamedTuple):
    bootstrap: str
    topic: str
    records: int


#: Makes the members of a group, which wait to be told to consume.
Members = Callable[[Backlog, str], AbstractContextManager[Consume]]


class JavaConsumers(JavaHost):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory, "QueueHost")

    @contextmanager
    def members(self, backlog: Backlog, group: str) -> Iterator[Consume]:
        def consume(seconds: float) -> int:
            self._tell(seconds)
            return int(self._answer())

        self._tell(backlog.bootstrap, group, backlog.topic, CONSUMERS, backlog.records)
        yield consume
        self._answer()


@contextmanager
def librdkafka_members(backlog: Backlog, group: str) -> Iterator[Consume]:
    """The binding makes an object for each record, but no Python runs for one."""
    started, drained, is_over = threading.Event(), threading.Event(), threading.Event()
    committed = threading.Semaphore(0)
    taken = [0] * CONSUMERS
    errors: list[KafkaException | None] = []

    def run(number: int) -> None:
        config = {"bootstrap.servers": backlog.bootstrap, "group.id": group, "log_level": 3}
        with ShareConsumer(config) as consumer:
            try:
                consumer.set_acknowledgement_commit_callback(lambda _, error: errors.append(error))
                consumer.subscribe([backlog.topic])
                started.wait()
                while not is_over.is_set():
                    taken[number] += len(consumer.poll(_POLL_S))
                    if sum(taken) >= backlog.records:
                        drained.set()
                errors.extend(consumer.commit_sync().values())
            finally:
                committed.release()

    def consume(seconds: float) -> int:
        started.set()
        drained.wait(seconds)
        is_over.set()
        for _ in range(CONSUMERS):
            committed.acquire()
        return sum(taken)

    with ThreadPoolExecutor(CONSUMERS) as pool:
        runs = pool.map(run, range(CONSUMERS))
        try:
            yield consume
        finally:
            is_over.set()
            started.set()
        list(runs)
    for error in filter(None, errors):
        raise error


@contextmanager
def share_group(backlog: Backlog, group: str, members: Members) -> Iterator[Consume]:
    """A group that starts at the earliest record, and whose members are ready."""
    accepted = 0

    def is_assigned() -> bool:
        (described,) = wire.call(ShareGroupDescribeRequest([group]), 1).groups
        return sum(bool(m.assignment.topic_partitions) for m in described.members) == CONSUMERS

    def lag() -> int:
        request = offsets.DescribeShareGroupOffsetsRequest(
            [offsets.DescribeShareGroupOffsetsRequestGroup(group, None)]
        )
        return int(wire.call(request, 1).groups[0].topics[0].partitions[0].lag)

    def consume_and_count(seconds: float) -> int:
        nonlocal accepted
        accepted = consume(seconds)
        return accepted

    with Driver(backlog.bootstrap) as wire:
        wire.alter(GROUP, group, (_START, SET, "earliest"))
        wire.wait_for_setting(GROUP, group, _START, "earliest")
        with members(backlog, group) as consume:
            wait_until(is_assigned, TIMEOUT_S, "every member to have the partition", interval=0.1)
            yield consume_and_count
        if abs((done := backlog.records - lag()) - accepted) > _LAG_ERROR_MAX:
            raise RuntimeError(f"the broker has {done} records as done, its clients {accepted}")
