"""The GROUP resource, in the APIs that describe, change and list settings."""

import pytest

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import alter_configs
from floodmark.protocol.messages.consumer_group_heartbeat import ConsumerGroupHeartbeatRequest
from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.list_config_resources import ListConfigResourcesRequest
from tests.integration.wire.driver import DELETE, GROUP, SET
from tests.support import wait_until

SESSION, HEARTBEAT = "consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"
FROM_DEFAULT, FROM_GROUP = 5, 8


def listed(wire):
    response = wire.call(ListConfigResourcesRequest([GROUP]), 1)
    return [resource.resource_name for resource in response.config_resources]


def test_a_group_has_settings_before_it_exists(wire, topic_name):
    group = f"{topic_name}/é\n"
    assert wire.alter(GROUP, group, (SESSION, SET, "50000")).error_code == 0
    assert wire.wait_for_setting(GROUP, group, SESSION, "50000").config_source == FROM_GROUP
    assert wire.setting(GROUP, topic_name, SESSION).value == "45000"
    assert group in listed(wire)

    configs = [alter_configs.AlterableConfig(HEARTBEAT, "6000")]
    resources = [alter_configs.AlterConfigsResource(GROUP, group, configs)]
    assert wire.call(alter_configs.AlterConfigsRequest(resources), 2).responses[0].error_code == 0
    wire.wait_for_setting(GROUP, group, HEARTBEAT, "6000")
    assert wire.setting(GROUP, group, SESSION).config_source == FROM_DEFAULT


def test_members_are_told_their_own_groups_heartbeat_interval(wire, topic):
    def told(group):
        wire.call(FindCoordinatorRequest(group, 0), 3)
        join = ConsumerGroupHeartbeatRequest(
            group,
            "member",
            rebalance_timeout_ms=9000,
            subscribed_topic_names=[topic],
            topic_partitions=[],
        )
        return wire.call(join, 1).heartbeat_interval_ms

    wire.alter(GROUP, topic, (HEARTBEAT, SET, "7000"))
    wait_until(lambda: told(topic) == 7000)
    wait_until(lambda: told(f"{topic}-other") == 5000)


@pytest.mark.parametrize(
    ("name", "value"),
    [(SESSION, "44999"), (SESSION, "60001"), (HEARTBEAT, "soon"), ("retention.ms", "1")],
)
def test_a_bad_setting_changes_nothing(wire, topic_name, name, value):
    changes = ("consumer.assignment.interval.ms", SET, "0"), (name, SET, value)
    assert wire.alter(GROUP, topic_name, *changes).error_code == ErrorCode.INVALID_CONFIG
    assert topic_name not in listed(wire)


@pytest.mark.floodmark_only
def test_a_group_whose_settings_are_all_deleted_leaves_nothing(wire, topic_name):
    wire.alter(GROUP, topic_name, (SESSION, SET, "50000"))
    for _ in range(2):
        assert wire.alter(GROUP, topic_name, (SESSION, DELETE, None)).error_code == 0
    assert topic_name not in listed(wire)


@pytest.mark.floodmark_only
def test_settings_of_other_kinds_of_group_are_refused_with_the_reason(wire, topic_name):
    result = wire.alter(GROUP, topic_name, ("streams.num.standby.replicas", SET, "1"))
    assert result.error_code == ErrorCode.INVALID_CONFIG
    assert "no streams groups" in result.error_message
