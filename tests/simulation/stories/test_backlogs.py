"""Stories of a replica that copies a backlog while a producer writes to another topic."""

import asyncio
import contextlib
from unittest import mock

import pytest

from floodmark.partition.follower.fetch_state import PartitionFetchState
from floodmark.storage.log.reader import LogReader
from tests.simulation.stories.driver import NO_LAG_LIMIT, TOPIC, A, B, batch, story

MIB = 1 << 20
SETTINGS = NO_LAG_LIMIT | {"log.segment.bytes": str(8 * MIB)}
BACKLOG = [f"{n:02}" * 50_000 for n in range(25)]


async def largest_reply_to_b(play, *, beside_writes):
    """From now until B is in sync."""

    async def keep_writing():
        replica = play.machines[A].replica(play.cluster.partition_id("live"))
        while beside_writes:
            replica.append(batch("tick"))
            await asyncio.sleep(0.01)

    sizes, take = [], PartitionFetchState.take

    def measure(state, answer, now_ms):
        if state.partition.topic_name == TOPIC:
            sizes.append(len(answer.records or b""))
        return take(state, answer, now_ms)

    writing = asyncio.ensure_future(play.machines[A].execute(keep_writing()))
    with mock.patch.object(PartitionFetchState, "take", measure):
        await play.until_isr(A, B)
    writing.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await writing
    return max(sizes)


async def largest_reply_of_a_move(play, *, beside_writes):
    await play.create_topic("live", [(A,)])
    await play.write(*BACKLOG)
    assert play.replica(A).log.size_bytes > 2 * MIB
    assert play.machines[A].broker.replicas.write_priority.has_writes
    await play.elapse(1)
    play.cluster.later(0.2, lambda: play.reassign((A, B)))
    return await largest_reply_to_b(play, beside_writes=beside_writes)


@pytest.mark.interpreted
@story(replicas=(A,), settings=SETTINGS)
async def test_move_takes_small_steps_beside_writes_and_still_ends(play):
    assert 0.4 * MIB < await largest_reply_of_a_move(play, beside_writes=True) < 0.6 * MIB


@pytest.mark.interpreted
@story(replicas=(A,), settings=SETTINGS)
async def test_move_takes_large_steps_on_a_quiet_broker(play):
    assert await largest_reply_of_a_move(play, beside_writes=False) > MIB


@pytest.mark.interpreted
@story(replicas=(A, B), settings=SETTINGS)
async def test_copy_that_producers_wait_for_is_not_held_back(play):
    await play.create_topic("live", [(A,)])
    await play.write(*BACKLOG)
    play.kill(B)
    await play.until_isr(A)
    play.machines[B].wipe()
    play.cluster.later(0.2, lambda: asyncio.ensure_future(play.start(B)))
    assert await largest_reply_to_b(play, beside_writes=True) > MIB


@pytest.mark.interpreted
@story(replicas=(A,), settings=SETTINGS)
async def test_batches_larger_than_a_step_are_copied_behind_a_busy_partition(play):
    await play.create_topic("live", [(A, B)])
    for letter in "abcd":
        await play.write(letter * 900_000)
    play.machines[A].disk.cold_read_chance = 1
    play.cluster.later(0.2, lambda: play.reassign((A, B)))
    live, read = play.machines[A].replica(play.cluster.partition_id("live")), LogReader.read

    async def read_during_a_write(*arguments):
        live.append(batch("tick"))
        return await read(*arguments)

    with mock.patch.object(LogReader, "read", read_during_a_write):
        async with asyncio.timeout(5):
            assert 900_000 < await largest_reply_to_b(play, beside_writes=True) < MIB
