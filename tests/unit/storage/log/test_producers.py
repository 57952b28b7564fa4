"""What a log remembers of idempotent producers, through retention, truncation and restarts."""

from dataclasses import replace

import pytest

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.storage.log.producers import EXPIRED_MAX, ProducerStateManager
from tests.unit.storage.rig import LARGE, simulated, started

NEW = None
OUT_OF_ORDER = ErrorCode.OUT_OF_ORDER_SEQUENCE_NUMBER
UNKNOWN = ErrorCode.UNKNOWN_PRODUCER_ID


def verdict(rig, sequence, *, epoch=0, count=3):
    """NEW, the offset of the original as `[offset]`, or an error code."""
    log = rig.logs["a"]
    batch = rig.batch(0, count=count, producer_id=7, producer_epoch=epoch, base_sequence=sequence)
    try:
        original = log.producers.check(batch.header)
    except KafkaError as error:
        return error.code
    return original and [original.base_offset]


async def send(rig, sequence, *, epoch=0, **options):
    assert verdict(rig, sequence, epoch=epoch) is NEW
    await rig.write("a", producer_id=7, producer_epoch=epoch, base_sequence=sequence, **options)


@simulated
async def test_retry_of_one_of_the_last_five_batches_gets_its_original_offset():
    rig = await started("a")
    for sequence in range(0, 18, 3):
        await send(rig, sequence)
    for life in (rig, await rig.power_cut(), await rig.stop_and_start()):
        assert [verdict(life, n) for n in range(3, 18, 3)] == [[3], [6], [9], [12], [15]]
        assert {verdict(life, n) for n in (0, 16, 19)} == {OUT_OF_ORDER}
        assert verdict(life, 15, count=2) == OUT_OF_ORDER


@simulated
async def test_new_producer_starts_at_zero_whatever_the_log_has_held():
    rig = await started("a")
    assert verdict(rig, 3) == OUT_OF_ORDER
    await rig.write("a")
    assert verdict(rig, 3) == OUT_OF_ORDER
    await rig.advance_log_start_offset("a", 3)
    for life in (rig, await rig.power_cut()):
        assert (verdict(life, 3), verdict(life, 0)) == (OUT_OF_ORDER, NEW)


@simulated
async def test_replica_that_began_later_asks_an_unknown_producer_for_a_new_epoch():
    rig = await started("a")
    await rig.storage.truncate_fully_and_start_at(rig.logs["a"], 100)
    assert (verdict(rig, 3), verdict(rig, 0, epoch=1)) == (UNKNOWN, NEW)
    rig = await rig.restart(rig.disk.after_power_loss(), check=False)
    assert verdict(rig, 3) == UNKNOWN


@simulated
async def test_state_of_format_1_may_have_forgotten_producers():
    rig = await started("a")
    rig.logs["a"].producers = ProducerStateManager.decode(bytes(8))
    assert (verdict(rig, 3), verdict(rig, 0)) == (UNKNOWN, NEW)


@simulated
async def test_state_outlives_retention_and_restarts():
    rig = await started("a")
    await send(rig, 0)
    for _ in range(2):
        for _ in range(3):
            await rig.write("a", LARGE)
        await rig.advance_log_start_offset("a", rig.logs["a"].log_end_offset)
        assert rig.logs["a"].size_bytes == 0
        rig = await (await rig.power_cut()).stop_and_start()
        assert (verdict(rig, 0), verdict(rig, 6)) == ([0], OUT_OF_ORDER)


@simulated
async def test_state_expires_by_the_brokers_clock_and_not_the_clients():
    rig = await started("a")
    await send(rig, 0, timestamp=-1)
    rig = await rig.restart(rig.disk.after_process_death(), check=False)
    producers = rig.logs["a"].producers
    producers.expire(rig.clock.wall_ms() - 60_000)
    assert [facts.producer_id for facts in producers.describe()] == [7]
    rig.clock.skew_ms += 61_000
    producers.expire(rig.clock.wall_ms() - 60_000)
    assert producers.describe() == []
    assert [verdict(rig, n) for n in (0, 3, 50)] == [[0], NEW, OUT_OF_ORDER]


@simulated
async def test_producer_is_forgotten_only_beyond_the_bound_and_then_hides_no_gap():
    rig = await started("a")
    await send(rig, 0)
    producers = rig.logs["a"].producers
    header = rig.batch(0, producer_id=8, producer_epoch=0, base_sequence=0).header
    for others, expected in ((EXPIRED_MAX - 1, NEW), (EXPIRED_MAX, UNKNOWN)):
        for producer_id in range(8, 8 + others):
            producers.apply_data(replace(header, producer_id=producer_id), 0)
        producers.expire(2**62)
        assert verdict(rig, 3) == expected
    rig.logs["a"].producers = ProducerStateManager.decode(producers.encode())
    assert (len(producers), verdict(rig, 3)) == (EXPIRED_MAX, UNKNOWN)


@simulated
async def test_retry_of_a_truncated_batch_is_written_again():
    rig = await started("a")
    for sequence in range(0, 24, 3):
        await send(rig, sequence, size=LARGE)
    await rig.storage.checkpoint()
    await rig.truncate("a", 9)
    for life in (rig, await rig.power_cut()):
        assert [verdict(life, n) for n in (0, 9, 12)] == [[0], NEW, OUT_OF_ORDER]


@simulated
async def test_new_epoch_starts_at_zero_and_fences_the_old_one():
    rig = await started("a")
    await send(rig, 0)
    assert verdict(rig, 3, epoch=1) == OUT_OF_ORDER
    await send(rig, 0, epoch=1)
    rig = await rig.restart(rig.disk.after_power_loss(), check=False)
    assert verdict(rig, 0) == verdict(rig, 3) == ErrorCode.INVALID_PRODUCER_EPOCH
    assert verdict(rig, 0, epoch=1) == [3]


@pytest.mark.parametrize(("last", "following"), [(2**31 - 3, 0), (2**31 - 1, 2)])
@simulated
async def test_sequence_wraps(last, following):
    rig = await started("a")
    await rig.write("a", producer_id=7, producer_epoch=0, base_sequence=last)
    assert verdict(rig, following + 1) == OUT_OF_ORDER
    await send(rig, following)
    assert verdict(await rig.stop_and_start(), last) == [0]
