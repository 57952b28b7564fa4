"""A paced producer and a consumer, both librdkafka through its Python binding."""

import time
from contextlib import closing
from functools import partial
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)

from benchmarks.loads import Load
from tests.support import wait_until
from tests.support.clients import TIMEOUT_S, Config, group_consumer


class Producers:
    """A load's producers, connected, with one record written to every partition.

    `sent` counts those first records too. A record that fails raises at once.
    """

    def __init__(
        self, bootstrap: str, topic: str, load: Load, security: Config | None = None
    ) -> None:
        self._topic = topic
        self._load = load
        self._payloads = load.payloads()
        config: dict[str, Any] = {
            "bootstrap.servers": bootstrap,
            "queue.buffering.max.messages": 0,
            "socket.nagle.disable": True,
            **load.producer_config(),
            **(security or {}),
        }
        self._producers = [Producer(config) for _ in range(load.producers)]
        for producer in self._producers:
            producer.list_topics(topic, TIMEOUT_S)
            for partition in range(load.partitions):
                producer.produce(topic, self._payloads[0], None, partition)
        self.sent = load.producers * load.partitions
        self._flush()

    def pace(self, seconds: float, per_second: int) -> list[float]:
        """Send on a fixed schedule. Returns each record's seconds from plan to acknowledgement.

        Timing from the plan means that a stall also counts against the records it held back.
        """
        (producer,) = self._producers
        latencies: list[float] = []

        def note(planned: float, error: KafkaError | None, message: Message) -> None:
            _raise_on_error(error, message)
            latencies.append(time.perf_counter() - planned)

        start = time.perf_counter()
        for index in range(int(seconds * per_second)):
            planned = start + index / per_second
            while planned - time.perf_counter() > 0.0012:
                producer.poll(0.001)  # Or a slow pace would be slow to see acknowledgements.
            if (early := planned - time.perf_counter()) > 0:
                time.sleep(early)
            producer.produce(
                self._topic,
                self._payloads[index % len(self._payloads)],
                partition=index % self._load.partitions,
                on_delivery=partial(note, planned),
            )
            producer.poll(0)
        self._flush()
        self.sent += len(latencies)
        return latencies

    def close(self) -> None:
        self._producers.clear()

    def _flush(self) -> None:
        for producer in self._producers:
            if unanswered := producer.flush(TIMEOUT_S):
                raise TimeoutError(f"{unanswered} records got no answer")


def _raise_on_error(error: KafkaError | None, message: Message) -> None:
    if error is not None:
        raise KafkaException(error)


def read_back(
    bootstrap: str, topic: str, partitions: int, records: int, security: Config | None = None
) -> float:
    """Read `records` from the start of a topic, or raise. Returns the seconds that it took."""
    config = {
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "fetch.wait.max.ms": 10,
        # By default the client pauses for a second whenever its queue is full.
        "fetch.queue.backoff.ms": 1,
        **(security or {}),
    }
    with closing(group_consumer(bootstrap, "never-joined", config)) as consumer:
        consumer.list_topics(topic, TIMEOUT_S)
        start = time.perf_counter()
        consumer.assign([TopicPartition(topic, i, OFFSET_BEGINNING) for i in range(partitions)])
        while records:
            receive = partial(consumer.consume, min(records, 2000), 1)
            messages = wait_until(receive, TIMEOUT_S, f"the last {records} records", interval=0)
            for error in filter(None, map(Message.error, messages)):
                raise KafkaException(error)
            records -= len(messages)
        return time.perf_counter() - start
