"""ShareFetch and ShareAcknowledge: sessions, locks, limits and quotas."""

import contextlib
from dataclasses import replace

import pytest

from floodmark.coordinator.group.share.state import ShareState, StateBatch
from floodmark.coordinator.share.persister import StateOperation, StateRequest
from floodmark.coordinator.share.sessions import CONNECTION_PARTITIONS_MAX
from floodmark.protocol.codec import encode
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.share_acknowledge import ShareAcknowledgeRequest
from floodmark.protocol.messages.share_fetch import ForgottenTopic
from floodmark.protocol.schema import NO_UUID
from floodmark.testing.wire import HungUp
from tests.integration.wire.driver import Driver, values_in
from tests.integration.wire.share_consumer import (
    ACCEPT,
    ALIKE,
    CLOSE,
    NO_BACKOFF,
    OPEN,
    PATIENT_MS,
    RECORD_LIMIT,
    RELEASE,
    RENEW,
    RENEWAL,
    ShareConsumer,
    acquired_in,
    configure_group,
    partitions_in,
)
from tests.integration.wire.transactor import Transactor
from tests.support import quotas, wait_until

NOT_HELD = ErrorCode.INVALID_RECORD_STATE


@pytest.fixture
def bootstrap(brisk_broker):
    return brisk_broker.bootstrap


@pytest.fixture
def join(broker_kind):
    """Adds a member to the group that has the topic's name. Records come again at once."""
    with contextlib.ExitStack() as members:

        def join(wire, topic, member_id, client_id="wire"):
            configure_group(wire, topic, ALIKE | ({} if broker_kind == "kafka" else NO_BACKOFF))
            address = "{}:{}".format(*wire.socket.getpeername())
            member = ShareConsumer(
                address, topic, member_id, topic, wire.topic_ids[topic], client_id
            )
            return members.enter_context(member).join()

        yield join


@pytest.fixture
def first(join, wire, topic):
    return join(wire, topic, "first")


@pytest.fixture
def second(join, wire, topic):
    return join(wire, topic, "second")


def ranges_in(response):
    (partition,) = partitions_in(response)
    return [(each.first_offset, each.last_offset) for each in partition.acquired_records]


def test_a_waiting_fetch_is_answered_by_a_new_record(wire, topic, first):
    wire.write(topic, b"first")  # Kafka keeps no fetch waiting until it has set the partition up.
    first.take()
    first.send(first.share_fetch_request(max_wait_ms=PATIENT_MS), 1)
    assert not first.has_reply(0.05)
    wire.write(topic, b"job")
    response = first.receive()
    assert (acquired_in(response), response.acquisition_lock_timeout_ms) == ({1: 1}, 30_000)
    assert values_in(partitions_in(response)[0]) == [b"job"]


def test_a_request_out_of_turn_changes_nothing(wire, topic, first):
    wire.write(topic, b"job")
    first.take()
    for epoch in OPEN, first.epoch + 1:
        refusal = first.acknowledge((0, 0, ACCEPT), share_session_epoch=epoch)
        assert refusal == ErrorCode.INVALID_SHARE_SESSION_EPOCH
    assert first.acknowledge((0, 0, ACCEPT)) == ErrorCode.NONE


@pytest.mark.parametrize("end", [ShareConsumer.close_session, ShareConsumer.close])
def test_a_session_that_ends_releases_each_of_its_ranges(wire, topic, first, second, end):
    wire.write(topic, *[b"job"] * 5)
    first.take()
    assert first.acknowledge((1, 1, ACCEPT), (3, 3, ACCEPT)) == ErrorCode.NONE
    end(first)
    again = {}
    wait_until(lambda: again.update(second.glance()) or len(again) == 3)
    assert again == {0: 2, 2: 2, 4: 2}


def test_a_reopened_session_keeps_its_locks_when_the_old_connection_drops(
    join, wire, topic, first, second
):
    wire.write(topic, b"job")
    first.take()
    successor = join(wire, topic, "first")
    assert successor.glance() == {}
    first.close()
    assert second.glance() == {}
    assert successor.acknowledge((0, 0, ACCEPT)) == ErrorCode.NONE


