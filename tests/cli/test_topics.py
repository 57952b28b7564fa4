"""`floodmark topics`, and the errors that every command shares."""

import pytest

from harness import free_port, wait_until


def test_a_topic_from_creation_to_deletion(cli, topic_name):
    created = cli.json(
        "topics", "create", topic_name, "--partitions", 2, "--set", "segment.ms=9000"
    )
    assert created == {"name": topic_name, "partitions": 2, "replicas": 1}
    assert created in cli.json("topics", "list")["topics"]
    assert [topic_name.encode(), b"2", b"1"] in map(
        bytes.split, cli.output("topics", "list").splitlines()
    )
    assert b"segment.ms=9000" in cli.output("topics", "describe", topic_name)

    changes = ("--partitions", 3, "--set", "retention.ms=5000", "--unset", "segment.ms")
    cli.output("topics", "alter", topic_name, *changes)
    described = cli.json("topics", "describe", topic_name)
    assert described["overrides"] == {"retention.ms": "5000"}
    assert described["settings"]["cleanup.policy"] == "delete"
    assert [partition["high_watermark"] for partition in described["partitions"]] == [0, 0, 0]

    cli.output("topics", "delete", topic_name)
    wait_until(lambda: topic_name.encode() not in cli.output("topics", "list"))


def test_refusals_name_their_cause(cli, topic_name):
    assert "no more replicas" in cli.error("topics", "create", topic_name, "--replicas", 9)
    assert "ASCII letters" in cli.error("topics", "create", "../x")
    cli.output("topics", "create", topic_name, "--partitions", 2)
    assert "topics alter" in cli.error("topics", "create", topic_name)
    assert "cannot shrink" in cli.error("topics", "alter", topic_name, "--partitions", 1)
    assert "no setting typo" in cli.error("topics", "alter", topic_name, "--unset", "typo")
    assert "Nothing to change" in cli.error("topics", "alter", topic_name, code=2)
    assert f"Did you mean '{topic_name}'" in cli.error("topics", "delete", topic_name[:-1])


def test_a_refused_setting_adds_no_partitions(cli, topic_name):
    cli.output("topics", "create", topic_name)
    changes = ("--partitions", 2, "--set", "retension.ms=1")
    assert "retension.ms" in cli.error("topics", "alter", topic_name, *changes)
    assert len(cli.json("topics", "describe", topic_name)["partitions"]) == 1


def test_looking_for_a_topic_does_not_create_it(cli, topic_name):
    assert "no topic" in cli.error("topics", "describe", topic_name)
    assert "no topic" in cli.error("consume", topic_name)
    assert topic_name.encode() not in cli.output("topics", "list")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("topics", "list", "-X", "no.such=1"), "no.such"),
        (("topics", "list", "-X", "error_cb=1"), "-X"),
        (("topics", "list", "-X", "bare"), "KEY=VALUE"),
        (("topics", "create", ""), "not empty"),
        (("produce", "orders", "no-such-file"), "no-such-file"),
        (("consume", "orders", "--from", "01/02/2025"), "2025-01-31T09:30"),
        (("consume", "orders", "-X", "enable.auto.offset.store=true"), "itself"),
    ],
)
def test_wrong_usage_needs_no_broker(commands_for, arguments, expected):
    assert expected in commands_for(f"127.0.0.1:{free_port()}").error(*arguments, code=2)
