"""Keeps a shard for each led partition of an internal topic, and routes keys to them."""

import asyncio
import functools
import struct
from collections.abc import Callable
from typing import Generic, TypeVar

from floodmark.coordinators.machine import Host, Machine
from floodmark.coordinators.shard import Shard
from floodmark.metadata.view import ClusterView
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.replication.replica import Replica
from floodmark.runtime.environment import Clock
from floodmark.runtime.tasks import TaskScope

M = TypeVar("M", bound=Machine)
R = TypeVar("R")


@functools.lru_cache(maxsize=1024)
def partition_for(key: str, partitions: int) -> int:
    """Kafka's choice: the absolute value of Java's `String.hashCode`, modulo the partitions."""
    code = 0
    for (unit,) in struct.iter_unpack(">H", key.encode("utf-16-be")):
        code = (31 * code + unit) % 2**32
    # Kafka takes the one value that has no positive counterpart for 0.
    return min(code, 2**32 - code) % 2**31 % partitions


def resolve(future: asyncio.Future[R], result: R) -> None:
    """Give a result to a future, unless its client has gone away."""
    if not future.cancelled():
        future.set_result(result)


class Shards(Generic[M]):
    def __init__(
        self,
        topic_name: str,
        view: ClusterView,
        clock: Clock,
        tasks: TaskScope,
        new_machine: Callable[[Host], M],
    ) -> None:
        self.led: dict[int, Shard[M]] = {}
        self._topic_name = topic_name
        self._view = view
        self._clock = clock
        self._tasks = tasks
        self._new_machine = new_machine

    def follow_leadership(self, replica: Replica) -> None:
        if replica.topic_name != self._topic_name:
            return
        if shard := self.led.get(replica.partition):
            if shard.replica is not replica and not replica.is_leader:
                return  # Late news of a topic that has been deleted and created again.
            self.led.pop(replica.partition).close()
        if replica.is_leader:
            shard = Shard(replica, self._view, self._clock, self._tasks, self._new_machine)
            self.led[replica.partition] = shard
            shard.open()

    def close(self) -> None:
        while self.led:
            self.led.popitem()[1].close()

    def partition_for(self, key: str) -> int:
        """The partition that owns `key`, or -1 while there is no topic."""
        topic = self._view.image.topics.get(self._topic_name)
        return partition_for(key, len(topic.assignment)) if topic else -1

    def machine(self, key: str) -> M:
        """The state that owns `key`, which may be ahead of what is committed."""
        shard = self.led.get(self.partition_for(key))
        if shard is None or shard.refusal:
            raise KafkaError(shard.refusal if shard else ErrorCode.NOT_COORDINATOR)
        return shard.machine

    def submit(
        self, key: str, operation: Callable[[M], R], refuse: Callable[[ErrorCode], R]
    ) -> asyncio.Future[R]:
        """Run `operation` now, and give its result once all that it wrote or saw is committed."""
        return self.submit_to(self.partition_for(key), operation, refuse)

    def submit_to(
        self, partition: int, operation: Callable[[M], R], refuse: Callable[[ErrorCode], R]
    ) -> asyncio.Future[R]:
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        shard = self.led.get(partition)
        if shard is None or shard.refusal:
            future.set_result(refuse(shard.refusal if shard else ErrorCode.NOT_COORDINATOR))
            return future
        try:
            result = operation(shard.machine)
        except KafkaError as refusal:
            result = refuse(refusal.code)
        shard.when_committed(lambda error: resolve(future, refuse(error) if error else result))
        return future
