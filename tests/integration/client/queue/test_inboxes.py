"""An inbox applies each of a queue's jobs once, in any order and on any worker."""

import sqlite3
import threading
from contextlib import closing

import pytest
from confluent_kafka import Producer

from floodmark.client import DoNotRetry, RedisInbox, Retry, SqlInbox
from floodmark.client.inbox.interface import Fenced, Finished, InboxMismatch, TopicIdChanged
from floodmark.client.share import session
from floodmark.client.worker.queue import polling
from tests.integration.client.bank import message, on_postgres, on_sqlite, pay, pay_async
from tests.support import wait_until


def join(inbox, start=0, topic_id="a"):
    finished = Finished(range(start), start, lambda offset: offset < start)
    return inbox.join("billing", "orders", 0, topic_id=topic_id, finished=lambda: finished)


def member(bank, start=0, **options):
    inbox = bank.open(**options)
    return inbox, join(inbox, start)


def test_workers_apply_jobs_in_any_order_and_none_twice(bank):
    (one, first), (two, second) = member(bank), member(bank)
    assert one.run(first, message(9), pay) and two.run(second, message(3), pay)
    one.advance(first, 3)
    assert not two.run(second, message(9), pay) and not one.run(first, message(3), pay)
    assert two.run(second, message(5), pay)
    assert bank.paid() == [3, 5, 9]


def test_rows_go_only_below_the_first_unfinished_job_and_no_straggler_is_applied(bank):
    (one, first), (late, second) = member(bank, keep=0), member(bank, keep=0)
    for offset in (0, 1, 3):
        one.run(first, message(offset), pay)
    one.advance(first, 2)
    assert bank.remembered() == [3]
    with pytest.raises(Fenced):
        late.run(second, message(1), pay)
    assert late.run(join(late, 2), message(2), pay)
    assert bank.paid() == [0, 1, 2, 3]
    with pytest.raises(InboxMismatch, match="back at offset 1"):
        join(late, 1)


@on_sqlite
def test_a_new_job_at_an_old_offset_is_applied_or_stops_the_worker(bank):
    inbox, claim = member(bank)
    assert inbox.run(claim, message(0, value=b"old", timestamp=1), pay)
    assert inbox.run(claim, message(0, value=b"new", timestamp=2), pay)
    by_place, claim = member(bank, key=lambda job: job.offset)
    assert by_place.run(claim, message(1, timestamp=1), pay)
    with pytest.raises(InboxMismatch, match="another record"):
        by_place.run(claim, message(1, timestamp=2), pay)
    with pytest.raises(TopicIdChanged):
        join(inbox, topic_id="b")


def test_a_database_that_lost_accepted_jobs_stops_every_worker_until_the_group_is_back(bank):
    (one, first), (two, second) = member(bank), member(bank)
    for offset in range(2):
        one.run(first, message(offset), pay)
    bank.execute("DELETE FROM floodmark_inbox_messages WHERE message_offset = 1")
    bank.execute("DELETE FROM payments WHERE amount = 1")
    with pytest.raises(Fenced):
        one.advance(first, 2)
    for inbox in (one, bank.open()):
        with pytest.raises(InboxMismatch, match="move 'billing' to offset 0"):
            join(inbox, 2)
    with pytest.raises(Fenced):
        two.run(second, message(2), pay)
    inbox, claim = member(bank)
    assert [inbox.run(claim, message(offset), pay) for offset in range(2)] == [False, True]
    join(bank.open(), 2)


@on_sqlite
def test_a_group_that_is_ahead_of_the_inbox_is_refused_until_the_inbox_is_reset(bank):
    for _ in range(2):  # The first refusal must leave nothing that lets the next worker in.
        with pytest.raises(InboxMismatch, match="knows nothing of"):
            member(bank, 4)
    SqlInbox(bank.url).reset("billing", "orders")
    for _ in range(2):
        member(bank, 4)
    with pytest.raises(InboxMismatch, match="knows nothing of"):
        member(bank, 5)


def test_a_worker_that_has_had_no_job_notices_a_restore(bank):
    idle, claim = member(bank)
    idle.advance(claim, 4)
    bank.execute("UPDATE floodmark_inbox_offsets SET watermark = 2 WHERE partition_index < 0")
    with pytest.raises(Fenced):
        idle.run(claim, message(4), pay)
    with pytest.raises(Fenced):
        idle.advance(claim, 5)
    with pytest.raises(InboxMismatch, match="lost jobs"):
        join(idle, 4)


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
        one.backup(other)


