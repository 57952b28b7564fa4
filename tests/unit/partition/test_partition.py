"""One partition over a stand-in log: whom it tells what, and the checks that stop a broker."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from floodmark.cluster.records import PartitionState
from floodmark.config import StaticSettings
from floodmark.partition.follower.fetch_state import PartitionFetchState
from floodmark.partition.partition import Partition
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.fetch import PartitionData
from floodmark.protocol.records import batches

pytestmark = pytest.mark.interpreted

A, B, C = 1, 2, 3
LEADING = PartitionState(b"t" * 16, 0, (A, B, C), 2, A, 1, 5, (A, B), revision=10)
FOLLOWING = replace(LEADING, leader=B, leader_epoch=6, revision=11)


@pytest.fixture
def partition():
    """A leads. Its log has ten records, all stored and none committed."""
    log = mock.Mock(
        manifest=SimpleNamespace(partition_id=LEADING.partition_id, topic_name="t", suspect=False),
        epochs=SimpleNamespace(latest_epoch=5),
        is_frozen=False,
        **dict.fromkeys(("damage", "first_bad_offset")),
        **dict.fromkeys(("log_end_offset", "stored_end_offset"), 10),
        **dict.fromkeys(("high_watermark", "purged_offset", "thinned_offset"), 0),
    )
    manager = mock.MagicMock(node_id=A, incarnation=1)
    manager.environment.clock.wall_ms.return_value = 0
    partition = Partition(manager, log, LEADING, StaticSettings().topic({}, {}, {}))
    partition.update(LEADING)
    return partition


def test_waiter_hears_only_once_every_member_of_the_isr_has_stored_its_records(partition):
    outcomes = []
    partition.log.stored_end_offset = 9
    partition.when_committed(10, outcomes.append)
    partition.note_fetch(B, 1, 10, 0)
    assert (partition.high_watermark, outcomes) == (9, [])
    partition.log.stored_end_offset = 10
    partition.log.on_stored()
    assert outcomes == [ErrorCode.NONE]


@pytest.mark.parametrize(
    ("leader", "expected"), [(A, ErrorCode.NONE), (B, ErrorCode.NOT_LEADER_OR_FOLLOWER)]
)
def test_waiter_outlives_an_epoch_only_under_the_same_leader(partition, leader, expected):
    outcomes = []
    partition.when_committed(10, outcomes.append)
    partition.update(replace(FOLLOWING, leader=leader))
    if partition.is_leader:
        partition.note_fetch(B, 1, 10, 0)
    assert outcomes == [expected]


def test_high_watermark_may_not_pass_a_member_of_the_isr(partition):
    partition.leadership.awaited.clear()
    with pytest.raises(AssertionError, match="would pass a member of the ISR"):
        partition.advance_high_watermark()


@pytest.mark.parametrize("change", [{"revision": 9}, {"leader_epoch": 4}])
def test_leaders_state_may_not_go_back(partition, change):
    with pytest.raises(AssertionError, match="went back"):
        partition.update(replace(LEADING, **change))


def test_new_leader_must_have_all_that_it_knows_to_be_committed(partition):
    partition.log.high_watermark = 11
    with pytest.raises(AssertionError, match="lacks committed records"):
        partition.update(replace(FOLLOWING, leader=A))


def test_leader_may_not_append_behind_a_later_epoch(partition):
    partition.log.epochs.latest_epoch = 6
    with pytest.raises(AssertionError, match="later leader"):
        partition.append(batches.build([batches.Record(b"", b"")]))


def test_leader_may_not_add_a_replica_that_lacks_committed_records(partition):
    with pytest.raises(AssertionError, match="would join the ISR"):
        partition.leadership.note_proposed(replace(LEADING, isr=(A, B, C)), high_watermark=10)


def test_follower_may_not_claim_what_it_has_not_stored(partition):
    partition.update(FOLLOWING)
    partition.log.stored_end_offset = 9
    with pytest.raises(AssertionError, match="has not stored"):
        PartitionFetchState(partition, A).ask()


@pytest.mark.parametrize(("leader", "message"), [(A, "a leader would"), (C, "outlived its epoch")])
def test_follower_may_not_take_an_answer_after_an_election(partition, leader, message):
    partition.update(FOLLOWING)
    state = PartitionFetchState(partition, A)
    partition.update(replace(FOLLOWING, leader=leader, leader_epoch=7, revision=12))
    with pytest.raises(AssertionError, match=message):
        state.take(PartitionData(0, 0, 10), 0)
