"""`floodmark groups`, `consume --queue` and `dlq`, for queues."""

import json
import time
from contextlib import closing

import pytest
from confluent_kafka import TopicPartition

from floodmark.admin import topics
from floodmark.admin.kafka.connection import Connection
from floodmark.client.share.consumer import ShareConsumer
from floodmark.client.share.records import AcknowledgeType
from tests.support import wait_until
from tests.support.clients import admin_client, begin_transaction, create_topic, produce

HOUR_MS = 3_600_000


@pytest.fixture
def cli(commands_for, brisk_broker):
    return commands_for(brisk_broker.bootstrap)


@pytest.fixture
def name(cli, topic_name):
    """A topic of five jobs in one batch: the first is five hours old, and the last one hour."""
    create_topic(cli.bootstrap, topic_name)
    now_ms = time.time_ns() // 1_000_000
    jobs = [{"value": b"%d" % n, "timestamp": now_ms - (5 - n) * HOUR_MS} for n in range(5)]
    produce(cli.bootstrap, topic_name, jobs)
    return topic_name


def member_of(cli, name):
    consumer = ShareConsumer({"bootstrap.servers": cli.bootstrap}, name, [name])
    consumer.make_safe(30)
    consumer.join()
    return closing(consumer)


def take(member, count):
    return wait_until(lambda: member.poll(count, 1))


def figures(cli, name, *keys):
    described = cli.json("groups", "describe", name)
    return tuple(described[key] for key in keys)


