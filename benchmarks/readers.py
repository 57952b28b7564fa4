"""librdkafka consumers that take each record and do nothing with it: alone, or as a group."""

import ctypes
import threading
import time
from contextlib import ExitStack, closing

from confluent_kafka import OFFSET_BEGINNING

from benchmarks import librdkafka
from floodmark.testing.broker_process import Settings
from tests.support import wait_until
from tests.support.clients import TIMEOUT_S

MEMBERS = 2
_ANY_PARTITION = -1
_POLL_MS = 20


class _Reader:
    """One consumer, polled by a thread of its own."""

    def __init__(self, bootstrap: str, topic: str, partitions: int, config: Settings) -> None:
        config = {
            "bootstrap.servers": bootstrap,
            "group.id": topic,
            "auto.offset.reset": "earliest",
            # By default the client pauses for a second whenever its queue is full.
            "fetch.queue.backoff.ms": 1,
            **config,
        }
        self._topic = topic.encode()
        self._client = librdkafka.Client(librdkafka.CONSUMER, config, topic)
        self._list = librdkafka.topic_partition_list_new(partitions)
        self._partitions = [
            librdkafka.topic_partition_list_add(self._list, self._topic, index).contents
            for index in range(partitions)
        ]
        self._ended = threading.Event()
        self._poller = threading.Thread(target=self._poll)
        self._poller.start()

    def assign_all(self) -> None:
        for partition in self._partitions:
            partition.offset = OFFSET_BEGINNING
        librdkafka.check(librdkafka.assign(self._client.handle, self._list))

    def subscribe(self) -> None:
        topics = librdkafka.topic_partition_list_new(1)
        librdkafka.topic_partition_list_add(topics, self._topic, _ANY_PARTITION)
        librdkafka.check(librdkafka.subscribe(self._client.handle, topics))
        librdkafka.topic_partition_list_destroy(topics)

    def assigned(self) -> int:
        """How many partitions it has, which is the first field of their list."""
        partitions = ctypes.POINTER(ctypes.c_int)()
        librdkafka.check(librdkafka.assignment(self._client.handle, partitions))
        count = partitions.contents.value
        librdkafka.topic_partition_list_destroy(partitions)
        return count

    def taken(self) -> int:
        """The sum of its positions, which move as the thread takes records from the client."""
        librdkafka.check(librdkafka.position(self._client.handle, self._list))
        return sum(max(partition.offset, 0) for partition in self._partitions)

    def close(self) -> None:
        self._ended.set()
        self._poller.join()
        librdkafka.topic_partition_list_destroy(self._list)
        self._client.close()

    def _poll(self) -> None:
        # The handler must not be Python, so it is a C function that only looks at the record.
        handler = librdkafka.message_errstr
        queue = librdkafka.queue_get_consumer(self._client.handle)
        while not self._ended.is_set():
            librdkafka.consume_callback_queue(queue, _POLL_MS, handler, None)
        librdkafka.queue_destroy(queue)


def read_backlog(
    bootstrap: str, topic: str, partitions: int, records: int, security: Settings
) -> float:
    """Read a topic of `records` from its start, or raise. Returns the seconds that it took."""
    config = {"enable.auto.commit": False, "fetch.wait.max.ms": 10, **security}
    with closing(_Reader(bootstrap, topic, partitions, config)) as reader:
        start = time.perf_counter()
        reader.assign_all()
        _wait_until_taken([reader], records)
        return time.perf_counter() - start


class Group:
    """A stable group on an empty topic. Its members commit as they do by default."""

    def __init__(self, bootstrap: str, topic: str, partitions: int, security: Settings) -> None:
        # A member hears of a rebalance by its heartbeat, and the measurement waits for that.
        config = {"heartbeat.interval.ms": 500, **security}
        with ExitStack() as cleanup:
            self._members = [
                cleanup.enter_context(closing(_Reader(bootstrap, topic, partitions, config)))
                for _ in range(MEMBERS)
            ]
            for member in self._members:
                member.subscribe()

            def is_stable() -> bool:
                shares = [member.assigned() for member in self._members]
                return all(shares) and sum(shares) == partitions

            wait_until(is_stable, TIMEOUT_S, "the group to be stable")
            self._cleanup = cleanup.pop_all()

    def wait_until_read(self, records: int) -> None:
        _wait_until_taken(self._members, records)

    def close(self) -> None:
        self._cleanup.close()


def _wait_until_taken(readers: list[_Reader], records: int) -> None:
    def is_taken() -> bool:
        return sum(reader.taken() for reader in readers) == records

    wait_until(is_taken, TIMEOUT_S, f"{records} records to be read", interval=0.005)
