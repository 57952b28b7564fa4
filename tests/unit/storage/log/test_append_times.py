"""A segment's age counts from its last append, whatever has happened to its files since."""

import pytest

from floodmark.storage.journal import checkpoint
from floodmark.storage.log.retention import new_start_offset
from floodmark.storage.offline import inspection, repair
from tests.unit.storage.keyed import AT_ONCE, Keyed
from tests.unit.storage.rig import DATA_DIR, LARGE, POLICY, Rig, segment_path, simulated, started

DAY_MS = 24 * 3_600_000
LONG_AGO_MS = 1000


async def backfilled():
    """Three segments, appended on days 0, 1 and 2. It is now day 5."""
    rig = await started("a")
    for days in (1, 1, 3):
        for size in (LARGE, LARGE, 100):
            await rig.write("a", size, timestamp=LONG_AGO_MS)
        rig.clock.skipped_ms += days * DAY_MS
    return rig


async def reopened(rig, disk):
    again = Rig(disk, seed=rig.random.getrandbits(32))
    again.clock.skipped_ms = rig.clock.skipped_ms
    return await again.open()


def ages_in_days(rig):
    segments = (segment for segment in rig.logs["a"].segments if segment.size)
    return [round((rig.clock.wall_ms() - s.newest_ms) / DAY_MS, 2) for s in segments]


def remove_summaries(disk):
    for path, _ in list(disk.files()):
        if path.endswith(".summary"):
            disk.remove(path)


@pytest.mark.parametrize("has_summaries", [True, False])
@simulated
async def test_power_cuts_change_no_age(has_summaries):
    rig = await backfilled()
    for _ in range(2):
        disk = rig.disk.after_power_loss()
        if not has_summaries:
            remove_summaries(disk)
        rig = await reopened(rig, disk)
        assert ages_in_days(rig) == [5, 4, 3]


@simulated
async def test_truncation_changes_no_age():
    rig = await backfilled()
    await rig.truncate("a", 12)
    assert ages_in_days(rig) == [5, 4]


@simulated
async def test_repair_changes_no_age():
    rig = await backfilled()
    await rig.storage.close()
    rig.disk.flip_bit(segment_path("a"), 500)
    assert repair.repair(rig.disk, inspection.Target(DATA_DIR), rig.clock.wall_ms()).logs
    assert ages_in_days(await reopened(rig, rig.disk)) == [5, 4, 3]


@simulated
async def test_write_that_outlived_its_journal_entry_is_not_dated_by_an_earlier_one():
    rig = await backfilled()
    rig.append("a", LARGE // 4, timestamp=LONG_AGO_MS)
    rig.logs["a"].write_tail()
    rig = await reopened(rig, rig.disk.after_process_death())
    assert (rig.logs["a"].log_end_offset, ages_in_days(rig)) == (30, [5, 4, 0])
    rig.clock.skipped_ms += DAY_MS
    assert ages_in_days(await reopened(rig, rig.disk.after_power_loss())) == [6, 5, 1]


@simulated
async def test_data_of_format_1_takes_the_time_of_its_last_change_once():
    rig = await backfilled()
    await rig.storage.close()
    ledger, mark, clean = checkpoint.read(rig.disk, DATA_DIR)
    for record in ledger.manifests.values():
        record.append_times = []
    checkpoint.write(rig.disk, DATA_DIR, checkpoint.capture(ledger, mark, clean=clean))
    rig.disk.remove(segment_path("a", 18, ".summary"))
    rig = await reopened(rig, rig.disk)
    assert ages_in_days(rig) == [5, 4, 0]

    rig.clock.skipped_ms += DAY_MS
    remove_summaries(disk := rig.disk.after_power_loss())
    assert ages_in_days(await reopened(rig, disk)) == [6, 5, 1]


@simulated
async def test_segments_roll_by_the_time_of_their_appends():
    rig = await started("a", policy=POLICY._replace(segment_ms=DAY_MS))
    for timestamp in (LONG_AGO_MS, None, LONG_AGO_MS):
        await rig.write("a", timestamp=timestamp)
    assert len(rig.logs["a"].segments) == 1
    rig.clock.skipped_ms += 2 * DAY_MS
    await rig.write("a", timestamp=LONG_AGO_MS)
    assert len(rig.logs["a"].segments) == 2


async def compacted_daily(policy):
    keyed = await Keyed.start()
    for number in range(6):
        keyed.put((b"%d" % number, b"value"))
        await keyed.settle()
        keyed.log.roll()
        await keyed.compact(policy)
        keyed.rig.clock.skipped_ms += DAY_MS
    await keyed.rig.storage.checkpoint()
    return keyed.log, keyed.rig.clock.wall_ms()


@simulated
async def test_compaction_keeps_no_key_past_its_retention():
    log, now_ms = await compacted_daily(AT_ONCE._replace(expires=True))
    assert new_start_offset(log, 7 * DAY_MS // 2, -1, now_ms) == 3


@simulated
async def test_merged_segments_share_one_time_in_the_catalog():
    log, now_ms = await compacted_daily(AT_ONCE)
    ((base_offset, time_ms),) = log.manifest.append_times
    assert (base_offset, round((now_ms - time_ms) / DAY_MS, 2)) == (0, 1)