@pytest.mark.floodmark_only  # Kafka leaves them locked.
def test_closing_releases_the_records_of_a_forgotten_partition(wire, topic, first, second):
    wire.write(topic, b"job")
    first.take()
    first.glance(partitions=(), forgotten_topics_data=[ForgottenTopic(first.topic_id, [0])])
    first.close_session()
    assert second.take() == {0: 2}


def test_a_lock_that_runs_out_passes_to_another_member(wire, topic, first, second):
    configure_group(wire, topic, {"share.record.lock.duration.ms": 1000})
    wire.write(topic, b"job")
    assert first.take() == {0: 1}
    configure_group(wire, topic, {"share.record.lock.duration.ms": 30_000})
    assert second.take() == {0: 2}
    assert first.acknowledge((0, 0, ACCEPT)) == NOT_HELD
    assert first.acknowledge((0, 0, RENEW), is_renew_ack=True) == NOT_HELD
    assert second.acknowledge((0, 0, ACCEPT)) == ErrorCode.NONE


def test_a_second_acknowledgement_is_refused_with_all_that_comes_with_it(wire, topic, first):
    wire.write(topic, b"a", b"b")
    first.take()
    assert first.acknowledge((1, 1, ACCEPT)) == ErrorCode.NONE
    assert first.acknowledge((0, 1, RELEASE)) == NOT_HELD
    assert first.glance() == {}
    assert first.acknowledge((0, 0, ACCEPT)) == ErrorCode.NONE


@pytest.mark.floodmark_only  # Kafka applies only the last mention's.
def test_each_mention_of_a_partition_has_its_acknowledgements_applied(wire, topic, first, second):
    wire.write(topic, b"a", b"b")
    first.take()
    request = first.acknowledge_request((0, 0, ACCEPT))
    request.topics += first.acknowledge_request((1, 1, ACCEPT)).topics
    assert [each.error_code for each in partitions_in(first.exchange(request))] == [ErrorCode.NONE]
    first.close_session()
    assert second.glance() == {}


def test_a_fetch_that_renews_acquires_nothing(wire, topic, first):
    wire.write(topic, b"a")
    first.take()
    wire.write(topic, b"b")
    (answer,) = partitions_in(first.exchange(first.share_fetch_request((0, 0, RENEW), **RENEWAL)))
    assert (answer.acknowledge_error_code, list(answer.acquired_records)) == (ErrorCode.NONE, [])
    assert first.take((0, 0, ACCEPT)) == {1: 1}


def test_a_batch_is_delivered_whole_unless_the_limit_is_exact(wire, topic, first):
    for _ in range(7):
        wire.write(topic, *[b"job"] * 5)
    assert list(first.take(max_records=1, max_bytes=1)) == [0, 1, 2, 3, 4]
    assert list(first.take(max_records=2, share_acquire_mode=RECORD_LIMIT)) == [5, 6]
    assert list(first.take(max_records=1)) == [7, 8, 9]
    request = first.share_fetch_request(batch_size=7, max_wait_ms=PATIENT_MS)
    assert ranges_in(first.exchange(request)) == [(10, 19), (20, 29), (30, 34)]


def test_delivery_begins_at_a_log_start_inside_a_batch(wire, topic, join):
    wire.write(topic, *[b"job"] * 4)
    wire.delete_records(topic, 2)
    assert join(wire, topic, "first").take() == {2: 1, 3: 1}


@pytest.mark.floodmark_only  # Kafka acquires markers too.
def test_neither_markers_nor_aborted_or_open_transactions_are_acquired(
    bootstrap, wire, topic, first
):
    with Transactor(bootstrap, topic) as producer:
        producer.init()
        for commits in False, True:
            producer.begin(topic, b"job")
            producer.finish(commits)
        producer.begin(topic, b"open")
        assert first.take() == {2: 1}
        assert first.glance() == {}
        producer.finish()
        assert first.take() == {4: 1}