@on_sqlite
@pytest.mark.parametrize("is_held_back", [False, True])
def test_a_database_that_was_restored_while_no_worker_ran_stops_the_next(
    rig, bank, tmp_path, is_held_back
):
    """A job that keeps failing holds the group's start offset below all that was lost."""

    def handle(job, connection):
        if is_held_back and job.offset == 0:
            raise ValueError("not yet")
        pay(job, connection)

    rig.create().send_numbers(range(2))
    running = rig.start(handle, inbox=SqlInbox(bank.url), retry=Retry(backoff=60))
    wait_until(lambda: len(bank.paid()) == 2 - is_held_back)
    copy_database(bank.engine.url.database, tmp_path / "backup")
    rig.send_numbers(range(2))
    wait_until(lambda: len(bank.paid()) == 4 - is_held_back)
    running.stop()
    copy_database(tmp_path / "backup", bank.engine.url.database)
    assert "to offset 0" in str(rig.start(pay, inbox=SqlInbox(bank.url)).end())

    rig.consumer(joins=False).place({(rig.topic, 0): 0})
    rig.start(pay, inbox=SqlInbox(bank.url))
    wait_until(lambda: bank.paid() == [0, 1, 2, 3])


@on_sqlite
@pytest.mark.parametrize("last", [b"1", b"bad", b"held"], ids=["resend", "letter", "unfinished"])
def test_what_ends_without_a_row_is_not_taken_for_a_lost_job(rig, bank, monkeypatch, last):
    monkeypatch.setattr(polling, "_OFFSETS_INTERVAL_S", 600)  # As if each worker died early.
    rig.create()
    producer = Producer(
        {"bootstrap.servers": rig.bootstrap, "transactional.id": rig.group, "log_level": 0}
    )
    producer.init_transactions()
    for value in (b"1", last, b"aborted"):
        producer.begin_transaction()
        producer.produce(rig.topic, value)
        producer.flush()
        (producer.abort_transaction if value == b"aborted" else producer.commit_transaction)()

    async def handle(job, connection):
        if job.value != b"1":
            raise (DoNotRetry if job.value == b"bad" else ValueError)("no")

    def start(handler):
        inbox = SqlInbox(bank.url, key=lambda job: job.value)
        return rig.start(handler, inbox=inbox, retry=Retry(backoff=60), concurrency=1)

    running = start(handle)
    wait_until(lambda: running.metric("messages_total") + running.metric("retries_total") >= 2)
    running.stop()
    handled = threading.Event()
    running = start(lambda job, connection: handled.set())
    rig.send([(None, b"2")])
    wait_until(lambda: handled.is_set() or running.error)
    running.stop()


@on_sqlite
def test_a_queue_does_not_apply_again_what_a_group_of_its_name_has_finished(bank):
    inbox, claim = bank.owner(keep=0)
    inbox.run(claim, message(0), pay)
    inbox.advance(claim, 1)
    with pytest.raises(InboxMismatch, match="to offset 1"):
        member(bank)


@on_postgres
def test_a_job_whose_lock_is_lost_is_applied_once_and_the_table_empties(rig, bank, monkeypatch):
    monkeypatch.setattr(session, "_RENEWED_AT", 100)
    rig.with_short_locks().create().send_numbers(range(20))
    started = []

    def slowly(job, connection):
        pay(job, connection)
        started.append(job.offset)
        rig.gate.wait()

    frozen = rig.start(slowly, inbox=SqlInbox(bank.url, keep=0), concurrency=1)
    wait_until(lambda: started)
    rig.configure({"share.record.lock.duration.ms": 30_000})
    other = rig.start(pay_async, inbox=SqlInbox(bank.url, keep=0))
    wait_until(lambda: len(bank.paid()) == 19 and other.metric("running_handlers") == 1)
    rig.gate.set()
    wait_until(lambda: other.metric("messages_total", outcome="duplicate") == 1)
    wait_until(lambda: frozen.metric("lost_locks_total") == 1)
    assert bank.paid() == list(range(20))
    # Apache Kafka stores a group's start one acknowledgement late.
    wait_until(lambda: rig.send_numbers(range(1)) or min(bank.remembered(), default=20) >= 20)


def test_workers_share_a_redis_inbox_and_drop_resends(rig, redis_server):
    rig.create().send((None, b"%d" % (n // 2)) for n in range(40))
    seen = []

    def inbox():
        return RedisInbox(redis_server.url, key=lambda job: job.value)

    for _ in range(2):
        rig.start(lambda job: seen.append(int(job.value)), inbox=inbox(), concurrency=2)
    rig.wait_until_finished()
    assert sorted(seen) == list(range(20))
