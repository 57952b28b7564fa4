"""Settings that change at run time, their descriptions, and the page about them."""

import pytest

from floodmark.config import (
    BROKER_SETTINGS,
    TOPIC_SETTINGS,
    ConfigSource,
    ConfigType,
    SettingError,
    StaticSettings,
)
from floodmark.config.validation import validate_broker_overrides, validate_topic_overrides


def by_name(descriptions):
    return {description.name: description for description in descriptions}


def test_a_topic_lists_every_source_strongest_first():
    static = StaticSettings.load(b"log.retention.hours=4")
    stored = ({"retention.ms": "1"}, {"log.retention.ms": "3"}, {"log.retention.ms": "2"})
    assert static.topic(*stored).retention_ms == 1
    assert static.topic({}, *stored[1:]).retention_ms == 2
    assert by_name(static.describe_broker(stored[1]))["log.retention.ms"].value == "3"
    described = by_name(static.describe_topic(*stored))["retention.ms"]
    assert (described.value, described.source, described.type) == ("1", 1, ConfigType.LONG)
    assert described.synonyms == (
        ("retention.ms", "1", ConfigSource.TOPIC),
        ("log.retention.ms", "2", ConfigSource.NODE),
        ("log.retention.ms", "3", ConfigSource.CLUSTER),
        ("log.retention.hours", "4", ConfigSource.STATIC),
        ("log.retention.ms", "604800000", ConfigSource.DEFAULT),
    )


def test_a_broker_describes_itself_without_credentials():
    static = StaticSettings.load(b"metadata.store=etcd://root:hunter2@host:2379\nbroker.id=3")
    described = by_name(static.describe_broker())
    assert "hunter2" not in repr(described)
    assert described["node.id"].value == described["broker.id"].value == "3"
    assert described["node.id"].read_only
    assert not described["log.retention.ms"].read_only
    assert described["log.retention.hours"].value == "168"
    assert described["delete.topic.enable"].value == "true"
    assert described["broker.rack"].value is None


def test_stored_names_that_do_not_apply_are_passed_over():
    static = StaticSettings.load()
    assert static.topic({"from.the.future": "1", "log.retention.ms": "1"}) == static.topic({})
    assert static.broker({"node.id": "9", "from.the.future": "1"}) == static.broker()


def test_a_stored_value_is_never_guessed_at():
    with pytest.raises(SettingError, match="stored for the topic"):
        StaticSettings.load().topic({"cleanup.policy": "archive"})
    with pytest.raises(SettingError, match="stored for the cluster"):
        StaticSettings.load().broker({"log.cleanup.policy": "archive"})


@pytest.mark.parametrize(
    ("validate", "name", "text", "expected"),
    [
        (validate_topic_overrides, "compression.gzip.level", "0", "from 1 to 9, or -1"),
        (validate_topic_overrides, "min.cleanable.dirty.ratio", "0,5", "from 0 to 1"),
        (validate_topic_overrides, "min.cleanable.dirty.ratio", "1.5", "from 0 to 1"),
        (validate_topic_overrides, "cleanup.policy", "", "use delete"),
        (validate_topic_overrides, "compression.type", "none", "use producer or uncompressed"),
        (validate_topic_overrides, "compression.zstd.level", "23", "22 or less"),
        (validate_topic_overrides, "segment.bytes", "1023", "1024 or more"),
        (validate_topic_overrides, "retention.ms", "9" * 5000, "whole number"),
        (validate_topic_overrides, "remote.storage.enable", "true", "no tiered storage"),
        (validate_topic_overrides, "internal.segment.bytes", "2000", "use segment.bytes"),
        (validate_topic_overrides, "retension.ms", "1", "did you mean retention.ms"),
        (validate_topic_overrides, "log.roll.hours", "1", "did you mean segment.ms"),
        (validate_broker_overrides, "num.partitions", "2", "cannot change at run time"),
        (validate_broker_overrides, "log.retention.hours", "2", "use log.retention.ms"),
        (validate_broker_overrides, "num.io.threads", "2", "not supported"),
        (validate_broker_overrides, "durability", "lax", "strict or relaxed"),
    ],
)
def test_bad_overrides_are_refused(validate, name, text, expected):
    with pytest.raises(SettingError, match=expected):
        validate({name: text})


def test_what_is_described_can_be_set_again():
    static = StaticSettings.load()
    topic = {d.name: d.value for d in static.describe_topic({})}
    broker = {d.name: d.value for d in static.describe_broker() if not d.read_only}
    validate_topic_overrides(topic)
    validate_broker_overrides(broker)
    assert static.topic(topic, broker) == static.topic({})


def test_the_declarations_agree():
    dynamic = {name: setting.doc for name, setting in BROKER_SETTINGS.items() if setting.dynamic}
    del dynamic["leader.replication.throttled.rate"], dynamic["follower.replication.throttled.rate"]
    for limit in ("partitions", "groups", "group.member.bytes", "transactional.ids"):
        del dynamic[f"max.broker.{limit}"]
    del dynamic["group.consumer.assignment.interval.ms"], dynamic["max.connection.creation.rate"]
    del dynamic["group.share.assignment.interval.ms"]
    dynamic = {name: doc for name, doc in dynamic.items() if ".deadletterqueue." not in name}
    assert dynamic == {each.synonym: each.doc for each in TOPIC_SETTINGS.values() if each.synonym}
