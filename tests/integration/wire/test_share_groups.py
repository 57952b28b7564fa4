"""The members and the start offsets of share groups (KIP-932), as they appear on the wire."""

import pytest

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.list_groups import ListGroupsRequest
from floodmark.protocol.messages.share_group_describe import ShareGroupDescribeRequest
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from floodmark.protocol.messages.update_features import FeatureUpdateKey, UpdateFeaturesRequest
from tests.integration.wire.driver import Driver
from tests.integration.wire.members import (
    WireGroup,
    group_fixture,  # noqa: F401
)
from tests.integration.wire.share_consumer import ACCEPT, RELEASE, ShareConsumer
from tests.support import wait_until
from tests.support.share_offsets import alter_request, delete_request, describe_request


def heartbeat(group, member_id, epoch=0, topic=None):
    request = ShareGroupHeartbeatRequest(group.name, member_id, epoch, None, topic and [topic])
    return group.call(request, 1)


def describe(group):
    return group.call(ShareGroupDescribeRequest([group.name]), 1).groups[0]


def alter(group, topic, offsets):
    """The request's error, or else a partition's."""
    response = group.call(alter_request(group.name, topic, offsets), 0)
    return response.error_code or max(p.error_code for p in response.responses[0].partitions)


def partitions(group, topic=None):
    (described,) = group.call(describe_request(group.name, topic), 1).groups
    assert described.error_code == ErrorCode.NONE
    return [partition for topic in described.topics for partition in topic.partitions]


def starts(group, topic=None):
    return {p.partition_index: (p.start_offset, p.lag) for p in partitions(group, topic)}


@pytest.fixture
def topic(group, bootstrap):
    """Its one partition has five records, and the group is to start at the first."""
    with Driver(bootstrap) as wire:
        name = wire.create(group.name, 1)
        group.topic_ids[name] = wire.topic_ids[name]
        wire.write(name, *[b"job"] * 5)
    wait_until(lambda: not alter(group, name, {0: 0}))
    return name


@pytest.fixture
def worker(group, bootstrap, topic):
    with ShareConsumer(bootstrap, group.name, "worker", topic, group.topic_ids[topic]) as worker:
        yield worker.join()


def leave(worker):
    """Kafka's leader keeps its copy of the state until the last session's connection has closed."""
    request = ShareGroupHeartbeatRequest(worker.group, worker.member_id, -1)
    assert worker.call(request, 1).member_epoch == -1
    worker.close()


def test_members_share_a_partition_and_are_described_until_they_leave(group, topic):
    for name in "abc":
        heartbeat(group, name, 0, topic)
    for name in "abc":
        wait_until(lambda name=name: heartbeat(group, name, 0, topic).assignment.topic_partitions)
    described = describe(group)
    assert (described.group_state, described.assignor_name) == ("Stable", "simple")
    assert {
        member.member_id: [(t.topic_name, t.partitions) for t in member.assignment.topic_partitions]
        for member in described.members
    } == {name: [(topic, [0])] for name in "abc"}
    listed = group.call(ListGroupsRequest(["stable"], ["Share"]), 5).groups
    assert [g.protocol_type for g in listed if g.group_id == group.name] == ["share"]
    assert heartbeat(group, "a", 99).error_code == ErrorCode.FENCED_MEMBER_EPOCH
    assert group.delete() == alter(group, topic, {0: 1}) == ErrorCode.NON_EMPTY_GROUP
    for name in "abc":
        assert heartbeat(group, name, -1).member_epoch == -1
    assert group.delete() == ErrorCode.NONE
    assert describe(group).error_code == ErrorCode.GROUP_ID_NOT_FOUND
    assert starts(group, topic) == {0: (-1, -1)}


def test_lag_leaves_out_what_is_finished_above_the_start_offset(group, worker):
    assert starts(group) == {0: (0, 5)}
    assert list(worker.take()) == [0, 1, 2, 3, 4]
    assert worker.acknowledge((0, 0, ACCEPT), (2, 3, ACCEPT)) == ErrorCode.NONE
    # Kafka stores a start offset that has moved only with its next write.
    assert worker.acknowledge((4, 4, RELEASE)) == ErrorCode.NONE
    wait_until(lambda: starts(group) == {0: (1, 2)})


@pytest.mark.floodmark_only
def test_records_in_flight_and_released_ones_are_counted(group, worker):
    worker.take()
    assert worker.acknowledge((0, 1, RELEASE)) == ErrorCode.NONE
    (only,) = partitions(group)
    assert (only.lag, only.in_flight, only.redelivered, only.archiving) == (5, 3, 2, 0)


def test_accepted_records_come_again_from_an_altered_start_offset(group, bootstrap, topic, worker):
    worker.take()
    assert worker.acknowledge((0, 4, ACCEPT)) == ErrorCode.NONE
    leave(worker)
    assert alter(group, topic, {0: 3}) == ErrorCode.NONE
    assert starts(group) == {0: (3, 2)}
    with ShareConsumer(bootstrap, group.name, "next", topic, worker.topic_id) as successor:
        assert successor.join().take() == {3: 1, 4: 1}


def test_deleted_offsets_are_not_described(group, topic):
    (result,) = group.call(delete_request(group.name, topic), 0).responses
    assert (result.error_code, starts(group)) == (ErrorCode.NONE, {})


def test_a_group_survives_a_kill_and_is_refused_while_its_feature_is_off(start_broker):
    settings = {
        "offsets.topic.num.partitions": 1,
        "share.coordinator.state.topic.num.partitions": 1,
    }
    broker = start_broker(settings)
    with WireGroup(broker.bootstrap, "a:b") as group:
        topic = group.create_topic("jobs")
        wait_until(lambda: not alter(group, topic, {0: 5, 1: 7}))
        epoch = heartbeat(group, "a", 0, topic).member_epoch
        before = describe(group)
        broker.kill()
        broker.start()
        group.connection.close()
        group.connect()
        assert describe(group) == before
        assert heartbeat(group, "a", epoch).error_code == ErrorCode.NONE
        found = group.call(describe_request(group.name), 0).groups[0].topics[0].partitions
        assert sorted(p.start_offset for p in found) == [5, 7]

        off = FeatureUpdateKey("share.version", 0, upgrade_type=2)
        assert not group.call(UpdateFeaturesRequest(feature_updates=[off]), 2).error_code
        wait_until(lambda: describe(group).error_code == ErrorCode.UNSUPPORTED_VERSION)
        assert heartbeat(group, "a", epoch).error_code == ErrorCode.UNSUPPORTED_VERSION
        assert alter(group, topic, {0: 0}) == ErrorCode.UNSUPPORTED_VERSION
