"""Each family of storage's invariants fires when its rule is broken."""

import asyncio

import pytest

from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import TRANSACTIONAL
from floodmark.protocol.records.markers import Marker, build_marker
from floodmark.storage.log.journal_entry import EntryKind
from floodmark.storage.log.log import LoadedLog
from tests.unit.storage.rig import simulated, started

TRANSACTION = {"attributes": TRANSACTIONAL, "producer_id": 7, "producer_epoch": 0}


async def with_two_batches():
    rig = await started("a")
    for _ in range(2):
        await rig.write("a", new_epoch=True)
    return rig, rig.logs["a"]


def append(log, *written):
    log.append(b"".join(batch.data for batch in written), [batch.header for batch in written], 1)


def append_beyond_the_end(rig, log):
    append(log, rig.batch(7, epoch=2))


def skip_an_offset_within_an_append(rig, log):
    append(log, rig.batch(6, epoch=2), rig.batch(10, epoch=2))


def append_in_an_older_epoch(rig, log):
    append(log, rig.batch(6, epoch=1))


def append_while_frozen(rig, log):
    log.freeze()
    rig.append("a")


def move_the_high_watermark_beyond_the_end(rig, log):
    log.high_watermark = 7
    rig.append("a")


def move_the_high_watermark_back(rig, log):
    log.high_watermark = 6
    log.high_watermark = log.last_stable_offset - 1
    return log.last_stable_offset


def reload_without_freezing(rig, log):
    log.load(LoadedLog.empty(log.directory, 0))


def keep_a_truncated_transaction(rig, log):
    log.producers.open[7] = 100
    rig.append("a", **TRANSACTION)


def abort_a_truncated_transaction(rig, log):
    log.producers.open[7] = 100
    marker = build_marker(Marker(7, 0, False, 0), 1)
    log.append(marker, [batches.place(marker, 6, 2)], 1)


def free_unsynced_rounds(rig, log):
    journal = rig.storage._flusher.journal
    journal.release(journal.mark._replace(position=journal.mark.position + 1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (append_beyond_the_end, "does not begin at the log's end"),
        (skip_an_offset_within_an_append, "does not follow the one before"),
        (append_in_an_older_epoch, "leader epoch 1 follows 2"),
        (append_while_frozen, "frozen"),
        (move_the_high_watermark_beyond_the_end, "high watermark is outside the log"),
        (move_the_high_watermark_back, "last stable offset moved back"),
        (reload_without_freezing, "in use was reloaded"),
        (keep_a_truncated_transaction, "begins beyond the log's end"),
        (abort_a_truncated_transaction, "ends before it begins"),
        (free_unsynced_rounds, "not synced"),
    ],
)
@simulated
async def test_mistake_is_caught(mistake, message):
    rig, log = await with_two_batches()
    with pytest.raises(AssertionError, match=message):
        mistake(rig, log)


@simulated
async def test_round_that_does_not_follow_the_last_stops_the_storage_unacknowledged():
    rig, log = await with_two_batches()
    rig.storage._flusher.journal._written_to += 4096
    await rig.write("a")
    assert "out of order" in str(*rig.failures) and log.stored_end_offset == 6


@simulated
async def test_invariant_that_fails_after_a_round_stops_the_storage_before_any_acknowledgement():
    rig, log = await with_two_batches()
    announced = []
    log.on_stored = lambda: announced.append(log.manifest.durable_offset)
    log.journal(EntryKind.SYNCED, 9)
    await asyncio.sleep(1)
    (failure,) = rig.failures
    assert "durable beyond what it has written" in str(failure) and not announced


@simulated
async def test_invariant_that_fails_on_a_thread_stops_the_storage(monkeypatch):
    def fail(*_):
        raise AssertionError("on a thread")

    rig, _ = await with_two_batches()
    monkeypatch.setattr("floodmark.storage.journal.log_sync.LogSync.run", fail)
    with pytest.raises(AssertionError, match="on a thread"):
        await rig.storage.checkpoint()
    assert [str(failure) for failure in rig.failures] == ["on a thread"]
