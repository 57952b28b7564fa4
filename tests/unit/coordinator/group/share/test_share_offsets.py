"""What an operator sees of a share group's delivery state, and what may remove it."""

import pytest

from floodmark.coordinator.group.share.offsets import Progress
from floodmark.coordinator.group.share.state import RecordState, ShareState, StateBatch
from floodmark.protocol.errors import ErrorCode, KafkaError
from tests.unit.coordinator import fakes
from tests.unit.coordinator.group.consumer.members import Consumer, refused
from tests.unit.coordinator.group.share.workers import ShareWorld, Worker

AVAILABLE, ACQUIRED, ARCHIVING = RecordState
YEAR_MS = 365 * 24 * 3_600_000
BUSY = ShareState(
    100,
    3,
    [
        StateBatch(10, 10, ARCHIVING, 5, 0),
        StateBatch(20, 21, AVAILABLE, 1, 0),
        StateBatch(30, 33, ACQUIRED, 2, 0),
        StateBatch(40, 47, ACQUIRED, 1, 0),
        StateBatch(50, 65, AVAILABLE, 0, 0),
    ],
    b"w" * 16,
    1,
)


@pytest.fixture
def world():
    """Its group is empty, and has unfinished records."""
    world = ShareWorld(offsets_retention_minutes=1)
    Worker(world, "a").step().leave()
    world.shard.share_states.write("g", world.key(), BUSY, None)
    return world


def progress(world):
    return world.shard.share_offsets.snapshot("g").progress(world.key())


def test_records_are_in_flight_only_while_the_group_has_members(world):
    assert progress(world) == Progress(10, 3, 100, 31, in_flight=0, redelivered=14, archiving=1)
    Worker(world, "a").step()
    assert progress(world) == Progress(10, 3, 100, 31, in_flight=12, redelivered=6, archiving=1)
    assert [progress(world).lag(end) for end in (90, 100, 105)] == [31, 31, 36]


def test_no_other_kind_of_group_takes_the_id_of_an_empty_share_group(world):
    log = list(world.log)
    assert fakes.join(world.shard)[0].error_code == ErrorCode.INCONSISTENT_GROUP_PROTOCOL
    assert fakes.commit(world.shard, 5) == [ErrorCode.GROUP_ID_NOT_FOUND]
    with refused("GROUP_ID_NOT_FOUND"):
        Consumer(world, "c").step()
    assert world.log == log and world.group.TYPE == "share"


def test_a_share_group_does_not_take_the_id_of_a_group_with_offsets():
    world = ShareWorld()
    fakes.commit(world.shard, 5)
    with refused("GROUP_ID_NOT_FOUND"):
        Worker(world, "a").step()
    with refused("GROUP_ID_NOT_FOUND"):
        world.shard.share_offsets.alter("g", {world.key(): 0})
    assert fakes.committed(world.shard) == [("orders", 5)]


def test_delivery_state_is_neither_expired_nor_evicted_until_its_topic_is_gone(world):
    world.advance(YEAR_MS)
    world.shard.expire("g")
    assert progress(world) and world.shard.evictable_since_ms("g") is None
    world.delete_topic("t")
    world.put_topic("t", 4)
    assert progress(world) is None
    world.shard.expire("g")
    world.fail_over()
    assert not world.shard.groups.by_id and not world.shard.share_states.by_group


def test_a_deletion_that_is_cut_short_leaves_no_state_without_its_group(world):
    before = len(world.log)
    world.shard.delete_group("g")
    for end in range(before, len(world.log) + 1):
        shard = world.new_shard()
        for record in world.log[:end]:
            shard.replay(record)
        assert not shard.share_states.by_group or shard.share.stored["g"].exists
    assert not shard.share_states.by_group and not shard.share.stored


@pytest.mark.parametrize("start", [7, -1])
def test_the_leader_cannot_write_back_what_an_operator_has_altered(world, start):
    world.shard.share_offsets.alter("g", {world.key(): start})
    with pytest.raises(KafkaError):
        world.shard.share_states.write("g", world.key(), BUSY, BUSY)
    assert progress(world) == (Progress(7, 0, 7, 0, 0, 0, 0) if start == 7 else None)
