"""An operator follows the guide to deploying, from Apache Kafka to three brokers on etcd."""

import os
import re
import shlex
import time
from contextlib import ExitStack, closing

import javaproperties
import pytest
from confluent_kafka import Producer, TopicPartition

from floodmark.config import TOPIC_SETTINGS, kafka_names
from tests.support import KafkaProcess, free_port, require_kafka, wait_until
from tests.support.clients import (
    TIMEOUT_S,
    admin_client,
    committed_offsets,
    create_topic,
    end_offsets,
    group_consumer,
    produce,
    read_all,
)
from tests.support.etcd_process import EtcdProcess
from tests.support.java import MIRROR_MAKER_JARS, QUICK_START_FLAGS, jvm_command
from tests.support.manual import CHECKOUT, Example, RunningExample, example

pytestmark = pytest.mark.floodmark_only

PAGE = "docs/guides/cluster.md"
MIRROR_SETTINGS = Example("properties", (CHECKOUT / "deploy/mm2.properties").read_text())
#: These spare MirrorMaker a scan of every class, and most partitions of its own topics.
QUICK_START = """
plugin.discovery=service_load
offset.storage.partitions=1
status.storage.partitions=1
"""
PARTITIONS = 3
LARGE = {"message.max.bytes": 4_000_000}
ORDERS = {"retention.ms": -1, "max.message.bytes": 4_000_000}
ORDERS |= {"compression.type": "lz4", "segment.index.bytes": 1_000_000}
ORDERS |= {"errors.deadletterqueue.group.enable": "true"}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def launch(stack, process):
    stack.callback(lambda: print(process.output()[-4000:]))  # Shown if the test failed.
    stack.callback(process.kill)
    process.launch()
    return process


def launch_broker(stack, directory, kafkas_file, node_id, address, etcd):
    directory.mkdir()
    text = kafkas_file.read_text().replace("node.id=1", f"node.id={node_id}")
    kept = [line for line in text.splitlines() if not line.endswith(("factor=1", "isr=1"))]
    kept += [f"{name}=PLAINTEXT://{address}" for name in ("listeners", "advertised.listeners")]
    (directory / "server.properties").write_text("\n".join(kept))
    serve = example(PAGE, "serve --config server.properties").replacing(
        {
            "floodmark serve": "exec floodmark serve --http off --set journal.bytes=16777216",
            "/var/lib/floodmark": "data",
            "etcds://a:2379,b:2379,c:2379": etcd.url,
        }
    )
    return launch(stack, RunningExample(serve, directory, "is ready"))


def launch_mirror_maker(stack, directory, old, addresses):
    settings = MIRROR_SETTINGS.replacing(
        {"old:9092": old, "a:9092,b:9092,c:9092": ",".join(addresses)}
    )
    (directory / "mm2.properties").write_text(settings.text + QUICK_START)
    java = jvm_command(QUICK_START_FLAGS, [MIRROR_MAKER_JARS])
    program = shlex.join([*java, "org.apache.kafka.connect.mirror.MirrorMaker"])
    run = example(PAGE, "connect-mirror-maker.sh")
    run = run.replacing({"connect-mirror-maker.sh": f"exec {program}"})
    return launch(stack, RunningExample(run, directory))


def orders(numbers):
    an_hour_ago = int(time.time() * 1000) - 3_600_000
    return [
        {
            "key": b"customer %d" % (n % 7),
            "value": b"order %d" % n,
            "headers": {"trace": b"%d" % n},
            "timestamp": an_hour_ago + n,
            "partition": n % PARTITIONS,
        }
        for n in numbers
    ]


def write_transactions(address):
    """Markers and aborted records take up offsets, so that the two sides' differ."""
    producer = Producer({"bootstrap.servers": address, "transactional.id": "shop"})
    producer.init_transactions(TIMEOUT_S)
    ends = {b"aborted": producer.abort_transaction, b"committed": producer.commit_transaction}
    for value, end in ends.items():
        producer.begin_transaction()
        for partition in range(PARTITIONS):
            producer.produce("orders", value + b" %d" % partition, partition=partition)
        producer.flush(TIMEOUT_S)
        end(TIMEOUT_S)


def commit(address, group, offsets):
    committed_offsets(address, group, "orders")  # Waits for the coordinator to load.
    with closing(group_consumer(address, group)) as consumer:
        places = [TopicPartition("orders", *place) for place in enumerate(offsets)]
        consumer.commit(offsets=places, asynchronous=False)


def contents(address, topic="orders", partitions=PARTITIONS):
    messages = sorted(read_all(address, topic, partitions), key=lambda m: m.partition())
    return [(m.partition(), m.key(), m.value(), m.headers(), m.timestamp()) for m in messages]


def unread(address, group):
    """What a group would get if it started now, found without moving its offsets."""
    offsets = committed_offsets(address, group, "orders", PARTITIONS)
    messages = read_all(address, "orders", PARTITIONS)
    return {m.value() for m in messages if m.offset() >= offsets[m.partition()]}


