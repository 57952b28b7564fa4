"""The audit of a running cluster. With --broker=kafka, the first three run against Apache Kafka."""

import time
from contextlib import closing

import pytest
from confluent_kafka import Producer, TopicPartition

from floodmark.admin import live_audit
from floodmark.admin.kafka import share_groups
from floodmark.admin.kafka.connection import Connection
from floodmark.testing import Cluster
from tests.support import free_port, wait_until
from tests.support.clients import (
    committed_offsets,
    create_topic,
    end_offsets,
    group_consumer,
    produce,
)
from tests.unit.audit.running import audit, run

DAY_MS = 86_400_000


def commit(bootstrap, group, topic, offset):
    committed_offsets(bootstrap, group, topic)  # Waits for the group's coordinator.
    with closing(group_consumer(bootstrap, group)) as consumer:
        consumer.commit(offsets=[TopicPartition(topic, 0, offset)], asynchronous=False)


def test_the_server_is_told_and_its_own_defaults_apply(bootstrap, broker_kind, topic_name):
    create_topic(bootstrap, topic_name)
    report = audit("-b", bootstrap, "--topic", topic_name)
    assert f"for topic {topic_name}" in report.one("single-replica")["origin"]
    if broker_kind == "kafka":
        assert "1 broker of Apache Kafka" in report.notes
        assert {"single-replica", "no-sync"} <= report.errors
    else:
        assert "1 broker of Floodmark" in report.notes
        assert report.errors == set() and "no-sync" not in report.rules()


def test_a_topic_that_syncs_is_not_flagged(bootstrap, broker_kind, topic_name):
    relaxed = {} if broker_kind == "kafka" else {"durability": "relaxed"}
    create_topic(bootstrap, f"{topic_name}-a", settings=relaxed)
    create_topic(bootstrap, f"{topic_name}-b", settings=relaxed | {"flush.messages": 1})
    report = audit("-b", bootstrap, "--topic", f"{topic_name}-a", "--topic", f"{topic_name}-b")
    assert report.one("no-sync")["origin"].endswith(f"(for topic {topic_name}-a)")


def test_only_a_group_with_old_records_to_read_is_near_retention(start_broker, broker_kind):
    bootstrap, topic = start_broker({"log.retention.check.interval.ms": DAY_MS}).bootstrap, "orders"
    # Kafka goes by a record's timestamp, and Floodmark by the time since its append.
    retention_ms = 10 * DAY_MS if broker_kind == "kafka" else 1
    create_topic(bootstrap, topic, settings={"retention.ms": retention_ms})
    old_ms = int(time.time() * 1000) - 9 * DAY_MS
    producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": topic})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(topic, b"old", timestamp=old_ms)
    producer.commit_transaction(60)
    wait_until(lambda: end_offsets(bootstrap, topic) == [2])
    commit(bootstrap, "slow", topic, 0)
    commit(bootstrap, "at-the-marker", topic, 1)
    connection = Connection(bootstrap, {}, print)
    share_groups.alter_offsets(connection, "queue", {(topic, 0): 1})

    def flagged():
        finding = audit("-b", bootstrap, "--topic", topic).one("lag-near-retention")
        return finding["severity"], finding["origin"]

    expected = ("warning", f"set on the topic (for group slow in {topic}-0)")
    assert flagged() == expected
    if broker_kind == "kafka":
        produce(bootstrap, topic, [b"new"])
        assert flagged() == expected
    share_groups.alter_offsets(connection, "queue", {(topic, 0): 0})
    assert f"group queue in {topic}-0" in flagged()[1]


@pytest.mark.floodmark_only
def test_a_safe_cluster_has_no_errors_until_its_replicas_fail():
    with Cluster(3, settings={"broker.session.timeout.ms": 1500}) as cluster:
        cluster.create_topic("orders")
        leader = cluster.leader_of("orders")
        cluster.coordinator_of("billing")
        cluster.wait_until_in_sync()
        assert audit("-b", cluster.bootstrap_servers).gist == [
            ("replicas-together", "warning", "host", cluster.address_of(1).rpartition(":")[0])
        ]
        followers = [node for node in cluster.node_ids if node != leader]
        for node in followers:
            cluster.kill(node)
        wait_until(lambda: cluster.isr_of("orders") == [leader])
        findings = audit("-b", cluster.address_of(leader)).all("under-replicated")
        [finding] = [finding for finding in findings if "orders" in finding["origin"]]
        assert (finding["severity"], finding["value"]) == ("error", "1 of 3")


def test_what_cannot_be_seen_is_not_safe(bootstrap):
    missing = run("-b", bootstrap, "--topic", "no-such-topic")
    assert (missing.exit_code, missing.stdout) == (1, "") and "no topic" in missing.stderr
    closed = run("-b", f"127.0.0.1:{free_port()}")
    assert (closed.exit_code, closed.stdout) == (1, "") and "Cannot reach" in closed.stderr


def test_what_a_live_cluster_did_not_tell_is_not_judged(bootstrap, monkeypatch):
    def silent(connection, topics, queues, gaps):
        gaps.append("A coordinator did not answer.")
        return []

    monkeypatch.setattr(live_audit, "_backlogs", silent)
    finding = audit("-b", bootstrap).one("not-judged")
    assert (finding["setting"], finding["why"]) == ("lag", "A coordinator did not answer.")
