"""Where a share group's dead letters go, and what becomes of a record that can have none."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from confluent_kafka import AcknowledgeType, Producer
from confluent_kafka import ShareConsumer as StockConsumer

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.records.compression import Compression
from tests.integration.wire.driver import BROKER, DELETE, GROUP, MIB, SET, TOPIC, records_in
from tests.integration.wire.letters import (
    FLAG,
    NAME,
    letters_in,
    reject_all,
    start_offset,
    wait_until_held_up,
)
from tests.integration.wire.share_consumer import (
    NO_BACKOFF,
    REJECT,
    RELEASE,
    ShareConsumer,
    configure_group,
)
from tests.support import wait_until

pytestmark = pytest.mark.floodmark_only

CREATES = "errors.deadletterqueue.auto.create.topics.enable"


@pytest.fixture
def bootstrap(brisk_broker):
    return brisk_broker.bootstrap


@pytest.fixture
def consumer_of(bootstrap, wire):
    """By default, a group has the name of its topic."""
    with contextlib.ExitStack() as stack:

        def consumer_of(topic, group=None):
            topic_id = wire.describe(topic).topic_id
            consumer = ShareConsumer(bootstrap, (group or topic)[:100], "member", topic, topic_id)
            return stack.enter_context(consumer)

        yield consumer_of


def values(wire, topic, count=1):
    return [letter.value for letter in letters_in(wire, topic, count)]


def test_a_job_that_a_stock_client_rejects_is_listed_and_replayed_whole(bootstrap, wire, topic):
    def dlq(*arguments):
        command = [sys.executable, "-m", "floodmark", "dlq", *arguments, "-b", bootstrap]
        return subprocess.run(command, capture_output=True, check=True, timeout=60).stdout

    producer = Producer({"bootstrap.servers": bootstrap, "compression.type": "lz4"})
    producer.produce(topic, b"bill" * 100, b"17", headers=[("trace", b"a"), ("trace", None)])
    assert producer.flush(30) == 0
    settings = {"bootstrap.servers": bootstrap, "share.acknowledgement.mode": "explicit"}
    with contextlib.closing(StockConsumer(settings | {"group.id": topic})) as consumer:
        consumer.subscribe([topic])
        (message,) = wait_until(lambda: list(consumer.poll(0.2)))
        consumer.acknowledge(message, AcknowledgeType.REJECT)
        consumer.commit_sync()
    (letter,) = letters_in(wire, f"{topic}.queue.dlq")
    assert {n[13:]: v for n, v in letter.headers if n.startswith(b"__dlq.errors.")} == {
        b"topic": topic.encode(),
        b"partition": b"0",
        b"offset": b"0",
        b"group": topic.encode(),
        b"delivery.count": b"1",
        b"message": b"Offset rejected by client.",
    }
    assert "floodmark.queue.Rejected" in json.dumps(
        json.loads(dlq("list", f"{topic}.queue.dlq", "--json"))
    )
    dlq("replay", f"{topic}.queue.dlq")
    original, replay = records_in(wire.fetch(topic))
    assert (replay.key, replay.value, replay.headers[:2]) == (*original[:2], original.headers)


def test_two_groups_share_the_default_topic_in_which_nothing_expires(wire, topic, consumer_of):
    wire.write(topic, b"job")
    reject_all(consumer_of(topic))
    tired = consumer_of(topic, f"tired-{topic}")
    configure_group(wire, tired.group, NO_BACKOFF | {"share.delivery.count.limit": 2})
    tired.join()
    for count in 1, 2:
        assert tired.take() == {0: count}
        assert not tired.acknowledge((0, 0, RELEASE))
    letters = [dict(each.headers) for each in letters_in(wire, f"{topic}.queue.dlq", 2)]
    assert {h[b"__dlq.errors.group"].decode(): h[b"kafka_dlt-exception-fqcn"] for h in letters} == {
        topic: b"floodmark.queue.Rejected",
        tired.group: b"floodmark.queue.DeliveryLimitReached",
    }
    described = {
        e.name: e.value for e in wire.describe_configs(TOPIC, f"{topic}.queue.dlq").configs
    }
    assert (described[FLAG], described["retention.ms"]) == ("true", "-1")
    assert not any(name.startswith("floodmark.") for name in described)


@pytest.mark.parametrize(
    ("settings", "cause", "remedy"),
    [
        ({}, "does not take dead letters", ("errors.deadletterqueue.group.enable", SET, "true")),
        (
            {FLAG: "true", "cleanup.policy": "compact"},
            "compacted",
            ("cleanup.policy", DELETE, None),
        ),
        (
            {FLAG: "true", "max.message.bytes": "99"},
            "takes 99",
            ("max.message.bytes", DELETE, None),
        ),
    ],
    ids=["no consent", "compacted", "small"],
)
def test_a_record_waits_until_its_letter_can_be_written(
    brisk_broker, wire, topic, consumer_of, settings, cause, remedy
):
    letters = wire.create(f"{topic}.queue.dlq", settings=settings)
    wire.write(topic, b"job")
    reject_all(consumer := consumer_of(topic))
    wait_until_held_up(brisk_broker, wire, topic, topic, cause)
    assert wire.end_offset(letters) == 0
    wire.write(topic, b"next")
    assert consumer.take() == {1: 1}

    assert not wire.alter(TOPIC, letters, remedy).error_code
    assert values(wire, letters) == [b"job"]
    wait_until(lambda: start_offset(wire, topic, topic) == 1)


def test_a_named_topic_is_created_only_if_the_brokers_allow_that(
    brisk_broker, wire, topic, consumer_of
):
    wire.write(topic, b"job")
    reject_all(consumer_of(topic), {NAME: f"dlq.{topic}"})
    wait_until_held_up(brisk_broker, wire, topic, topic, "There is no topic")
    try:
        wire.alter(BROKER, "", (CREATES, SET, "true"))
        assert values(wire, f"dlq.{topic}") == [b"job"]
    finally:
        wire.alter(BROKER, "", (CREATES, DELETE, None))


def test_a_named_topic_must_have_the_brokers_prefix(brisk_broker, wire, topic, consumer_of):
    named = wire.create(f"failed.{topic}", settings={FLAG: "true"})
    wire.write(topic, b"job")
    try:
        wire.alter(BROKER, "", (f"{NAME}.prefix", SET, "dlq."))
        reject_all(consumer_of(topic), {NAME: named})
        wait_until_held_up(brisk_broker, wire, topic, topic, "prefix is dlq.")
        wire.alter(GROUP, topic, (NAME, SET, ""))
        assert values(wire, f"{topic}.queue.dlq") == [b"job"]
    finally:
        wire.alter(BROKER, "", (f"{NAME}.prefix", DELETE, None))
    assert wire.end_offset(named) == 0


def test_a_letter_never_goes_back_into_its_records_topic(wire, topic_name, consumer_of):
    topic = wire.create(topic_name, settings={FLAG: "true"})
    wire.write(topic, b"job")
    reject_all(consumer_of(topic), {NAME: topic})
    assert values(wire, f"{topic}.queue.dlq") == [b"job"]
    assert wire.end_offset(topic) == 1


def test_a_reader_that_comes_first_does_not_take_the_name(wire, topic, consumer_of):
    assert wire.describe(f"{topic}.queue.dlq", create=True).error_code == ErrorCode.NONE
    wire.write(topic, b"job")
    reject_all(consumer_of(topic))
    assert values(wire, f"{topic}.queue.dlq") == [b"job"]


def test_long_names_get_topics_of_their_own(wire, topic_name, consumer_of):
    stem = topic_name.ljust(248, "x")
    for end in "ab":
        wire.write(wire.create(stem + end), end.encode())
        reject_all(consumer_of(stem + end))

    def made():
        names = [topic.name for topic in wire.metadata(None).topics]
        return [n for n in names if n.startswith(topic_name) and n.endswith(".queue.dlq")]

    wait_until(lambda: len(made()) == 2)
    assert sorted(values(wire, name) for name in made()) == [[b"a"], [b"b"]]


def test_whatever_the_topic_took_fits_its_letter_topic(wire, topic, consumer_of):
    letters = wire.create(f"{topic}.queue.dlq", settings={FLAG: "true"})
    wire.alter(TOPIC, topic, ("max.message.bytes", SET, str(2 * MIB)))
    jobs = [os.urandom(2 * MIB - 100), bytes(5 * MIB)]
    wait_until(lambda: wire.setting(TOPIC, topic, "max.message.bytes").value == str(2 * MIB))
    wire.write(topic, jobs[0])
    wire.write(topic, jobs[1], codec=Compression.GZIP)
    reject_all(consumer := consumer_of(topic))
    assert not consumer.acknowledge((*consumer.take(), 1, REJECT))
    assert values(wire, letters, 2) == jobs


def test_either_topic_may_be_deleted_and_made_again(wire, topic, consumer_of):
    letters = f"{topic}.queue.dlq"
    wire.write(topic, b"first")
    reject_all(consumer := consumer_of(topic))
    wait_until(lambda: start_offset(wire, topic, topic) == 1)
    wire.delete_topics(letters)
    wire.write(topic, b"second")
    assert not consumer.acknowledge((*consumer.take(), 1, REJECT))
    assert values(wire, letters) == [b"second"]
    wire.delete_topics(topic)
    wire.write(wire.create(topic), b"third")
    reject_all(consumer_of(topic, f"later-{topic}"))
    assert values(wire, letters, 2) == [b"second", b"third"]