def test_a_queue_is_placed_listed_described_and_deleted(cli, name):
    queue = f"\x1b[2J{name}"
    cli.output("topics", "alter", name, "--partitions", 2)
    cli.output("groups", "alter", queue, "--set", "share.auto.offset.reset=earliest")
    produce(cli.bootstrap, name, [{"value": b"x", "partition": 1}] * 4)
    cli.output("groups", "reset", queue, "--queue", "--topic", name, "--partition", 0, "--to", 2)
    listed = cli.json("groups", "list")["groups"]
    assert {"name": queue, "state": "empty", "type": "share"} in listed
    lag, age_s = figures(cli, queue, "lag", "oldest_age_s")
    assert (lag, age_s // 3600) == (7, 3), "the partition that has no state counts too"
    shown = cli.output("groups", "describe", queue)
    assert b"the oldest 3 h old" in shown and b"\x1b" not in shown
    cost = topics.cost_of_deletion(Connection(cli.bootstrap, {}, print), name)
    assert f"Queue {queue} reads it, and its lag is 7." in cost
    cli.output("groups", "reset", queue, "--to", "end")
    assert figures(cli, queue, "lag", "waiting", "oldest_age_s") == (0, 0, 0)
    cli.output("groups", "delete", queue)
    assert "no group" in cli.error("groups", "describe", queue)


def test_jobs_are_counted_by_what_they_wait_for(cli, name, broker_kind):
    with member_of(cli, name) as member:
        done, released, _held = take(member, 3)
        member.acknowledge([done])
        member.acknowledge([released], AcknowledgeType.RELEASE)
        assert member.flush(30)
        counts = figures(cli, name, "lag", "waiting", "in_flight", "redelivered", "archiving")
        assert counts == (
            (4, None, None, None, None) if broker_kind == "kafka" else (4, 3, 1, 1, 0)
        )
        for command in ["delete"], ["reset", "--to", "end"]:
            assert "running members" in cli.error("groups", *command, name)


@pytest.mark.floodmark_only
def test_deleted_jobs_are_shown_apart(cli, name):
    cli.output("groups", "reset", name, "--queue", "--topic", name, "--to", "start")
    admin = admin_client(cli.bootstrap)
    for answer in admin.delete_records([TopicPartition(name, 0, 2)]).values():
        answer.result()
    assert figures(cli, name, "lag", "waiting", "deleted") == (3, 3, 2)
    done = cli.run("consume", name, "--queue", name, "--until-end")
    assert (done.stdout, b"2 jobs were deleted" in done.stderr) == (b"2\n3\n4\n", True)


def test_a_groups_settings_are_set_before_it_exists(cli, topic_name):
    key = "share.delivery.count.limit"
    cli.output("groups", "alter", topic_name, "--set", f"{key}=7")
    assert cli.json("groups", "settings", topic_name)["overrides"] == {key: "7"}
    assert "nope" in cli.error("groups", "alter", topic_name, "--set", "nope=1")
    assert "no setting nope" in cli.error("groups", "alter", topic_name, "--unset", "nope")
    cli.output("groups", "alter", topic_name, "--unset", key)
    shown = cli.json("groups", "settings", topic_name)
    assert (shown["overrides"], shown["settings"][key]) == ({}, "5")


def test_a_limit_leaves_the_other_jobs_untouched(cli, name):
    assert cli.output("consume", name, "--queue", name, "--max-records", 2) == b"0\n1\n"
    with member_of(cli, name) as member:
        assert [(job.offset, job.delivery_count) for job in take(member, 5)] == [
            (offset, 1) for offset in (2, 3, 4)
        ]


def test_the_end_is_reached_behind_an_aborted_transaction(cli, name):
    begin_transaction(cli.bootstrap, name, b"aborted").abort_transaction(30)
    assert cli.output("consume", name, "--queue", name, "--until-end") == b"0\n1\n2\n3\n4\n"
    assert cli.output("consume", name, "--queue", name, "--until-end") == b""


def test_jobs_behind_an_open_transaction_still_wait(cli, name):
    producer = begin_transaction(cli.bootstrap, name, b"open")
    produce(cli.bootstrap, name, [b"behind"])
    cli.output("groups", "reset", name, "--queue", "--topic", name, "--to", 5)
    waiting, age_s = figures(cli, name, "waiting", "oldest_age_s")
    assert waiting != 0 and age_s > 0
    cli.patch("floodmark.admin.records.queue", "_PATIENCE_S = 0")
    process = cli.start("consume", name, "--queue", name, "--until-end")
    assert (process.wait(30), b"open transaction" in process.stderr.read()) == (1, True)
    producer.abort_transaction(30)


@pytest.mark.floodmark_only
def test_the_letter_of_a_job_without_key_or_value_is_replayed(cli, topic_name):
    create_topic(cli.bootstrap, topic_name)
    produce(cli.bootstrap, topic_name, [{"value": None}])
    with member_of(cli, topic_name) as member:
        member.acknowledge(take(member, 1), AcknowledgeType.REJECT)
        wait_until(lambda: cli.run("dlq", "list", f"{topic_name}.queue.dlq").stdout)
    assert cli.json("dlq", "replay", f"{topic_name}.queue.dlq")["replayed"] == 1


def test_only_what_a_pipes_reader_took_is_accepted(cli, name):
    process = cli.start("consume", name, "--queue", name, bufsize=0)
    assert process.stdout.read(100) == b"0\n"
    assert process.stdout.read(1) == b"1"  # Its line break stays in the pipe.
    process.stdout.close()
    assert process.wait(30) == 0
    assert figures(cli, name, "lag") == (4,)


@pytest.mark.floodmark_only
def test_a_last_delivery_that_kafka_would_drop_is_named(cli, name):
    as_kafka = "ShareConsumer.make_safe = lambda *_: Policy(1, keeps_letters=False)"
    cli.patch("floodmark.client.share.consumer", as_kafka)
    process = cli.start("consume", name, "--queue", name, bufsize=0)
    assert process.stdout.read(1) == b"0"
    process.stdout.close()
    assert (process.wait(30), f"{name}:0:0".encode() in process.stderr.read()) == (1, True)


def test_a_consumer_group_is_no_queue(cli, name):
    cli.output("groups", "reset", name, "--topic", name, "--to", "start")
    for command in (
        ["consume", name, "--queue", name],
        ["groups", "reset", name, "--queue", "--to", "end"],
    ):
        assert "is a consumer group" in cli.error(*command, code=2)
    for other in ["--group", name], ["--from", "end"]:
        assert "queue" in cli.error("consume", name, "--queue", "new", *other, code=2)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_brokers_letter_is_replayed_only_with_its_record(cli, name, has_record):
    letters, prefix = f"dlq.{name}", "errors.deadletterqueue"
    create_topic(cli.bootstrap, letters, settings={f"{prefix}.group.enable": "true"})
    copy = f"{prefix}.copy.record.enable={str(has_record).lower()}"
    cli.output("groups", "alter", name, "--set", f"{prefix}.topic.name={letters}", "--set", copy)
    with member_of(cli, name) as member:
        member.acknowledge(take(member, 1), AcknowledgeType.REJECT)
        letter = json.loads(wait_until(lambda: cli.output("dlq", "list", letters, "--json")))
    origin = letter["origin"]
    assert (origin["topic"], origin["offset"], origin["group"]) == (name, 0, name)
    assert letter["deliveries"] == 1 and "reject" in letter["error"]["message"].lower()
    if has_record:
        assert cli.json("dlq", "replay", letters)["replayed"] == 1
    else:
        for options in [], ["--destination", name]:
            done = cli.run("dlq", "replay", letters, *options)
            assert (done.returncode, b"holds no record" in done.stderr) == (1, True)
        assert cli.json("dlq", "replay", letters, "--skip-malformed")["replayed"] == 0
    replays = cli.output("consume", name, "--from", 5, "--until-end", "--json")
    assert [json.loads(line)["value"] for line in replays.splitlines()] == ["0"] * has_record
    assert b"__dlq" not in replays
