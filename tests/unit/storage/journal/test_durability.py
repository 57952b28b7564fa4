"""Stories in which a log loses acknowledged data unless storage syncs the right thing in time."""

import asyncio

import pytest

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.records import batches
from floodmark.runtime.disk import SyncError, read_file, write_file
from floodmark.storage.errors import DirectoryError
from floodmark.storage.log.retention import new_start_offset
from tests.unit.storage.rig import (
    DATA_DIR,
    JOURNAL,
    LARGE,
    on_next,
    partition,
    segment_path,
    simulated,
    started,
    survivors,
)

both_ways = pytest.mark.parametrize("size", [100, LARGE], ids=["journaled", "synced directly"])


@both_ways
@simulated
async def test_power_cut_just_after_an_acknowledgement_loses_nothing(size):
    rig = await started("a")
    batch = rig.append("a", size)
    assert rig.logs["a"].stored_end_offset == 0
    await rig.stable()
    for after in await survivors(rig):
        assert await after.read("a") == batch.data


@pytest.mark.parametrize(("size", "path"), [(100, JOURNAL), (LARGE, segment_path("a"))])
@simulated
async def test_sync_covers_only_what_was_written_before_it_began(size, path):
    rig = await started("a")
    log, announced = rig.logs["a"], []
    log.on_stored = lambda: announced.append(log.stored_end_offset)
    on_next(rig.disk, "sync", path, lambda: rig.append("a", size))
    await rig.write("a", size)
    assert [offset for offset in announced if offset] == [3, 6]


@simulated
async def test_new_segment_and_new_directory_keep_their_names():
    rig = await started("a")
    for _ in range(3):
        await rig.write("a", LARGE)
        for after in await survivors(rig):
            assert after.logs["a"].log_end_offset == rig.logs["a"].log_end_offset
    assert len(rig.logs["a"].segments) == 2


@simulated
async def test_unsynced_tail_is_cut_at_its_first_bad_batch():
    rig = await started("a")
    first = await rig.write("a")
    for _ in range(3):
        rig.append("a", 5000)
    disk = rig.disk.after_process_death()
    disk.open(segment_path("a")).write(4096, bytes(512))  # The later pages did arrive.
    after = await rig.restart(disk)
    assert read_file(disk, segment_path("a")) == first.data
    assert not after.logs["a"].manifest.suspect


@pytest.mark.parametrize(("size", "path"), [(100, JOURNAL), (LARGE, segment_path("a"))])
@simulated
async def test_failed_sync_is_not_retried_and_its_pages_are_not_trusted(size, path):
    rig = await started("a")
    await rig.write("a")
    syncs = []
    rig.disk.fails_sync = lambda synced: synced == path and not syncs.append(1) and len(syncs) == 1
    rig.append("a", size)
    await asyncio.sleep(5)
    assert [type(failure) for failure in rig.failures] == [SyncError]
    assert rig.logs["a"].stored_end_offset == 3
    await rig.storage.close()
    assert len(syncs) == 1

    restarted = await rig.restart(rig.disk.after_process_death())
    for after in await survivors(restarted):
        assert after.logs["a"].log_end_offset == restarted.logs["a"].log_end_offset == 6


@simulated
async def test_operations_and_close_end_when_the_disk_fails_under_them():
    rig = await started("a")
    await rig.write("a")
    rig.disk.fails_sync = lambda path: path == JOURNAL
    outcomes = await asyncio.gather(
        rig.truncate("a", 0), rig.create("b"), rig.storage.close(), return_exceptions=True
    )
    assert [type(outcome) for outcome in outcomes] == [SyncError] * 3
    assert not rig.disk.locks


@simulated
async def test_cached_bytes_that_a_restart_reports_survive_a_power_cut():
    rig = await started("a")
    batch = rig.append("a", LARGE)
    restarted = await rig.restart(rig.disk.after_process_death())
    assert restarted.logs["a"].stored_end_offset == 3
    for after in await survivors(restarted):
        assert await after.read("a") == batch.data


@simulated
async def test_sync_that_finishes_after_a_truncation_counts_for_nothing():
    rig = await started("a")
    log, cuts, durable = rig.logs["a"], [], []
    log.on_stored = lambda: durable.append(log.manifest.durable_offset)

    def cut():
        cuts.append(asyncio.ensure_future(rig.truncate("a", 0)))

    on_next(rig.disk, "sync", segment_path("a"), cut)
    rig.append("a", LARGE)
    await asyncio.sleep(1)
    await cuts[0]
    assert set(durable) == {0}
    rewritten = rig.append("a", LARGE)
    assert log.stored_end_offset == 0
    await rig.stable()
    for after in await survivors(rig):
        assert await after.read("a") == rewritten.data


@simulated
async def test_replay_does_not_bring_back_what_was_truncated_or_deleted():
    rig = await started("a", "b")
    kept = await rig.write("a")
    await rig.write("a")
    await rig.write("b")
    await rig.truncate("a", 3)
    await rig.delete("b")
    for after in await survivors(rig):
        assert await after.read("a") == kept.data
        assert not after.disk.exists(f"{DATA_DIR}/b-0")


@simulated
async def test_crash_after_a_cut_within_a_batch_is_not_taken_for_corruption():
    rig, moments = await started("a"), []
    for _ in range(2):
        await rig.write("a")
    rig.disk.step = lambda *_: moments.append(rig.disk.after_process_death())
    await rig.truncate("a", 5)
    logs = [(await rig.restart(disk, check=False)).logs["a"] for disk in moments]
    assert {(log.log_end_offset, log.damage) for log in logs} == {(6, None), (3, None)}


