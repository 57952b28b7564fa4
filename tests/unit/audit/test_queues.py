"""Files that show a share consumer, and files that only look as if they did."""

import pytest

from floodmark.audit.brokers import SHARE_GROUP_DEFAULTS
from floodmark.audit.vocabulary import LETTER_TOPIC
from floodmark.config.group import GROUP_SETTINGS
from tests.unit.audit.running import audit

KAFKAS = {
    *("queue-offset-reset", "queue-read-uncommitted", "no-dead-letters", "bare-dead-letters"),
    "no-backoff",
}
IMPLICIT = {"implicit-acknowledgement"}
GROUPS = {"offset-reset", "read-uncommitted"}
EXPLICIT = "share.acknowledgement.mode=explicit\n"
KAFKA = "default.replication.factor=3\nmin.insync.replicas=2\nlog.flush.interval.messages=1\n"
FLOODMARK = "metadata.store=etcd://e:2379\n"
STATE = "share.coordinator.state.topic"
JAVA = "== c.properties\nbootstrap.servers=k:9092\nkey.deserializer=D\n"
LOGGED = f"{JAVA}partition.assignment.strategy = [class A]\nshare.acknowledgement.mode = implicit\n"
SOURCE = """== src/main/resources/application.properties
spring.kafka.consumer.group-id=jobs
== src/main/java/Queues.java
import org.springframework.kafka.core.DefaultShareConsumerFactory;
"""


@pytest.mark.parametrize(
    ("content", "rules"),
    [
        (JAVA + EXPLICIT, KAFKAS),
        (JAVA + "share.acquire.mode=record_limit", KAFKAS | IMPLICIT),
        (JAVA + "share.auto.offset.reset=earliest", KAFKAS | IMPLICIT),
        (JAVA + "share.acknowledgement.mode=${MODE}", KAFKAS | {"unknown-value"}),
        (
            JAVA + EXPLICIT + "auto.offset.reset=earliest",
            KAFKAS | {"share-consumer-setting", "auto-commit", "read-uncommitted"},
        ),
        (LOGGED, GROUPS | {"auto-commit"}),
        (LOGGED + "ShareConsumerConfig values:", KAFKAS | IMPLICIT),
        ("== c.yml\nkafka: {group_id: g, share_acknowledgement_mode: implicit}", KAFKAS | IMPLICIT),
        (f"spring.kafka.consumer.properties.{EXPLICIT}", KAFKAS),
        (SOURCE, GROUPS | KAFKAS | IMPLICIT),
        (SOURCE + "properties.setShareAckMode(ShareAckMode.MANUAL);", GROUPS | KAFKAS),
        (SOURCE.replace("Share", "Kafka"), GROUPS),
        ("mp.messaging.incoming.jobs.share-group=true", KAFKAS),
        ("mp.messaging.incoming.jobs.share-group.enabled=true", KAFKAS),
        ("mp.messaging.incoming.jobs.share-group.enabled=false", GROUPS),
    ],
)
def test_a_consumers_files(check, content, rules):
    assert check("consumer", content).rules() == rules


@pytest.mark.parametrize(
    ("broker", "errors", "warnings"),
    [
        (FLOODMARK, set(), set()),
        (FLOODMARK + "group.share.redelivery.backoff.ms=0", set(), {"no-backoff"}),
        (KAFKA, {"queue-offset-reset", "no-dead-letters"}, None),
        *(
            (KAFKA + line, {"queue-offset-reset", "no-dead-letters", "share-state-topic"}, None)
            for line in (f"{STATE}.replication.factor=1", f"{STATE}.min.isr=1")
        ),
    ],
)
def test_a_share_consumer_gets_its_brokers_defaults(write, broker, errors, warnings):
    report = audit("--broker", write("b.conf", broker), "--consumer", write("c.conf", EXPLICIT))
    assert report.errors == errors
    assert report.rules("warning") == (KAFKAS - errors if warnings is None else warnings)


@pytest.mark.parametrize("factor", ["1", "${FACTOR}"])
def test_brokers_with_no_queue_in_sight_keep_their_verdict(write, factor):
    file = write("server.properties", f"{KAFKA}{STATE}.replication.factor={factor}")
    assert audit("--broker", file).findings == []


def test_a_groups_setting_does_nothing_in_java_and_stops_librdkafka(write):
    file = write("c.properties", EXPLICIT + "share.isolation.level=read_committed")
    assert "a client ignores share.isolation.level" in audit("--consumer", f"java:{file}").notes
    assert audit("--consumer", f"librdkafka:{file}").errors == {"share-consumer-setting"}


def test_floodmarks_defaults_are_a_groups_own():
    for name, text in SHARE_GROUP_DEFAULTS["floodmark"].items():
        assert str(GROUP_SETTINGS[name].default).lower() == ("" if name == LETTER_TOPIC else text)
