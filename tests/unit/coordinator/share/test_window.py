"""The window of a share-partition: stories, and random runs against a model of single offsets."""

import math
from dataclasses import dataclass
from random import Random

import pytest

from floodmark.config.group import GroupSettings
from floodmark.coordinator.group.share.state import Cause, RecordState
from floodmark.coordinator.share.window import (
    BACKOFF_MAX_MS,
    Acknowledgement,
    AcknowledgeType,
    Window,
)
from floodmark.protocol.errors import ErrorCode, KafkaError

GAP, ACCEPT, RELEASE, REJECT, RENEW = AcknowledgeType
AVAILABLE, ACQUIRED, ARCHIVING = RecordState
LOCK_S = 30


def new_window(**settings):
    return Window(GroupSettings(**settings), 0, [], 0)


def acquire(window, member, now, count):
    """As a fetch does, from a log without an end."""
    acquired, offset = [], 0
    while count and (found := window.next_available(offset, now, in_company=bool(acquired))):
        first, offset = found[0], min(found[1], found[0] + count)
        count = 0 if window.acquire(first, offset, member, acquired) else count - (offset - first)
    return acquired


def counts(runs):
    return {offset: run.delivery_count for run in runs for offset in range(run.first, run.end)}


def take(window, member, now, count):
    acquired = acquire(window, member, now, count)
    window.hand_out(acquired, now)
    return counts(acquired)


def answer(window, member, first, end, kind, now=0):
    return window.acknowledge(member, [Acknowledgement(first, end, kind)], now)


def stored(window):
    return {
        offset: (batch.state, batch.delivery_count)
        for batch in window.to_batches()
        for offset in range(batch.first_offset, batch.last_offset + 1)
    }


def test_a_slow_record_holds_the_start_and_nobody_else():
    window = new_window(share_partition_max_record_locks=100)
    take(window, "slow", 0, 1)
    for _ in range(1000):
        taken = take(window, "quick", 0, 500)
        assert len(taken) == 99
        answer(window, "quick", min(taken), max(taken) + 1, ACCEPT)
    assert (window.start_offset, window.end_offset) == (0, 99_001)
    assert len(window.to_batches()) == 1


def test_the_back_off_doubles_up_to_its_bound_and_the_limit_ends_it():
    window, now, waits = new_window(share_delivery_count_limit=14), 0, []
    for count in range(1, 15):
        assert take(window, "m", now, 1) == {0: count}
        answer(window, "m", 0, 1, RELEASE, now)
        waits.append(window.next_due(now) - now)
        now += waits[-1]
    assert waits == [2**n for n in range(10)] + [BACKOFF_MAX_MS / 1000] * 3 + [math.inf]
    assert stored(window) == {0: (ARCHIVING, 14)}


@pytest.mark.parametrize("limit", [2, 3, 5, 10])
@pytest.mark.parametrize("poison", [0, 4, 9])
def test_a_record_that_kills_its_consumers_reaches_the_limit_alone_across_loads(limit, poison):
    settings = GroupSettings(share_delivery_count_limit=limit, share_redelivery_backoff_ms=0)
    window = Window(settings, 0, [], 0)
    taken = take(window, "m", 0, 10)
    while taken:
        if poison in taken:
            window = Window(settings, window.end_offset, window.to_batches(), 0)
        else:
            answer(window, "m", min(taken), max(taken) + 1, ACCEPT)
        waiting = sum(state == AVAILABLE for state, _ in stored(window).values())
        taken = take(window, "m", 0, waiting)
    assert stored(window) == {poison: (ARCHIVING, limit)}
    assert window.to_batches()[0].cause == Cause.UNANSWERED


def test_records_that_nobody_saw_keep_their_deliveries():
    window = new_window()
    for _ in range(10):
        acquired = acquire(window, "m", 0, 3)
        assert window.expire_locks(1000) == window.release_all("m", 0) == 0
        window.take_back(acquired, 0)
    assert take(window, "m", 0, 3) == {0: 1, 1: 1, 2: 1}


def test_an_acceptance_that_was_not_stored_gives_its_lock_back():
    window = new_window()
    take(window, "m", 0, 3)
    window.undo_acceptance(answer(window, "m", 0, 2, ACCEPT))
    answer(window, "m", 0, 1, ACCEPT)
    assert window.expire_locks(LOCK_S) == 2
    assert take(window, "other", LOCK_S + 1, 2) == {1: 2, 2: 2}