def test_sessions_beyond_the_limit_are_refused_until_one_ends(start_broker, join):
    broker = start_broker({"group.share.max.share.sessions": 1, "group.share.max.size": 1})
    with Driver(broker.bootstrap) as wire:
        first, second = (join(wire, wire.create(topic), "member") for topic in "ab")
    first.glance()
    refusal = second.exchange(second.share_fetch_request()).error_code
    assert refusal == ErrorCode.SHARE_SESSION_LIMIT_REACHED
    first.glance(share_session_epoch=OPEN)
    first.glance(share_session_epoch=CLOSE)
    assert second.glance() == {}


@pytest.mark.floodmark_only
def test_a_connection_with_too_many_partitions_loses_its_session(first):
    too_many = ErrorCode.SHARE_SESSION_LIMIT_REACHED
    first.glance()
    assert first.acknowledge(partitions=range(CONNECTION_PARTITIONS_MAX + 1)) == too_many
    request = first.share_fetch_request(partitions=range(1, CONNECTION_PARTITIONS_MAX + 1))
    assert first.exchange(request).error_code == too_many
    assert first.acknowledge() == ErrorCode.SHARE_SESSION_NOT_FOUND
    assert first.glance(share_session_epoch=OPEN) == {}


@pytest.mark.floodmark_only
@pytest.mark.parametrize(
    "fields",
    [
        {"writer_id": NO_UUID},
        {"batches": [StateBatch(0, 5, 0, 1), StateBatch(3, 4, 0, 1)]},
        {"batches": [StateBatch(5, 4, 0, 1)]},
        {"batches": [StateBatch(8, 9, 0, 1)]},
        {"batches": [StateBatch(0, 0, 0, -1)]},
        {"batches": [StateBatch(0, 0, 7, 1)]},
    ],
)
def test_a_delivery_state_that_no_leader_could_have_is_not_stored(
    wire, topic, first, second, fields
):
    state = replace(ShareState(9, writer_id=b"a broker's write"), **fields)
    operation = StateOperation(topic, first.topic_id, 0, 0, state)
    with pytest.raises(HungUp):
        first.call(ShareAcknowledgeRequest(state_request=encode(StateRequest([operation]), 0)), 1)
    wire.write(topic, b"job")
    assert second.take() == {0: 1}


@pytest.mark.floodmark_only
def test_a_member_beyond_its_quota_gets_no_more_records_but_can_acknowledge(wire, topic, join):
    entity = {"client-id": topic}
    for _ in range(2):
        wire.write(topic, bytes(100_000))
    wire.call(quotas.alteration(entity, consumer_byte_rate=100), 1)
    member = join(wire, topic, "greedy", client_id=topic)
    response = member.exchange(member.share_fetch_request(max_wait_ms=PATIENT_MS))
    assert (acquired_in(response), response.throttle_time_ms) == ({0: 1}, 0)
    assert member.glance() == {}
    assert member.acknowledge((0, 0, ACCEPT)) == ErrorCode.NONE
    wire.call(quotas.alteration(entity, consumer_byte_rate=None), 1)
    assert member.take() == {1: 1}


@pytest.mark.floodmark_only
def test_a_debt_that_another_runs_up_does_not_put_off_a_members_turn(bootstrap, wire, topic, join):
    wire.write(bulk := wire.create(f"{topic}-bulk"), bytes(900_000))
    wire.call(quotas.alteration({"client-id": topic}, consumer_byte_rate=100), 1)
    member = join(wire, topic, "modest", client_id=topic)
    assert member.glance() == {}
    with Driver(bootstrap, topic) as rival:
        assert rival.call(rival.fetch_request(bulk), 12).throttle_time_ms
    for _ in range(2):
        wire.write(topic, b"job")
    assert member.take(max_records=1) == {0: 1}
    assert member.glance() == {}