def topics(address):
    return set(admin_client(address).list_topics(timeout=TIMEOUT_S).topics)


def consume_as(group, address, directory):
    run = Example("sh", f"floodmark consume orders --until-end --group {group} -b {address}")
    return {line.encode() for line in run.run(directory).splitlines()}


@pytest.mark.timeout(600)
def test_topics_and_groups_move_and_no_consumer_misses_a_record(stack, tmp_path):
    require_kafka()
    few = {"offsets.topic.num.partitions": 3, "transaction.state.log.num.partitions": 1}
    kafka = launch(stack, KafkaProcess(tmp_path / "kafka", few))
    etcd = stack.enter_context(EtcdProcess(tmp_path / "etcd"))
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    brokers = [
        launch_broker(stack, tmp_path / f"new-{n}", kafka.format(), n, address, etcd)
        for n, address in enumerate(addresses, start=1)
    ]
    for process in (kafka, *brokers):
        process.wait_until_ready()
    old, new = kafka.bootstrap, addresses[0]
    both = {"old:9092": old, "a:9092": new}

    create_topic(old, "orders", PARTITIONS, ORDERS)
    create_topic(old, "prices", 1, {"cleanup.policy": "compact"})
    create_topic(new, "prices")  # Its settings must then arrive by an alteration.
    produce(old, "prices", [{"key": b"tea", "value": b"3"}, {"key": b"gone", "value": None}])
    write_transactions(old)
    produce(old, "orders", [*orders(range(600)), {"value": os.urandom(750_000).hex()}], LARGE)
    commit(old, "billing", [100] * PARTITIONS)
    commit(old, "behind", [150] * PARTITIONS)
    topics_before = topics(old)

    mirror = launch_mirror_maker(stack, tmp_path, old, addresses)

    def wait_for(condition, what):
        wait_until(lambda: not mirror.running or condition(), 180, what, interval=0.5)
        assert mirror.running

    wait_for(lambda: "orders" in topics(new), "the topic")
    produce(old, "orders", orders(range(600, 900)))
    compare = example(PAGE, "floodmark topics list")
    described = compare.replacing(both).run(tmp_path)
    assert (
        "Topic orders, with compression.type=lz4, errors.deadletterqueue.group.enable=true,"
        " max.message.bytes=4000000, retention.ms=-1, segment.index.bytes=1000000\n"
    ) in described
    assert ["orders", "3", "3"] in [line.split() for line in described.splitlines()]

    # The cut-over. One group finishes on Kafka, and the other stays behind.
    commit(old, "billing", end_offsets(old, "orders", PARTITIONS))
    expected = contents(old)
    wait_for(lambda: sum(end_offsets(new, "orders", PARTITIONS)) >= len(expected), "the records")
    assert contents(new, "orders") == expected
    assert contents(new, "prices", 1) == contents(old, "prices", 1)
    ends = end_offsets(new, "orders", PARTITIONS)
    assert ends != end_offsets(old, "orders", PARTITIONS)
    wait_for(lambda: committed_offsets(new, "billing", "orders", PARTITIONS) == ends, "billing")
    # MirrorMaker notes few offsets while it copies a backlog, so some partitions may get none.
    wait_for(lambda: max(committed_offsets(new, "behind", "orders", PARTITIONS)) >= 0, "behind")
    old_sum, new_sum, group = example(PAGE, "cksum").replacing(both).run(tmp_path).split("\n", 2)
    assert old_sum == new_sum and "lag 0\n" in group
    prices = compare.replacing(both | {"describe orders": "describe prices"}).run(tmp_path)
    assert prices.count("Topic prices, with cleanup.policy=compact\n") == 2
    mirror.stop()
    assert "Could not create topic" not in mirror.output()

    produce(new, "orders", orders(range(900, 903)))
    fresh = {b"order 900", b"order 901", b"order 902"}
    assert consume_as("billing", new, tmp_path) == fresh
    assert consume_as("behind", new, tmp_path) >= unread(old, "behind") | fresh

    example(PAGE, "topics delete").replacing({"a:9092": new}).run(tmp_path)
    wait_until(lambda: topics(new) == {"orders", "prices", "__consumer_offsets"}, TIMEOUT_S)

    # Going back.
    assert (topics(old), contents(old)) == (topics_before, expected)
    produce(old, "orders", orders([903]))
    assert unread(old, "billing") == {b"order 903"}


def test_every_topic_setting_that_floodmark_lacks_is_excluded():
    excluded = javaproperties.loads(MIRROR_SETTINGS.text)["config.properties.exclude"]
    pattern = "|".join(map(str.strip, excluded.split(",")))
    always_off = [name for name, each in TOPIC_SETTINGS.items() if each.choices == ("false",)]
    assert {
        name for name in [*kafka_names.TOPIC, *always_off] if not re.fullmatch(pattern, name)
    } == set()
