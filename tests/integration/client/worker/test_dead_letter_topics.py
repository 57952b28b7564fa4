"""Whatever a topic took fits its dead-letter topic, stays there, and can be replayed."""

import logging
import os
from contextlib import closing

import pytest
from confluent_kafka import Producer
from kafka import KafkaProducer

from floodmark.client import ConfigError
from floodmark.client.records.message import read_headers
from tests.integration.client.dead_letter_steps import ANY_SIZE, refuse, round_trip, settings
from tests.integration.client.rig import Rig
from tests.support import clients, wait_until


def test_a_compressed_message_fits_a_topic_that_an_earlier_release_made(rig):
    rig.create()
    clients.create_topic(rig.bootstrap, rig.dlq, settings={"retention.ms": -1})
    compressed = ANY_SIZE | {"compression.type": "zstd"}
    clients.produce(rig.bootstrap, rig.topic, [b"order " * 500_000], compressed)
    failed, handled = round_trip(rig, 1)
    assert handled == failed != {}
    assert settings(rig, rig.dlq, "max.message.bytes") == ["104857600"]


def test_a_message_that_fills_its_topics_limit_is_replayed_once_that_is_raised(rig):
    rig.create(settings={"max.message.bytes": 2_000_000})
    # The rest is the batch's own.
    record = {"value": os.urandom(2_000_000 - 74), "timestamp": 1}
    clients.produce(rig.bootstrap, rig.topic, [record], ANY_SIZE)
    failed, handled = round_trip(rig, 1, needs_room=True)
    assert handled == failed != {}


def test_letters_and_parked_keys_stay_whatever_the_brokers_defaults(start_broker):
    broker = start_broker({"log.cleanup.policy": "compact,delete", "log.retention.bytes": 1000})
    for name in ("created", "auto-created"):
        with closing(Rig(broker.bootstrap, name)) as rig:
            rig.create(settings={"cleanup.policy": "delete"}).send([(None, b"a"), (b"k", b"b")])
            if name == "auto-created":
                asker = Producer({"bootstrap.servers": broker.bootstrap})
                for topic in (rig.dlq, f"{rig.dlq}.parked"):
                    wait_until(lambda t=topic, p=asker: p.list_topics(t, 30).topics[t].partitions)
            running = rig.start(refuse, dead_letters=rig.dlq, park=True)
            wait_until(lambda rig=rig, worker=running: worker.error or rig.committed() == [2])
            kept = settings(rig, rig.dlq, "cleanup.policy", "retention.ms", "retention.bytes")
            assert (running.error, kept) == (None, ["delete", "-1", "-1"])
            assert settings(rig, f"{rig.dlq}.parked", "cleanup.policy") == ["compact"]


def test_a_topic_that_is_deleted_under_the_worker_is_made_again_to_keep_letters(rig, monkeypatch):
    monkeypatch.setattr("floodmark.client.worker.dead_letter_writer._CHECK_INTERVAL_S", 0)
    rig.create().start(refuse, dead_letters=rig.dlq).wait_for_partitions(1)
    clients.delete_topic(rig.bootstrap, rig.dlq)
    rig.send_numbers([1])
    rig.wait_for_commit(1)
    assert (len(rig.letters()), settings(rig, rig.dlq, "retention.ms")) == (1, ["-1"])


def test_a_retention_that_was_given_to_the_topic_is_kept_and_named(rig, caplog):
    clients.create_topic(rig.bootstrap, rig.dlq, settings={"retention.ms": 86_400_000})
    with caplog.at_level(logging.WARNING):
        rig.create().start(refuse, dead_letters=rig.dlq).wait_for_partitions(1)
    assert settings(rig, rig.dlq, "retention.ms") == ["86400000"]
    assert "retention.ms=86400000, so it deletes old dead letters" in caplog.text


@pytest.mark.parametrize(("suffix", "policy"), [("", "compact"), (".parked", "delete")])
def test_a_topic_with_a_policy_that_loses_records_is_refused(rig, suffix, policy):
    clients.create_topic(rig.bootstrap, rig.dlq + suffix, settings={"cleanup.policy": policy})
    error = rig.create().start(refuse, dead_letters=rig.dlq, park=True).end()
    assert isinstance(error, ConfigError)
    assert f"floodmark topics alter {rig.dlq}{suffix} --set cleanup.policy=" in str(error)


class NotUtf8(str):
    def encode(self, *encoding):
        return b"\xff"


ODD_HEADERS = [("trace", b"1"), (NotUtf8(), b"2"), ("tenant", b"3")]
AS_READ = [("trace", b"1"), ("\ufffd", b"2"), ("tenant", b"3")]


def test_a_header_name_that_is_not_utf8_costs_no_other_header():
    # Floodmark refuses such a record, and librdkafka's own mock broker, like Kafka, does not.
    mock = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = mock.list_topics("orders", 30).brokers.values()
    address = f"{broker.host}:{broker.port}"
    older = {"api_version": (2, 1), "enable_idempotence": False}
    with closing(KafkaProducer(bootstrap_servers=address, **older)) as producer:
        producer.send("orders", b"v", partition=0, headers=ODD_HEADERS).get(30)
    (record,) = clients.read_all(address, "orders")
    assert read_headers(record) == record.headers() == AS_READ


def test_a_message_with_such_a_name_is_handled_and_its_letter_is_whole(rig, broker_kind):
    if broker_kind != "kafka":
        pytest.skip("Floodmark refuses such a record")
    rig.create()
    with closing(KafkaProducer(bootstrap_servers=rig.bootstrap)) as producer:
        producer.send(rig.topic, b"v", headers=ODD_HEADERS).get(30)
    failed, handled = round_trip(rig, 1)
    assert handled == failed != {}
    assert rig.letters()[0].headers()[:3] == AS_READ
