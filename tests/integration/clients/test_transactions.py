"""Stock clients commit, abort and move offsets in transactions, and Kafka's tools inspect them."""

import asyncio
import json
from contextlib import closing

import aiokafka
import kafka
import pytest
from confluent_kafka import KafkaException, Producer, TopicPartition

from tests.integration.wire.transactor import Transactor
from tests.support import require_kafka, run_java_tool, wait_until
from tests.support.clients import (
    TIMEOUT_S,
    committed_offsets,
    create_topic,
    group_consumer,
    produce,
    read_all,
    take,
)

#: A value, and whether its transaction commits. Each also stores its number as a group's offset.
SCRIPT = [(b"first", True), (b"undone", False), (b"last", True), (b"undone too", False)]


@pytest.fixture
def topic(bootstrap, topic_name):
    create_topic(bootstrap, topic_name, 2)
    return topic_name


def transactional_producer(bootstrap, name):
    producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": name})
    producer.list_topics(name, TIMEOUT_S)  # Else it sleeps until its next look at the metadata.
    producer.init_transactions(TIMEOUT_S)
    return producer


def values(bootstrap, topic, isolation="read_committed"):
    return sorted(m.value() for m in read_all(bootstrap, topic, 2, {"isolation.level": isolation}))


def with_confluent_kafka(bootstrap, topic):
    producer = transactional_producer(bootstrap, topic)
    with closing(group_consumer(bootstrap, topic)) as consumer:
        group = consumer.consumer_group_metadata()
    for number, (value, commit) in enumerate(SCRIPT):
        producer.begin_transaction()
        for partition in (0, 1):
            producer.produce(topic, value, partition=partition)
        producer.send_offsets_to_transaction([TopicPartition(topic, 0, number)], group, TIMEOUT_S)
        producer.flush(TIMEOUT_S)
        (producer.commit_transaction if commit else producer.abort_transaction)(TIMEOUT_S)


def with_kafka_python(bootstrap, topic):
    producer = kafka.KafkaProducer(bootstrap_servers=bootstrap, transactional_id=topic)
    with closing(producer):
        producer.init_transactions()
        for number, (value, commit) in enumerate(SCRIPT):
            producer.begin_transaction()
            for partition in (0, 1):
                producer.send(topic, value, partition=partition).get(TIMEOUT_S)
            offsets = {kafka.TopicPartition(topic, 0): kafka.OffsetAndMetadata(number, "", -1)}
            producer.send_offsets_to_transaction(offsets, topic)
            (producer.commit_transaction if commit else producer.abort_transaction)()


def with_aiokafka(bootstrap, topic):
    async def play():
        producer = aiokafka.AIOKafkaProducer(bootstrap_servers=bootstrap, transactional_id=topic)
        async with asyncio.timeout(TIMEOUT_S), producer:
            for number, (value, commit) in enumerate(SCRIPT):
                await producer.begin_transaction()
                for partition in (0, 1):
                    await producer.send_and_wait(topic, value, partition=partition)
                offsets = {aiokafka.TopicPartition(topic, 0): number}
                await producer.send_offsets_to_transaction(offsets, topic)
                await (producer.commit_transaction if commit else producer.abort_transaction)()

    asyncio.run(play())


@pytest.mark.parametrize("play", [with_confluent_kafka, with_kafka_python, with_aiokafka])
def test_only_what_was_committed_is_read_and_stored(bootstrap, topic, play):
    play(bootstrap, topic)
    assert committed_offsets(bootstrap, topic, topic) == [2]
    # No isolation level is given: unlike Java, librdkafka skips aborted messages by default.
    by_default = sorted(message.value() for message in read_all(bootstrap, topic, 2))
    assert by_default == [b"first", b"first", b"last", b"last"]
    assert len(values(bootstrap, topic, "read_uncommitted")) == 2 * len(SCRIPT)


def test_a_successor_redoes_what_a_zombie_began_and_the_zombie_cannot_commit(bootstrap, topic):
    source = f"{topic}-source"
    create_topic(bootstrap, source)
    produce(bootstrap, source, [b"a", b"b"])

    def transform(producer):
        producer.begin_transaction()
        with closing(group_consumer(bootstrap, topic, {"enable.auto.commit": False})) as consumer:
            consumer.subscribe([source])
            for message in take(consumer, 2):
                producer.produce(topic, message.value().upper())
            offsets = consumer.position(consumer.assignment())
            group = consumer.consumer_group_metadata()
            producer.send_offsets_to_transaction(offsets, group, TIMEOUT_S)
        producer.flush(TIMEOUT_S)

    transform(zombie := transactional_producer(bootstrap, topic))
    transform(successor := transactional_producer(bootstrap, topic))
    with pytest.raises(KafkaException, match="code=_FENCED"):
        zombie.commit_transaction(TIMEOUT_S)
    successor.commit_transaction(TIMEOUT_S)
    assert committed_offsets(bootstrap, topic, source) == [2]
    wait_until(lambda: values(bootstrap, topic) == [b"A", b"B"])


def test_kafkas_tool_lists_a_transaction_and_aborts_it(bootstrap, topic):
    require_kafka()

    def tool(*arguments):
        return run_java_tool("TransactionsCommand", "--bootstrap-server", bootstrap, *arguments)

    with Transactor(bootstrap, topic) as producer:
        producer.init()
        producer.begin(topic, b"stuck")
        rows = [line.split() for line in tool("list").stdout.decode().splitlines()]
        assert [row[2:] for row in rows if row[0] == topic] == [
            [str(producer.producer_id), "Ongoing"]
        ]
        tool("abort", "--topic", topic, "--partition", 0, "--start-offset", 0)
        assert producer.stable_offset(topic) == 2
        assert values(bootstrap, topic) == []


def test_kafkas_tool_reads_the_coordinators_records(broker, bootstrap, topic):
    require_kafka()
    with Transactor(bootstrap, topic) as producer:
        producer.init()
        producer.init((producer.producer_id, producer.epoch))
        producer.add(topic, (1,))
    logs = broker.data_dir.rglob("__transaction_state-*/*.log")
    (log,) = (path for path in logs if topic.encode() in path.read_bytes())
    dump = run_java_tool("DumpLogSegments", "--transaction-log-decoder", "--files", log)
    last = [line for line in dump.stdout.decode().splitlines() if topic in line][-1]
    value = json.loads(last.partition("payload: ")[2])["data"]
    assert (value["producerId"], value["producerEpoch"]) == (producer.producer_id, 1)
    assert value["transactionPartitions"] == [{"topic": topic, "partitionIds": [1]}]
