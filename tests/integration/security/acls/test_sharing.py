"""Share sessions, which name partitions that a request does not, and hold their member's locks."""

import pytest

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.share_acknowledge import ShareAcknowledgeRequest
from floodmark.server.auth.acls import Operation, ResourceType
from tests.integration.security.acls.scene import SECRET, acl, granted
from tests.integration.security.acls.test_fetching import DENIED, reading
from tests.integration.wire.share_consumer import (
    ACCEPT,
    CLOSE,
    PATIENT_MS,
    ShareConsumer,
    partitions_in,
)
from tests.support.security import log_in


@pytest.fixture
def member_as(guarded, scene, admin):
    """Each has the same member id, and the right to read the group."""
    address, members = guarded.addresses["SASL_PLAINTEXT"], []

    def connect(user):
        member = ShareConsumer(address, scene.queue, scene.worker, scene.topic, scene.topic_id)
        members.append(member)
        assert not log_in(member, user).error_code
        return member

    rights = [acl(Operation.READ, ResourceType.GROUP, scene.queue, u) for u in ("alice", "bob")]
    with granted(admin, rights):
        yield connect
    for member in members:
        member.close()


def test_a_waiting_share_fetch_gets_nothing_after_its_right_went(scene, admin, member_as):
    alice = member_as("alice")
    with granted(admin, reading(scene.topic)):
        assert alice.take() == {0: 1}
        alice.send(alice.share_fetch_request(partitions=(), max_wait_ms=PATIENT_MS), 2)
        assert not alice.has_reply(0.05)
    admin.write(scene.topic, SECRET)
    (answer,) = partitions_in(alice.receive())
    assert (answer.error_code, answer.records, list(answer.acquired_records)) == (DENIED, b"", [])


def test_an_acknowledgement_needs_the_right_to_the_topic(scene, admin, member_as):
    alice = member_as("alice")
    with granted(admin, reading(scene.topic)):
        alice.take()
    assert alice.acknowledge((0, 0, ACCEPT)) == DENIED
    (answer,) = partitions_in(alice.exchange(alice.share_fetch_request((0, 0, ACCEPT))))
    assert answer.acknowledge_error_code == DENIED
    with granted(admin, reading(scene.topic)):
        assert alice.acknowledge((0, 0, ACCEPT)) == ErrorCode.NONE


def test_another_principal_can_neither_close_a_session_nor_take_its_place(scene, admin, member_as):
    alice, bob = member_as("alice"), member_as("bob")
    with granted(admin, reading(scene.topic)):
        alice.take()
        assert bob.acknowledge(share_session_epoch=CLOSE) == ErrorCode.SHARE_SESSION_NOT_FOUND
        (answer,) = partitions_in(bob.exchange(bob.share_fetch_request()))
        assert answer.error_code == DENIED
        bob.close_session()
        assert alice.acknowledge((0, 0, ACCEPT)) == ErrorCode.NONE


def test_another_principal_can_neither_use_nor_end_a_members_locks(scene, admin, member_as):
    alice, bob = member_as("alice"), member_as("bob")
    rights = [acl(Operation.READ, ResourceType.TOPIC, scene.topic, u) for u in ("alice", "bob")]
    with granted(admin, rights):
        assert alice.take() == {0: 1}
        admin.write(scene.topic, SECRET)
        assert bob.take() == {1: 1}
        assert bob.acknowledge((0, 0, ACCEPT)) == ErrorCode.INVALID_RECORD_STATE
        bob.close_session()
        assert alice.acknowledge((0, 0, ACCEPT)) == ErrorCode.NONE


def store_in_vain(alice):
    # The body is a list of no operations.
    refused = alice.call(ShareAcknowledgeRequest(state_request=b"\x01\x00"), 2)
    assert refused.error_code == ErrorCode.CLUSTER_AUTHORIZATION_FAILED


def test_only_a_broker_reads_or_writes_delivery_state(alice):
    store_in_vain(alice)
