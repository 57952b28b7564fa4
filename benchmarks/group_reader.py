"""A consumer group that reads a topic while it is written."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.librdkafka_client import CONSUMER_CONFIG, raise_first_error
from tests.support import wait_until
from tests.support.clients import TIMEOUT_S, Config, group_consumer

MEMBERS = 2


class GroupReader:
    """Each member is a thread with a librdkafka consumer, which commits as it does by default."""

    def __init__(self, bootstrap: str, topic: str, security: Config) -> None:
        self._counts = [0] * MEMBERS
        self._shares = [0] * MEMBERS
        self._ended = threading.Event()
        self._pool = ThreadPoolExecutor(MEMBERS)
        # A member hears of a rebalance by its heartbeat, and the measurement waits for that.
        config = {**CONSUMER_CONFIG, "heartbeat.interval.ms": 500, **security}
        self._members = [
            self._pool.submit(self._read, number, bootstrap, topic, config)
            for number in range(MEMBERS)
        ]

    def wait_until_stable(self, partitions: int) -> None:
        def is_stable() -> bool:
            self._check()
            return all(self._shares) and sum(self._shares) == partitions

        wait_until(is_stable, TIMEOUT_S, "the group to be stable")

    def wait_until_read(self, records: int) -> None:
        def is_read() -> bool:
            self._check()
            return sum(self._counts) >= records

        wait_until(is_read, TIMEOUT_S, f"the group to read {records} records", interval=0.005)
        if sum(self._counts) != records:
            raise RuntimeError(f"the group read {sum(self._counts)} records of {records}")

    def close(self) -> None:
        self._ended.set()
        self._pool.shutdown()

    def _check(self) -> None:
        for member in self._members:
            if member.done():
                member.result()

    def _read(self, number: int, bootstrap: str, topic: str, config: Config) -> None:
        def note_share(_: object, partitions: list[object]) -> None:
            self._shares[number] = len(partitions)

        with closing(group_consumer(bootstrap, topic, config)) as consumer:
            consumer.subscribe([topic], on_assign=note_share)
            while not self._ended.is_set():
                messages = consumer.consume(2000, 0.02)
                raise_first_error(messages)
                self._counts[number] += len(messages)