@simulated
async def test_overlapping_cuts_keep_the_log_frozen_until_the_last():
    rig = await started("a")
    log = rig.logs["a"]
    for _ in range(3):
        await rig.write("a")
    cuts = [asyncio.ensure_future(rig.truncate("a", offset)) for offset in (6, 3)]
    await cuts[0]
    assert log.is_frozen
    await cuts[1]
    assert (log.log_end_offset, log.is_frozen) == (3, False)


@simulated
async def test_deleted_log_stays_deleted_when_its_partition_comes_back():
    rig = await started("a")
    old = rig.logs["a"]
    await rig.write("a")
    await rig.delete("a")
    await rig.create("a")
    batch = await rig.write("a")
    await rig.storage.truncate_to(old, 0)
    rig.storage.note_reported([old])
    await asyncio.sleep(1)
    assert old.is_frozen and not rig.failures
    assert await (await rig.power_cut()).read("a") == batch.data


@simulated
async def test_full_disk_refuses_writes_serves_reads_and_recovers_through_retention():
    rig = await started("a")
    log = rig.logs["a"]
    written = [await rig.write("a", 1 << 20) for _ in range(4)]
    rig.disk.capacity = rig.disk.used_bytes() + 1000
    for _ in range(2):
        with pytest.raises(KafkaError) as refusal:
            rig.append("a", 5000)
        assert refusal.value.code == ErrorCode.KAFKA_STORAGE_ERROR
    assert rig.storage.is_full and log.log_end_offset == 12
    assert read_file(rig.disk, segment_path("a", 12)) == b""
    assert await rig.read("a", 9) == written[-1].data

    await rig.storage.checkpoint()
    await rig.advance_log_start_offset("a", 9)
    await rig.write("a", 5000)
    assert (await rig.power_cut()).logs["a"].log_end_offset == 15


@simulated
async def test_refused_batches_left_in_a_sealed_segment_do_not_replace_later_ones():
    rig = await started("a")
    await rig.write("a", LARGE)
    log, refused = rig.logs["a"], rig.batch(3).data + rig.batch(6, 5000).data
    position = log.size_bytes
    rig.disk.capacity = rig.disk.used_bytes() + 100_000_000
    await asyncio.sleep(2)  # Once it knows that the disk could fill, no write is put off.
    rig.disk.capacity = rig.disk.used_bytes() + 1000
    with pytest.raises(KafkaError):
        log.append(refused, [header for header, _ in batches.split(refused)], 0)
    rig.disk.capacity = None
    await asyncio.sleep(2)
    accepted = await rig.write("a", 30_000)
    disk = rig.disk.after_power_loss()
    disk.open(segment_path("a")).write(position, refused[:1000])  # Its removal was never synced.
    assert await (await rig.restart(disk)).read("a", 3) == accepted.data


@simulated
async def test_data_that_the_catalog_does_not_know_is_left_alone():
    rig = await started()
    rig.disk.make_directory(f"{DATA_DIR}/a-0")
    write_file(rig.disk, segment_path("a"), b"someone else's")
    rig = await rig.restart(rig.disk.after_process_death())
    await rig.create("a")
    await rig.write("a")
    await rig.delete("a")
    assert partition("a") not in rig.storage.logs
    assert read_file(rig.disk, segment_path("a")) == b"someone else's"


@pytest.mark.parametrize("name", ["checkpoint", "journal", "identity.json"])
@simulated
async def test_missing_metadata_stops_the_start_and_deletes_nothing(name):
    rig = await started("a")
    batch = await rig.write("a")
    disk = rig.disk.after_process_death()
    disk.remove(f"{DATA_DIR}/{name}")
    with pytest.raises(DirectoryError, match=name):
        await rig.restart(disk)
    assert read_file(disk, segment_path("a")) == batch.data


@simulated
async def test_log_start_never_passes_a_stuck_high_watermark():
    rig = await started("a")
    log = rig.logs["a"]
    for _ in range(6):
        await rig.write("a", LARGE)
    log.high_watermark = 9
    assert new_start_offset(log, 0, 0, rig.clock.wall_ms() + 10**6) == 6
    with pytest.raises(AssertionError):
        await rig.storage.advance_log_start_offset(log, 10)


@simulated
async def test_log_start_does_not_go_back_when_two_advances_overlap():
    rig = await started("a")
    for _ in range(6):
        await rig.write("a", LARGE)
    await asyncio.gather(
        rig.advance_log_start_offset("a", 13), rig.advance_log_start_offset("a", 2)
    )
    assert (
        rig.logs["a"].log_start_offset == (await rig.power_cut()).logs["a"].log_start_offset == 13
    )


@simulated
async def test_no_round_follows_one_that_failed_even_before_the_loop_knows():
    rig, syncs = await started("a"), []
    rig.latency.typical_s = 0
    rig.disk.fails_sync = lambda path: path == JOURNAL and not syncs.append(path)
    journal = rig.storage._flusher.journal

    def append_during_the_write(call, path):
        if (call, path) == ("write", JOURNAL):
            rig.disk.step = lambda *_: None
            rig.append("a")
            journal._begin_round()

    rig.disk.step = append_during_the_write
    await rig.write("a")
    await asyncio.sleep(1)
    assert (len(syncs), len(rig.failures), rig.logs["a"].stored_end_offset) == (1, 1, 0)