def test_a_gap_may_span_finished_offsets_but_drops_no_record():
    window = new_window()
    take(window, "m", 0, 3)
    answer(window, "m", 1, 2, ACCEPT)
    answer(window, "m", 0, 3, GAP)
    assert stored(window) == {0: (ARCHIVING, 1), 2: (ARCHIVING, 1)}


@dataclass
class Record:
    state: int
    count: int
    member: str = ""
    due: float = 0


class Model:
    """The same rules, for one offset at a time."""

    def __init__(self, limit):
        self.limit, self.records, self.end = limit, {}, 0

    def end_delivery(self, record, now, is_rejected=False):
        is_over = is_rejected or record.count >= self.limit
        record.state, record.due = (
            ARCHIVING if is_over else AVAILABLE,
            now + 2 ** (record.count - 1),
        )

    def end_deliveries(self, now, is_ended):
        for record in self.records.values():
            if record.state == ACQUIRED and is_ended(record):
                self.end_delivery(record, now)

    def note_taken(self, taken, member, now):
        for offset, count in taken.items():
            if offset >= self.end:
                assert offset == self.end
                self.records[offset], self.end = Record(AVAILABLE, 0), offset + 1
            record = self.records[offset]
            assert (record.state, record.count + 1) == (AVAILABLE, count)
            assert record.due <= now
            assert count < self.limit or len(taken) == 1
            self.records[offset] = Record(ACQUIRED, count, member, now + LOCK_S)

    def holds(self, member, offset):
        record = self.records.get(offset)
        return record is not None and (record.state, record.member) == (ACQUIRED, member)

    def answer(self, offset, kind, now):
        if kind == ACCEPT:
            del self.records[offset]
        elif kind == RENEW:
            self.records[offset].due = now + LOCK_S
        else:
            self.end_delivery(self.records[offset], now, kind == REJECT)


def answer_at_random(random, window, model, member, now):
    acknowledgements, first = [], random.choice([*model.records, model.end])
    for _ in range(random.randint(1, 3)):
        end = first + random.randint(1, 4)
        kind = random.choice([ACCEPT, ACCEPT, RELEASE, REJECT, RENEW])
        acknowledgements.append(Acknowledgement(first, end, kind))
        first = end + random.randint(0, 2)
    kinds = {o: kind for first, end, kind in acknowledgements for o in range(first, end)}
    if all(model.holds(member, offset) for offset in kinds):
        window.acknowledge(member, acknowledgements, now)
        for offset, kind in kinds.items():
            model.answer(offset, kind, now)
    else:
        with pytest.raises(KafkaError) as refusal:
            window.acknowledge(member, acknowledgements, now)
        assert refusal.value.code == ErrorCode.INVALID_RECORD_STATE


@pytest.mark.parametrize("seed", range(20))
def test_runs_behave_as_single_offsets_would(seed):
    random, now = Random(seed), 0
    limit = random.randint(2, 5)
    window = new_window(share_delivery_count_limit=limit, share_partition_max_record_locks=40)
    model = Model(limit)
    for _ in range(400):
        member, draw = random.choice("ab"), random.random()
        if draw < 0.25:
            model.note_taken(take(window, member, now, random.randint(1, 20)), member, now)
        elif draw < 0.75:
            answer_at_random(random, window, model, member, now)
        elif draw < 0.87:
            now += random.choice([1, 2, LOCK_S])
            window.expire_locks(now)
            model.end_deliveries(now, lambda record, now=now: record.due <= now)
        elif draw < 0.9:
            window.release_all(member, now)
            model.end_deliveries(now, lambda record, member=member: record.member == member)
        elif draw < 0.97:
            for batch in [batch for batch in window.to_batches() if batch.state == ARCHIVING]:
                window.finish_archiving(batch.first_offset, batch.last_offset + 1)
            model.records = {o: r for o, r in model.records.items() if r.state != ARCHIVING}
        else:
            end = window.start_offset + random.randint(1, 10)
            window.skip(window.start_offset, end)
            model.records = {
                o: r for o, r in model.records.items() if o >= end or r.state == ACQUIRED
            }
            model.end = max(model.end, end)
        assert stored(window) == {o: (r.state, r.count) for o, r in model.records.items()}
        assert window.unfinished == len(model.records) <= 40
        assert window.end_offset == model.end
    assert model.end > 40
