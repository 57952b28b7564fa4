"""The steps that most tests with a real client share, done with librdkafka."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_INVALID,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from floodmark.testing.broker_process import Settings
from floodmark.testing.waiting import wait_until

Config = Mapping[str, Any]
TIMEOUT_S = 60
_EARLIEST = OffsetSpec.earliest()  # type: ignore[no-untyped-call]
_LATEST = OffsetSpec.latest()  # type: ignore[no-untyped-call]


def admin_client(bootstrap: str) -> AdminClient:
    return AdminClient({"bootstrap.servers": bootstrap, "log_level": 4})


def create_topic(
    bootstrap: str, topic: str, partitions: int = 1, settings: Settings | None = None
) -> None:
    """Create a topic and wait until each of its partitions is served."""
    admin = admin_client(bootstrap)
    config = {name: str(value) for name, value in (settings or {}).items()}
    admin.create_topics([NewTopic(topic, partitions, config=config)])[topic].result(TIMEOUT_S)
    _offsets(bootstrap, topic, partitions, _LATEST, admin)


def delete_topic(bootstrap: str, topic: str) -> None:
    admin = admin_client(bootstrap)
    admin.delete_topics([topic])[topic].result(TIMEOUT_S)


def start_offsets(bootstrap: str, topic: str, partitions: int = 1) -> list[int]:
    return _offsets(bootstrap, topic, partitions, _EARLIEST)


def end_offsets(bootstrap: str, topic: str, partitions: int = 1) -> list[int]:
    return _offsets(bootstrap, topic, partitions, _LATEST)


def _offsets(
    bootstrap: str, topic: str, partitions: int, which: OffsetSpec, admin: AdminClient | None = None
) -> list[int]:
    wanted = {TopicPartition(topic, index): which for index in range(partitions)}

    def ask() -> list[int] | None:
        nonlocal admin
        if admin is None:
            admin = admin_client(bootstrap)
        answers = admin.list_offsets(wanted, request_timeout=10)
        # A leader takes a moment after a creation or a restart. To raise its error would make a
        # cycle that keeps the callers' clients reconnecting until the next full collection.
        if errors := [error for answer in answers.values() if (error := answer.exception())]:
            # A client that has seen a partition without a leader does not look again.
            if any(error.args[0].code() == KafkaError._NOENT for error in errors):
                admin = None
            return None
        offsets = [answers[partition].result().offset for partition in wanted]
        return None if OFFSET_INVALID in offsets else offsets  # Its leader did not answer.

    return wait_until(ask, TIMEOUT_S, f"the offsets of {topic}", interval=0.05)


def produce(
    bootstrap: str, topic: str, records: Iterable[bytes | Config], config: Config | None = None
) -> list[Message]:
    """Write values, or keywords for `Producer.produce`. Raise unless all are acknowledged."""
    producer = Producer({"bootstrap.servers": bootstrap, **(config or {})})
    reports: list[Message] = []
    errors: list[KafkaError] = []

    def report(error: KafkaError | None, message: Message) -> None:
        reports.append(message)
        if error is not None:
            errors.append(error)

    for count, record in enumerate(records, start=1):
        fields: Config = {"value": record} if isinstance(record, bytes) else record
        producer.produce(topic, on_delivery=report, **fields)
        if count % 50_000 == 0:  # Half of the default queue.
            producer.flush(TIMEOUT_S)
    if unanswered := producer.flush(TIMEOUT_S):
        raise TimeoutError(f"{unanswered} records for {topic} got no answer")
    if errors:
        raise KafkaException(errors[0])
    return reports


def begin_transaction(bootstrap: str, topic: str, value: bytes) -> Producer:
    """Leaves it open, with this one record in the log."""
    producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": topic})
    producer.init_transactions(TIMEOUT_S)
    producer.begin_transaction()
    producer.produce(topic, value)
    producer.flush(TIMEOUT_S)
    return producer


def group_consumer(bootstrap: str, group: str, config: Config | None = None) -> Consumer:
    """A consumer with default settings, except that a new group reads from the start."""
    basics = {"bootstrap.servers": bootstrap, "group.id": group, "auto.offset.reset": "earliest"}
    return Consumer({**basics, **(config or {})})


def take(consumer: Consumer, count: int) -> list[Message]:
    """The next `count` records."""
    messages: list[Message] = []

    def enough() -> bool:
        for message in consumer.consume(count - len(messages), timeout=0.1):
            if message.error():
                raise KafkaException(message.error())
            messages.append(message)
        return len(messages) == count

    wait_until(enough, TIMEOUT_S, f"{count} records", interval=0)
    return messages


def read_all(
    bootstrap: str, topic: str, partitions: int = 1, config: Config | None = None
) -> Iterator[Message]:
    """Every record that a topic holds, read outside any group and with checksums verified."""
    reading = {
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "check.crcs": True,
        "fetch.wait.max.ms": 10,
        "fetch.queue.backoff.ms": 5,
        **(config or {}),
    }
    with closing(group_consumer(bootstrap, "never-joined", reading)) as consumer:
        unfinished: set[int | None] = set(range(partitions))
        consumer.assign([TopicPartition(topic, i, OFFSET_BEGINNING) for i in range(partitions)])
        while unfinished:
            messages = wait_until(
                lambda: consumer.consume(1000, timeout=0.02), TIMEOUT_S, topic, interval=0
            )
            for message in messages:
                error = message.error()
                if error is None:
                    yield message
                elif error.code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
                else:
                    raise KafkaException(error)


def committed_offsets(bootstrap: str, group: str, topic: str, partitions: int = 1) -> list[int]:
    """A group's offset in each partition, negative where it has none."""
    with closing(group_consumer(bootstrap, group, {"enable.auto.commit": False})) as consumer:
        wanted = [TopicPartition(topic, index) for index in range(partitions)]

        def ask() -> list[int] | None:
            try:
                return [partition.offset for partition in consumer.committed(wanted, 10)]
            except KafkaException:  # The coordinator takes a moment after a restart.
                return None

        return wait_until(ask, TIMEOUT_S, f"the offsets of group {group}", interval=0.05)
