"""The safety tests can fail: each of these bugs, planted in storage, is caught by one."""

import asyncio
import sys

import pytest

from floodmark.protocol.errors import KafkaError
from floodmark.runtime.disk import SyncError
from floodmark.storage.errors import DirectoryError
from floodmark.storage.journal.flusher import LogFlusher
from floodmark.storage.journal.journal import Journal
from floodmark.storage.journal.log_sync import LogSync
from floodmark.storage.log.journal_entry import EntryKind, JournalEntry
from tests.simulation.disk import FakeDisk, FakeFile
from tests.simulation.storage import crashes
from tests.simulation.storage import test_compaction as crashes_in_compaction
from tests.unit.storage.compaction import test_cleaner as compaction
from tests.unit.storage.journal import test_durability as rules
from tests.unit.storage.rig import LARGE, segment_path


def skipped(owner, call, caller):
    """Plants a bug: `call` does nothing when it is made from within that function."""

    def plant(monkeypatch):
        real = getattr(owner, call)

        def unless_called_there(*args):
            frame = sys._getframe()
            while frame := frame.f_back:
                if frame.f_code.co_qualname == caller:
                    return
            real(*args)

        monkeypatch.setattr(owner, call, unless_called_there)

    return plant


def unjournaled(*kinds):
    def plant(monkeypatch):
        real_init = LogFlusher.__init__

        def init(flusher, *args):
            real_init(flusher, *args)
            flusher.add = lambda entry: (
                flusher.catalog.apply(entry) if entry.kind in kinds else flusher.journal.add(entry)
            )

        monkeypatch.setattr(LogFlusher, "__init__", init)

    return plant


def stale_completion_counted(monkeypatch):
    real = LogSync.finish

    def finish(sync):
        real(sync)
        if sync.generation != sync.log.generation:
            entry = JournalEntry(EntryKind.SYNCED, sync.log.manifest.number, sync.end_offset)
            asyncio.get_running_loop().call_later(0.5, sync.log._flusher.add, entry)

    monkeypatch.setattr(LogSync, "finish", finish)


def sync_retried(monkeypatch):
    real = FakeFile.sync

    def sync(file):
        try:
            real(file)
        except SyncError:
            real(file)

    monkeypatch.setattr(FakeFile, "sync", sync)


def journal_freed_early(monkeypatch):
    real = Journal._write

    def write(journal):
        needed_from, journal._needed_from = journal._needed_from, journal._written_to
        written = real(journal)
        journal._needed_from = needed_from
        return written

    monkeypatch.setattr(Journal, "_write", write)


def power_cuts(script):
    return lambda: [crashes.cut_power_at_every_step(script, seed) for seed in range(1, 9)]


def restarts(script):
    return lambda: crashes.kill_then_cut_power_at_every_step(script, seed=2)


def failed_sync():
    rules.test_failed_sync_is_not_retried_and_its_pages_are_not_trusted(LARGE, segment_path("a"))


def random_runs():
    for seed in range(40):
        crashes.run_at_random(seed)


def swaps():
    for seed in range(4):
        crashes_in_compaction.test_crash_at_every_step_finishes_or_discards_the_swap(seed)


BUGS = {
    "journal not synced": (
        skipped(FakeFile, "sync", "Journal._write"),
        power_cuts(crashes.appending),
    ),
    "segment not synced": (skipped(FakeFile, "sync", "LogSync.run"), power_cuts(crashes.appending)),
    "directory not synced": (
        skipped(FakeDisk, "sync_directory", "LogSync.run"),
        power_cuts(crashes.appending),
    ),
    "no sync after recovery": (
        skipped(FakeFile, "sync", "LogLoader._truncate_and_sync"),
        restarts(crashes.appending),
    ),
    "page cache trusted after a failed sync": (
        skipped(FakeFile, "write", "LogLoader._scan"),
        failed_sync,
    ),
    "truncation not journaled": (
        unjournaled(EntryKind.TRUNCATE, EntryKind.TRUNCATED),
        power_cuts(crashes.truncating),
    ),
    "deletion not journaled": (
        unjournaled(EntryKind.DELETE, EntryKind.DELETED),
        power_cuts(crashes.deleting_and_closing),
    ),
    "stale completion counted": (
        stale_completion_counted,
        rules.test_sync_that_finishes_after_a_truncation_counts_for_nothing,
    ),
    "compacted segment not synced": (
        skipped(FakeFile, "sync", "Rewrite.flush.<locals>.write"),
        swaps,
    ),
    "swap's directory not synced": (skipped(FakeDisk, "sync_directory", "finish_swaps"), swaps),
    "journal replayed into a compacted segment": (
        unjournaled(EntryKind.COMPACTING),
        compaction.test_journal_is_not_replayed_into_a_compacted_segment,
    ),
    "sync retried": (sync_retried, random_runs),
    "journal overwritten before a checkpoint": (
        journal_freed_early,
        power_cuts(crashes.wrapping_the_journal),
    ),
}


@pytest.mark.interpreted
@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug_is_caught(bug, monkeypatch):
    plant, check = BUGS[bug]
    plant(monkeypatch)
    with pytest.raises((AssertionError, DirectoryError, KafkaError)):
        check()
