"""With many logs, one sync of the filesystem stands for all of theirs, and promises as much."""

import asyncio
import collections
import copy
import os
import sys
from unittest import mock

import pytest

from floodmark.runtime.disk import SyncError, read_file
from floodmark.runtime.os_filesystem import is_trusted, open_filesystem
from floodmark.storage import layout
from floodmark.storage.journal import checkpoint
from floodmark.storage.journal.flusher import LogFlusher
from floodmark.storage.journal.rounds import JournalMark
from floodmark.storage.log.log import LogConfig
from floodmark.storage.log.summary import read_summary
from tests.unit.storage.rig import (
    DATA_DIR,
    LARGE,
    Rig,
    on_next,
    partition,
    segment_path,
    simulated,
    started,
    survivors,
)


@pytest.fixture
def many_logs(monkeypatch):
    monkeypatch.setattr(Rig, "many_logs", 1)


def count_syncs(disk):
    """Those of anything but the journal."""
    counts = collections.Counter()
    disk.step = lambda call, path: counts.update(
        [call] if call.startswith("sync") and not path.endswith("journal") else []
    )
    return counts


async def written_to(count):
    names = [f"t{number}" for number in range(count)]
    rig = await started(*names, journal_bytes=1 << 20)
    for name in names:
        rig.produce(name)
    await rig.stable()
    return rig


def hold_up_the_sync(monkeypatch, work):
    """The filesystem's next sync is reported only once `work` has run to its end."""
    real_run, pending = LogFlusher.run, []

    async def run(flusher, job):
        result = await real_run(flusher, job)
        if job.__name__ == "sync" and not pending:
            pending.append(asyncio.ensure_future(work()))
            await pending[0]
        return result

    monkeypatch.setattr(LogFlusher, "run", run)
    return pending


@simulated
async def test_checkpoint_holds_the_catalog_as_it_was_when_captured():
    rig = await written_to(70)
    catalog = rig.storage._flusher.catalog
    encoder = checkpoint.CatalogEncoder(catalog)
    catalog.before_change = encoder.note_change
    before = copy.deepcopy(catalog)
    captured = encoder.capture(JournalMark(1, 2, 3), clean=False)
    await rig.write("t68")
    await rig.write("t69", new_epoch=True)
    await rig.delete("t3")
    checkpoint.write(rig.disk, DATA_DIR, captured)
    stored, mark, is_clean = checkpoint.read(rig.disk, DATA_DIR)
    assert contents(stored) == contents(before) != contents(catalog)
    assert (stored.next_number, mark, is_clean) == (71, JournalMark(1, 2, 3), False)
    checkpoint.write(rig.disk, DATA_DIR, encoder.capture(mark, clean=False))
    assert contents(checkpoint.read(rig.disk, DATA_DIR).catalog) == contents(catalog)


def contents(catalog):
    return [manifest.to_json() for manifest in catalog.manifests.values()]


@simulated
async def test_checkpoint_encodes_only_the_neighbours_of_what_has_changed(monkeypatch):
    rig = await written_to(100)
    await rig.storage.checkpoint()
    await rig.storage.checkpoint()
    compress = mock.Mock(side_effect=checkpoint._compressed)
    monkeypatch.setattr(checkpoint, "_compressed", compress)
    await rig.write("t40")
    rig.storage.note_in_sync(list(rig.storage.logs.values())[99], 7, 0, 1)
    await rig.storage.flush()
    await rig.storage.checkpoint()
    assert sum(call.args[0].count("partition_id") for call in compress.call_args_list) == 32 + 4
    stored = checkpoint.read(rig.disk, DATA_DIR).catalog
    assert contents(stored) == contents(rig.storage._flusher.catalog)


@simulated
async def test_checkpoint_stores_a_high_watermark_that_moves_long_after_the_last_append():
    rig = await written_to(1)
    (log,) = rig.storage.logs.values()
    log.high_watermark = 0
    await rig.storage.checkpoint()
    await rig.storage.checkpoint()
    log.high_watermark = log.log_end_offset
    await rig.storage.checkpoint()
    (stored,) = checkpoint.read(rig.disk, DATA_DIR).catalog.manifests.values()
    assert stored.high_watermark == log.log_end_offset > 0


@simulated
async def test_log_can_be_identified_from_its_directory_after_a_checkpoint(many_logs):
    rig = await written_to(1)
    await rig.storage.checkpoint()
    for after in await survivors(rig):
        assert layout.identify(after.disk, DATA_DIR, "t0-0") == ("t0", partition("t0"))


