"""Compaction keeps each key's latest committed value, whatever happens meanwhile."""

import asyncio
import threading
from random import Random

import pytest

from floodmark.protocol.records.batches import CONTROL
from floodmark.protocol.records.compression import Compression
from floodmark.protocol.records.thinning import is_filler
from floodmark.runtime.system import system_environment
from floodmark.storage.compaction import cleanable
from floodmark.storage.compaction.cleanable import CompactionPolicy
from floodmark.storage.compaction.offset_map import OffsetMap
from floodmark.storage.layout import DRAFT_FILE
from floodmark.storage.log_manager import StorageOptions, open_storage
from floodmark.storage.offline import inspection
from floodmark.storage.offline.repair import repair
from tests.unit.storage.keyed import AT_ONCE, SMALL_SEGMENTS, Keyed
from tests.unit.storage.rig import DATA_DIR, JOURNAL_BYTES, Rig, simulated

A_MINUTE = CompactionPolicy(delete_retention_ms=60_000)


@pytest.mark.parametrize("codec", list(Compression))
@simulated
async def test_latest_values_stay_at_their_offsets_and_in_their_codec(codec):
    keyed = await Keyed.start()
    keyed.put((b"a", b"1"), (b"b", b"1"), (b"c", b"1"), codec=codec)
    for round in range(40):
        keyed.put((b"a", b"%d" % round), (b"c", b"2"), codec=codec)
    await keyed.compact()
    records = await keyed.read_committed()
    assert [(r.offset, r.key, r.value) for r in records] == [
        (1, b"b", b"1"),
        (81, b"a", b"39"),
        (82, b"c", b"2"),
    ]
    first, filler, _ = (header for header, _ in await keyed.batches())
    assert (first.attributes, first.end_offset, first.max_timestamp) == (codec, 3, records[0][2])
    assert is_filler(filler)


@simulated
async def test_tombstone_stays_for_its_time_after_compaction_first_met_it():
    keyed = await Keyed.start()
    keyed.put((b"a", b"1"), (b"a", None))
    await asyncio.sleep(100)
    for _ in range(2):
        await keyed.compact(A_MINUTE)
        assert await keyed.values() == [(b"a", None)]
        assert not cleanable.is_due(keyed.log, A_MINUTE, keyed.rig.clock.wall_ms())
        await asyncio.sleep(31)
    keyed = keyed.on(await keyed.rig.power_cut(check=False))
    assert cleanable.is_due(keyed.log, A_MINUTE, keyed.rig.clock.wall_ms())
    await keyed.compact(A_MINUTE)
    assert (await keyed.values(), keyed.log.purged_offset) == ([], 2)
    assert not cleanable.is_due(keyed.log, A_MINUTE, keyed.rig.clock.wall_ms())


@simulated
async def test_tombstone_that_a_reader_still_needs_goes_later():
    keyed = await Keyed.start()
    keyed.put((b"a", b"1"), (b"a", None))
    for _ in range(3):
        await keyed.compact(purge_limit=1)
    assert await keyed.values() == [(b"a", None)]
    await keyed.compact()
    assert await keyed.values() == []


@simulated
async def test_open_or_aborted_write_replaces_no_committed_value():
    keyed = await Keyed.start()
    keyed.put((b"a", b"paid"), (b"b", b"paid"))
    keyed.put((b"a", b"aborted"), producer=1, transactional=True)
    keyed.end(1, commit=False)
    keyed.log.roll()
    keyed.put((b"b", b"open"), producer=2, transactional=True)
    await keyed.compact()
    keyed.end(2, commit=False)
    await keyed.compact()
    assert await keyed.values() == [(b"a", b"paid"), (b"b", b"paid")]


@simulated
async def test_marker_goes_only_after_its_data_and_its_producer():
    keyed = await Keyed.start()
    keyed.put((b"a", b"aborted"), producer=1, transactional=True)
    keyed.end(1, commit=False)
    keyed.put((b"b", b"kept"), producer=2, transactional=True)
    keyed.end(2, commit=True)

    async def markers_after_a_pass():
        await keyed.compact()
        return [h.producer_id for h, _ in await keyed.batches() if h.attributes & CONTROL]

    assert [await markers_after_a_pass() for _ in range(3)] == [[1, 2]] * 3
    keyed.log.producers.expire(2**62, kept_max=0)
    assert [await markers_after_a_pass() for _ in range(2)] == [[1, 2], [2]]
    assert not list(keyed.log.aborted.overlapping(0, 9))
    keyed.put((b"c", b"after"), producer=1, transactional=True)
    keyed.end(1, commit=True)
    await keyed.settle()
    assert await keyed.values() == [(b"b", b"kept"), (b"c", b"after")]


@simulated
async def test_producers_last_batch_stays_as_an_empty_one():
    keyed = await Keyed.start()
    keyed.put((b"a", b"1"), (b"a", b"2"), producer=7, codec=Compression.LZ4)
    keyed.put((b"a", b"3"))
    await keyed.compact()
    kept, _ = (await keyed.batches())[0]
    assert (kept.producer_id, kept.base_sequence, kept.end_offset, kept.record_count) == (
        7,
        0,
        2,
        0,
    )


@simulated
async def test_record_without_a_key_is_kept():
    keyed = await Keyed.start()
    keyed.put((None, b"old"), (None, None), (b"", b"1"), (b"", b"2"))
    for _ in range(2):
        await keyed.compact()
    assert await keyed.values() == [(None, b"old"), (None, None), (b"", b"2")]


