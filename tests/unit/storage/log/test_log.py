"""Durability modes, flush settings, retention, and the bounds on the journal and on open files."""

import asyncio

import pytest

from floodmark.runtime import system
from floodmark.storage.log import open_files
from floodmark.storage.log.retention import new_start_offset
from floodmark.storage.log_manager import StorageOptions, open_storage
from tests.simulation.disk import FakeDisk
from tests.unit.storage.model import read_from
from tests.unit.storage.rig import JOURNAL_BYTES, LARGE, POLICY, Rig, partition, simulated, started

RELAXED = POLICY._replace(strict=False)


async def relaxed(**settings):
    rig = await started("a", policy=RELAXED._replace(**settings))
    await rig.write("a", count=1)  # The first append waits for the journal to note the mode.
    return rig, rig.logs["a"]


@simulated
async def test_appends_that_come_together_share_one_sync():
    rig, syncs = await started(*"abcdefgh"), []
    rig.disk.step = lambda call, path: call.startswith("sync") and syncs.append(path)
    for name in "abcdefgh" * 5:
        rig.append(name)
    await rig.stable()
    assert len(syncs) == 1


@simulated
async def test_relaxed_log_acknowledges_unsynced_data_and_is_suspect_after_a_crash():
    rig, log = await relaxed()
    rig.append("a")
    assert (log.stored_end_offset, log.durable_end_offset) == (4, 0)
    assert (await rig.power_cut()).logs["a"].manifest.suspect
    stopped = (await rig.stop_and_start()).logs["a"]
    assert (stopped.log_end_offset, stopped.manifest.suspect) == (4, False)


@simulated
async def test_suspicion_lasts_until_it_is_reported():
    rig, _ = await relaxed()
    rig = await (await rig.power_cut()).stop_and_start()
    assert rig.logs["a"].manifest.suspect
    rig.storage.note_reported([rig.logs["a"]])
    assert not (await rig.stop_and_start()).logs["a"].manifest.suspect


@simulated
async def test_turning_strict_syncs_what_relaxed_had_left():
    rig, log = await relaxed()
    log.configure(POLICY)
    assert log.stored_end_offset == 0
    await rig.stable()
    assert log.durable_end_offset == 1


@simulated
async def test_flush_messages_holds_back_the_append_that_reaches_the_count():
    rig, log = await relaxed(flush_messages=6)
    rig.append("a")
    assert log.stored_end_offset == 4
    rig.append("a")
    assert log.stored_end_offset == 4
    await rig.stable()
    assert log.durable_end_offset == 7


@simulated
async def test_flush_ms_syncs_after_that_time():
    _, log = await relaxed(flush_ms=2000)
    await asyncio.sleep(1.5)
    assert log.durable_end_offset == 0
    await asyncio.sleep(1)
    assert log.durable_end_offset == 1


@simulated
async def test_full_journal_holds_acknowledgements_until_a_checkpoint_frees_it():
    rig = await started("a", policy=POLICY._replace(segment_bytes=1 << 20))
    log = rig.logs["a"]
    async with log.file_lock:  # No checkpoint can finish.
        for _ in range(40):
            rig.append("a", 5000)
        await asyncio.sleep(10)
        assert 0 < log.stored_end_offset / 3 * 5000 < JOURNAL_BYTES
        await rig.power_cut()
    await rig.stable()
    assert (await rig.power_cut()).logs["a"].log_end_offset == 120


@simulated
async def test_retention_by_size_leaves_at_least_the_limit():
    rig = await started("a")
    log = rig.logs["a"]
    for _ in range(8):
        await rig.write("a", LARGE)
    log.high_watermark = 24
    assert new_start_offset(log, -1, -1, rig.clock.wall_ms()) == 0
    await rig.advance_log_start_offset(
        "a", new_start_offset(log, -1, 3 * LARGE, rig.clock.wall_ms())
    )
    assert log.log_start_offset == 12
    assert sum(path.endswith(".log") for path, _ in rig.disk.files()) == 2


@simulated
async def test_segments_roll_and_expire_by_time():
    rig = await started("a", policy=POLICY._replace(segment_ms=30_000))
    log = rig.logs["a"]
    for timestamp in (None, -1, None):  # Without a timestamp, the broker's clock counts.
        await rig.write("a", timestamp=timestamp)
        rig.clock.skew_ms += 60_000
    log.high_watermark = 9
    limits = (200_000, 150_000, 90_000, 30_000)
    assert [new_start_offset(log, ms, -1, rig.clock.wall_ms()) for ms in limits] == [0, 3, 6, 9]


@pytest.mark.interpreted
@simulated
async def test_open_files_are_bounded_and_closed_at_the_end(monkeypatch):
    monkeypatch.setattr(open_files, "OPEN_FILES_MAX", 4)
    held, plain_open = set(), FakeDisk.open

    def tracked_open(disk, path, *, create=False):
        file = plain_open(disk, path, create=create)
        if path.endswith(".log"):
            held.add(file)
            file.close = lambda: held.discard(file)
        return file

    monkeypatch.setattr(FakeDisk, "open", tracked_open)
    rig = await started(*"abcdefghij")
    for name in "abcdefghij" * 2:
        batch = await rig.write(name)
        assert await rig.read(name, batch.header.base_offset) == batch.data
        assert len(held) <= 4
    await rig.storage.close()
    assert not held


def test_log_survives_on_the_real_disk_with_real_threads(tmp_path):
    async def main():
        environment, failures = system.system_environment(), []
        options = StorageOptions(str(tmp_path / "new" / "data"), 1, JOURNAL_BYTES)
        storage = await open_storage(environment, options, failures.append)
        await storage.create([(partition("a"), "a")])
        log, maker = storage.logs[partition("a")], Rig()
        log.configure(POLICY)
        written = [maker.batch(3 * n, size) for n, size in enumerate([100, LARGE] * 4)]
        for batch in written:
            log.append(batch.data, [batch.header], 0)
        await storage.truncate_to(log, 19)
        await storage.abandon()
        storage = await open_storage(environment, options, failures.append)
        found = await read_from(storage, storage.logs[partition("a")], 0)
        await storage.close()
        assert found == b"".join(batch.data for batch in written[:6]) and not failures

    system.run(main())