@simulated
async def test_sync_covers_only_what_was_written_before_it_began(many_logs):
    rig = await started("a", policy=Rig().policy._replace(strict=False))
    await rig.write("a")
    on_next(rig.disk, "sync_filesystem", DATA_DIR, lambda: rig.append("a"))
    await rig.storage.checkpoint()
    await asyncio.sleep(1)
    assert (rig.logs["a"].durable_end_offset, rig.logs["a"].log_end_offset) == (3, 6)


@simulated
async def test_failed_sync_is_not_retried_and_does_not_free_the_journal(many_logs):
    rig = await written_to(2)
    counts = count_syncs(rig.disk)
    rig.disk.fails_sync = lambda path: path == DATA_DIR
    with pytest.raises(SyncError):
        await rig.storage.checkpoint()
    await rig.storage.close()
    assert counts == {"sync_filesystem": 1}
    assert await survivors(await rig.restart(rig.disk.after_process_death()))


@pytest.mark.interpreted
@pytest.mark.parametrize("is_cut_first", [False, True])
@simulated
async def test_log_that_is_cut_meanwhile_gains_nothing(many_logs, monkeypatch, is_cut_first):
    rig = await started("a", policy=Rig().policy._replace(strict=False))
    for _ in range(3):
        await rig.write("a")
    cuts = [asyncio.ensure_future(rig.truncate("a", 3))] if is_cut_first else []

    async def cut_and_write():
        await (cuts[0] if cuts else rig.truncate("a", 3))
        for _ in range(2):
            rig.append("a", 200)

    held = hold_up_the_sync(monkeypatch, cut_and_write)
    await rig.storage.checkpoint()
    await asyncio.sleep(1)
    assert held and rig.logs["a"].durable_end_offset == 3
    assert read_file(rig.disk, segment_path("a", 0, ".summary")) is None


@pytest.mark.interpreted
@simulated
async def test_large_append_and_deletion_do_not_wait_for_the_sync(many_logs, monkeypatch):
    rig = await written_to(2)

    async def work():
        await rig.write("t0", LARGE)
        await rig.delete("t1")

    held = hold_up_the_sync(monkeypatch, work)
    await rig.storage.checkpoint()
    assert held and not rig.failures and not rig.disk.exists(f"{DATA_DIR}/t1-0")
    assert await survivors(rig)


@pytest.mark.interpreted
@simulated
async def test_older_summary_does_not_replace_the_one_that_retention_keeps(many_logs, monkeypatch):
    rig = await written_to(1)

    async def work():
        await rig.write("t0")
        await rig.advance_log_start_offset("t0", 6)

    hold_up_the_sync(monkeypatch, work)
    await rig.storage.checkpoint()
    assert read_summary(rig.disk, segment_path("t0", 0, ".summary")).end_offset == 6


@pytest.mark.interpreted
@simulated
async def test_summaries_give_way_to_a_journal_that_fills_and_are_written_later(
    many_logs, monkeypatch
):
    rig = await written_to(40)
    await rig.write("t39")

    async def fill_the_journal():
        for _ in range(3):
            await rig.write("t0", 200_000)

    def summarized():
        return {name for name, log in rig.logs.items() if not log.lacks_summary}

    for log in rig.logs.values():
        log.configure(LogConfig())
    hold_up_the_sync(monkeypatch, fill_the_journal)
    await rig.storage.checkpoint()
    assert "t39" in summarized() and len(summarized()) < 20
    await rig.storage.checkpoint()
    assert len(summarized()) == 40


MOUNTS = """\
24 1 254:0 / / rw,relatime shared:1 - ext4 /dev/vda rw
25 24 254:16 / /mnt/my\\040disk rw - xfs /dev/vdb rw
26 24 0:41 / /mnt/remote rw - fuse.sshfs ext4 rw
"""


@pytest.mark.parametrize(
    ("release", "device", "expected"),
    [
        ("6.1.0-18-amd64", (254, 0), True),
        ("5.17.0", (254, 16), True),
        ("5.15.0-91-generic", (254, 0), False),
        ("6.1.0", (0, 41), False),
        ("6.1.0", (254, 1), False),
        ("unknown", (254, 0), False),
    ],
)
def test_only_a_filesystem_that_reports_failures_is_trusted(release, device, expected):
    assert is_trusted(release, MOUNTS, os.makedev(*device)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has syncfs")
def test_filesystem_is_not_synced_in_place_of_a_partition_on_another(tmp_path, monkeypatch):
    monkeypatch.setattr("floodmark.runtime.os_filesystem.is_trusted", lambda *_: True)
    (tmp_path / "a-0").mkdir()
    open_filesystem(str(tmp_path)).close()
    (tmp_path / "b-0").symlink_to("/proc")
    assert open_filesystem(str(tmp_path)) is None