@simulated
async def test_lags_and_ratio_decide_when_a_log_is_due():
    keyed = await Keyed.start()
    keyed.put(*((b"%d" % n, bytes(100)) for n in range(10)))
    await keyed.compact()
    keyed.put((b"0", b"new"))
    await keyed.settle()
    keyed.log.roll()
    await asyncio.sleep(10)

    def is_due(**settings):
        return cleanable.is_due(keyed.log, AT_ONCE._replace(**settings), keyed.rig.clock.wall_ms())

    assert not is_due() and not is_due(lag_max_ms=11_000)
    assert is_due(dirty_ratio_min=0.01) and is_due(lag_max_ms=9000)
    assert is_due(dirty_ratio_min=0.01, lag_min_ms=9000)
    assert not is_due(dirty_ratio_min=0.01, lag_min_ms=11_000)


@simulated
async def test_more_keys_than_fit_take_several_passes():
    keyed = await Keyed.start()
    for _ in range(2):
        keyed.put(*((b"%d" % n, b"value") for n in range(50)))
    passes = 0
    while keyed.log.manifest.compacted_offset < 100:
        await keyed.compact(AT_ONCE._replace(keys_max=10))
        passes += 1
    assert passes == 10
    assert [record.offset for record in await keyed.read_committed()] == list(range(50, 100))


def test_key_table_agrees_with_a_dictionary_until_it_is_full():
    random, table, model = Random(1), OffsetMap(300, b"salt"), {}
    for offset in range(3000):
        key = b"%d" % random.randrange(400)
        assert table.put(key, offset) == (key in model or len(model) < 300)
        if key in model or len(model) < 300:
            model[key] = offset
        assert table.get(key) == model.get(key, -1)


@simulated
async def test_full_disk_ends_a_pass_and_leaves_no_draft():
    keyed = await Keyed.start(policy=SMALL_SEGMENTS._replace(segment_bytes=1 << 20))
    keyed.put(*((b"%d" % (n % 99), bytes(1000)) for n in range(100)))
    await keyed.settle()
    keyed.log.roll()
    await keyed.rig.storage.checkpoint()
    disk = keyed.rig.disk
    disk.capacity = disk.used_bytes() + 10_000
    assert not await keyed.compact()
    assert not any("tmp" in name for name in disk.list_directory(keyed.log.directory))
    disk.capacity = None
    assert await keyed.compact()
    await keyed.verify()
    assert not keyed.rig.failures


@simulated
async def test_journal_is_not_replayed_into_a_compacted_segment():
    keyed = await Keyed.start()
    await keyed.rig.storage._checkpointer.tasks.close()  # As if it were slow.
    for value in (b"1", b"2", b"3"):
        keyed.put((b"a", value * 100))
    await keyed.compact()
    after = keyed.on(await keyed.rig.power_cut(check=False))
    assert await after.values() == [(b"a", b"3" * 100)]


@pytest.mark.parametrize("pairs", [[(b"a", None)], [(b"a", None), (b"b", b"1")]])
@simulated
async def test_log_that_lost_its_checkpoint_still_knows_that_it_has_purged(pairs):
    """Or a replica that has the value and missed the tombstone would not be sent to copy afresh."""
    keyed = await Keyed.start()
    keyed.put((b"a", b"1"))
    keyed.put(*pairs)
    for _ in range(2):
        await keyed.compact()
    committed = keyed.log.log_end_offset
    keyed.put((b"c", b"1"))
    assert keyed.log.purged_offset == 2
    await keyed.rig.storage.close()
    disk = keyed.rig.disk.after_power_loss()
    disk.remove(f"{DATA_DIR}/checkpoint")
    repair(disk, inspection.Target(DATA_DIR), 0)
    after = keyed.on(await keyed.rig.restart(disk, check=False))
    assert 2 <= after.log.purged_offset <= committed


@pytest.mark.interpreted
def test_pass_leaves_its_draft_to_a_deletion_that_is_under_way(tmp_path, monkeypatch):
    """On real threads, since the fake ones run each job in one piece."""
    environment, has_listed, has_ended = system_environment(), threading.Event(), threading.Event()
    list_directory = environment.disk.list_directory

    async def play():
        rig = Rig()
        rig.clock, rig.policy = environment.clock, SMALL_SEGMENTS._replace(segment_bytes=8 << 20)
        options = StorageOptions(str(tmp_path), 1, JOURNAL_BYTES)
        rig.storage = storage = await open_storage(environment, options, rig.failures.append)
        await rig.create("k")
        keyed, read, has_draft = Keyed(rig), storage.reader.read, asyncio.Event()
        for key in (b"a", b"b"):
            keyed.put((key, bytes(1 << 20)))

        async def read_slowly(log, span):
            if environment.disk.exists(f"{log.directory}/{DRAFT_FILE}"):
                has_draft.set()
                await asyncio.to_thread(has_listed.wait, 30)
            return await read(log, span)

        def list_slowly(_, path):
            names = list_directory(path)
            has_listed.set()
            has_ended.wait(30)
            return names

        monkeypatch.setattr(storage.reader, "read", read_slowly)
        compaction = asyncio.ensure_future(keyed.compact())
        compaction.add_done_callback(lambda _: has_ended.set())
        await has_draft.wait()
        monkeypatch.setattr(type(environment.disk), "list_directory", list_slowly)
        try:
            await storage.delete([keyed.log])
            assert not await compaction and not rig.failures
        finally:
            await storage.abandon()

    asyncio.run(asyncio.wait_for(play(), 60))
    assert not (tmp_path / "k-0").exists()
