"""Nobody reads a queue's dead letter who could not read its record, unless that was granted."""

import pytest
from confluent_kafka import KafkaError

from floodmark.admin.kafka.errors import cannot_read
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import alter_configs
from floodmark.server.auth.acls import Operation, PatternType, ResourceType
from tests.integration.security.acls.scene import SECRET, acl, granted
from tests.integration.wire.driver import GROUP, SET, TOPIC, new_topic, values_in
from tests.integration.wire.letters import (
    COPY,
    FLAG,
    NAME,
    letters_in,
    reject_all,
    wait_until_held_up,
)
from tests.integration.wire.share_consumer import ShareConsumer, configure_group
from tests.support.security import log_in

pytestmark = pytest.mark.floodmark_only

DENIED = ErrorCode.TOPIC_AUTHORIZATION_FAILED


def on_topic(operation, name, **options):
    return acl(operation, ResourceType.TOPIC, name, **options)


def on_prefix(operation, prefix):
    return on_topic(operation, prefix, pattern=PatternType.PREFIXED)


def reads(user, topic):
    fetched = user.fetch(topic)
    return ErrorCode(fetched.error_code) or values_in(fetched)


@pytest.fixture
def group(scene):
    return f"{scene.prefix}queue"


@pytest.fixture
def reject(guarded, scene, group):
    def reject():
        address = guarded.addresses["SASL_PLAINTEXT"]
        with ShareConsumer(address, group, "member", scene.topic, scene.topic_id) as consumer:
            assert not log_in(consumer, "admin").error_code
            reject_all(consumer)

    return reject


def test_a_pattern_opens_the_letters_only_to_a_reader_of_the_records(
    guarded, admin, alice, scene, reject
):
    reject()
    letters_in(admin, letters := f"{scene.topic}.queue.dlq")
    closed = on_topic(Operation.READ, scene.topic, allow=False)
    for acls, expected in [
        ([on_prefix(Operation.READ, f"{scene.topic}.")], DENIED),
        ([on_prefix(Operation.READ, scene.prefix), closed], DENIED),
        ([on_topic(Operation.READ, "*"), closed], DENIED),
        ([on_topic(Operation.READ, scene.topic)], DENIED),
        ([on_prefix(Operation.READ, scene.prefix)], [SECRET]),
        ([on_topic(Operation.READ, letters), closed], [SECRET]),
    ]:
        with granted(admin, acls):
            assert reads(alice, letters) == expected, acls


def test_a_refusal_says_what_reading_the_letters_takes():
    refusal = cannot_read("mail.queue.dlq", KafkaError(KafkaError.TOPIC_AUTHORIZATION_FAILED))
    assert "by its whole name" in refusal and "the topic that they came from" in refusal


def test_to_make_the_topic_first_or_change_its_settings_opens_nothing(admin, alice, scene, reject):
    letters = f"{scene.names[ResourceType.TOPIC]}.queue.dlq"
    with granted(admin, [on_prefix(Operation.ALL, f"{scene.names[ResourceType.TOPIC]}.")]):
        note = "floodmark.letters.of"
        (forged,) = alice.create_topics(new_topic(letters, settings={FLAG: "true", note: ""}))
        assert forged.error_code == ErrorCode.INVALID_CONFIG
        alice.create(letters, settings={FLAG: "true"})
        reject()
        letters_in(admin, letters)
        assert reads(alice, letters) == DENIED

        assert alice.alter(TOPIC, letters, (note, SET, "")).error_code == ErrorCode.INVALID_CONFIG
        wipe = alter_configs.AlterConfigsRequest(
            [alter_configs.AlterConfigsResource(TOPIC, letters)]
        )
        assert not alice.call(wipe, 2).responses[0].error_code
        assert alice.setting(TOPIC, letters, FLAG).value == "false"
        assert reads(alice, letters) == DENIED


def test_a_later_topic_of_the_sources_name_opens_nothing(admin, alice, scene, reject):
    reject()
    letters_in(admin, letters := f"{scene.topic}.queue.dlq")
    with granted(admin, [on_prefix(Operation.READ, scene.prefix)]):
        assert reads(alice, letters) == [SECRET]
        admin.delete_topics(scene.topic)
        admin.create(scene.topic)
        assert reads(alice, letters) == DENIED


@pytest.mark.parametrize("setting", [NAME, COPY])
def test_letters_follow_only_the_choice_of_someone_who_may_read_them(
    guarded, admin, alice, scene, group, reject, setting
):
    hers = admin.create(f"{scene.prefix}hers", settings={FLAG: "true"})
    if setting == COPY:
        configure_group(admin, group, {NAME: hers, COPY: "false"})
    with granted(admin, [acl(Operation.ALTER_CONFIGS, ResourceType.GROUP, group)]):
        value = hers if setting == NAME else "true"
        assert not alice.alter(GROUP, group, (setting, SET, value)).error_code
    reject()  # The admin changes another setting here, which vouches for nothing.
    wait_until_held_up(guarded, admin, group, scene.topic, f"may not read {scene.topic}")
    assert admin.end_offset(hers) == 0

    assert not admin.alter(GROUP, group, (NAME, SET, hers)).error_code
    assert [letter.value for letter in letters_in(admin, hers)] == [SECRET]


def test_a_broker_may_write_only_to_a_topic_that_takes_dead_letters(admin, alice, scene):
    letters = admin.create(f"{scene.prefix}letters", settings={FLAG: "true"})
    batch = admin.fetch(scene.topic).records
    assert alice.produce(letters, batch).error_code == DENIED
    with granted(admin, [acl(Operation.CLUSTER_ACTION, ResourceType.CLUSTER, "kafka-cluster")]):
        assert alice.produce(scene.topic, batch).error_code == DENIED
        assert alice.produce(letters, batch).error_code == ErrorCode.NONE
