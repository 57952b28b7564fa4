"""Kafka's tools for share groups: `kafka-share-groups`, `kafka-console-share-consumer`,
`kafka-groups` and `kafka-configs`.

The broker is Floodmark, or with `--broker=kafka` Apache Kafka.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance.test_group_tools import printed_by, row_of
from tests.integration.wire.driver import GROUP, Driver
from tests.integration.wire.share_consumer import ACCEPT, ShareConsumer
from tests.support import require_kafka, run_java_tool

SHARE_GROUPS = "consumer.group.ShareGroupCommand"
START = "share.auto.offset.reset"


@pytest.mark.timeout(300)
def test_a_queue_is_configured_described_reset_consumed_and_deleted(brisk_broker, topic_name):
    require_kafka()
    bootstrap, name = brisk_broker.bootstrap, topic_name
    tool = functools.partial(printed_by, bootstrap, SHARE_GROUPS)
    on_group = functools.partial(tool, "--group", name)
    rewind = "--reset-offsets", "--topic", name, "--to-earliest", "--execute"
    with Driver(bootstrap) as wire:
        wire.write(wire.create(name), b"a", b"b", b"c", b"d", b"e")
        entity = "--entity-type", "groups", "--entity-name", name
        change = "--alter", "--add-config", f"{START}=by_duration:PT1H"
        assert "Completed" in printed_by(bootstrap, "ConfigCommand", *entity, *change)
        wire.wait_for_setting(GROUP, name, START, "by_duration:PT1H")

    with ShareConsumer(bootstrap, name, "till", name, wire.topic_ids[name]) as member:
        member.join().take()
        for first, last in (0, 1), (3, 3):  # Kafka stores a new start offset with the next change.
            assert not member.acknowledge((first, last, ACCEPT))
        with ThreadPoolExecutor(2) as pool:  # None of these changes anything.
            listed, kinds, state, members, offsets, reset, deletion = pool.map(
                lambda ask: ask(),
                [
                    lambda: tool("--list", "--state", "stable"),
                    lambda: printed_by(bootstrap, "GroupsCommand", "--list", "--share"),
                    lambda: on_group("--describe", "--state", "--verbose"),
                    lambda: on_group("--describe", "--members", "--verbose"),
                    lambda: on_group("--describe", "--offsets"),
                    lambda: on_group(*rewind),
                    lambda: on_group("--delete"),
                ],
            )
        member.leave()
    assert row_of(listed, name) == {"GROUP": name, "STATE": "Stable"}
    assert row_of(kinds, name) == {"GROUP": name, "TYPE": "Share", "PROTOCOL": "share"}
    assert row_of(state, name).items() >= {"STATE": "Stable", "#MEMBERS": "1"}.items()
    described = {"CONSUMER-ID": "till", "HOST": "/127.0.0.1", "ASSIGNMENT": f"{name}:0"}
    assert row_of(members, name).items() >= described.items()
    position = {"TOPIC": name, "PARTITION": "0", "START-OFFSET": "2", "LAG": "2"}
    assert row_of(offsets, name) == {"GROUP": name} | position
    assert "not empty" in reset.lower()
    assert "not empty" in deletion.lower()

    assert row_of(on_group(*rewind), name)["NEW-OFFSET"] == "0"
    consumer = "consumer.ConsoleShareConsumer", "--bootstrap-server", bootstrap, "--group", name
    consumed = run_java_tool(*consumer, "--topic", name, "--max-messages", 5)
    assert consumed.stdout.split() == [b"a", b"b", b"c", b"d", b"e"]
    assert row_of(on_group("--describe"), name)["LAG"] == "0"
    assert "Successful" in on_group("--delete-offsets", "--topic", name)
    assert "was successful" in on_group("--delete")
    assert name not in tool("--list")
