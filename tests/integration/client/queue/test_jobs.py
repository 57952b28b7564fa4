"""Workers share a queue job by job, keep their locks, and give no job up without a letter."""

import asyncio
import random
import threading
import time
from contextlib import closing

import pytest
from confluent_kafka import Producer

from floodmark.client import ConfigError, DoNotRetry, Retry
from floodmark.client.records.dead_letters import read_cause, read_origin
from floodmark.client.share import session
from floodmark.client.share.records import AcknowledgeType
from floodmark.protocol.messages.update_features import FeatureUpdateKey, UpdateFeaturesRequest
from tests.integration.client.queue_rig import QueueRig, take
from tests.support import clients, wait_until


def test_the_backlog_is_handled_once_and_aborted_jobs_are_not(rig):
    rig.create(2)
    producer = Producer(
        {"bootstrap.servers": rig.bootstrap, "transactional.id": rig.group, "log_level": 0}
        | {"compression.type": "zstd"}
    )
    producer.init_transactions()
    for first in (0, 100, 200):
        producer.begin_transaction()
        for number in range(first, first + 40):
            producer.produce(rig.topic, b"%d" % number, partition=number % 2, headers={"a": "b"})
        producer.flush()
        (producer.abort_transaction if first == 100 else producer.commit_transaction)()
    seen = []

    async def handle(message):
        await asyncio.sleep(0)
        seen.append((message.value, message.headers))

    running = rig.start(handle, decode=int, topics=[f"^{rig.topic}$"])
    wait_until(lambda: len(seen) >= 80)
    wait_until(lambda: len(running.worker.health().partitions) == 2 and running.worker.health())
    running.stop()
    assert sorted(seen) == [(n, [("a", b"b")]) for n in (*range(40), *range(200, 240))]
    assert running.metric("messages_total", outcome="handled") == 80
    assert running.metric("lost_locks_total") == 0


def test_each_worker_takes_only_the_jobs_that_it_can_start(rig):
    rig.create().send_numbers(range(20))
    started = []

    def handle(message):
        started.append(message.offset)
        rig.gate.wait()

    workers = [rig.start(handle, concurrency=2) for _ in range(4)]
    wait_until(lambda: len(started) == 8)
    assert [each.metric("buffered_messages") for each in workers] == [2] * 4
    if rig.kind == "floodmark":  # Kafka knows no lag before the first acknowledgement.
        wait_until(lambda: workers[0].metric("lag") == 20)
    rig.gate.set()
    rig.wait_until_finished()
    assert sorted(started) == list(range(20))


def test_a_slow_job_keeps_its_lock_and_holds_up_no_other(rig):
    rig.configure({"share.record.lock.duration.ms": 3000}).create().send_numbers(range(30))
    started = []

    def handle(message):
        started.append(message.offset)
        if message.offset == 0:
            rig.gate.wait()

    workers = [rig.start(handle, concurrency=2) for _ in range(2)]
    wait_until(lambda: len(started) == 30)
    time.sleep(4)  # Longer than a lock.
    assert sorted(started) == list(range(30))
    assert [each.metric("lost_locks_total") for each in workers] == [0, 0]
    rig.gate.set()
    rig.wait_until_finished()


def test_a_lost_lock_is_noticed_and_fails_no_other_acknowledgement(rig, monkeypatch):
    monkeypatch.setattr(session, "_RENEWED_AT", 100)
    rig.with_short_locks().create().send_numbers(range(1))
    frozen, other = rig.consumer(), rig.consumer()
    [stale] = take(frozen, 1)
    rig.configure({"share.record.lock.duration.ms": 30_000})
    [again] = take(other, 1)
    assert (again.offset, again.delivery_count) == (0, 2)
    other.acknowledge([again])
    rig.send_numbers(range(1))
    time.sleep(0.5)  # Its holder counts a lock's time from the moment that it hears of it.
    [fresh] = take(frozen, 1)
    frozen.acknowledge([stale, fresh])
    assert frozen.flush(30)
    assert (stale.is_lost, fresh.is_lost, frozen.lost_count) == (True, False, 1)
    rig.wait_until_finished()


def test_a_job_that_comes_back_to_its_running_handler_is_not_started_again(rig, monkeypatch):
    monkeypatch.setattr(session, "_RENEWED_AT", 100)
    rig.with_short_locks().create().send_numbers(range(1))
    consumer = rig.consumer()
    [record] = take(consumer, 1)
    rig.configure({"share.record.lock.duration.ms": 30_000})
    again = []
    wait_until(lambda: again.extend(consumer.poll(1, 0.1)) or record.delivery_count > 1)
    consumer.acknowledge([record])
    rig.wait_until_finished()
    assert (again, record.is_lost, consumer.lost_count) == ([], False, 1)


def test_a_stop_finishes_the_running_job_and_releases_one_that_hangs(rig):
    rig.create().send_numbers(range(3))
    started, stopping = [], threading.Event()

    def handle(message):
        started.append(message.offset)
        (rig.gate if message.offset else stopping).wait()

    running = rig.start(handle, concurrency=2, drain_timeout=2)
    wait_until(lambda: len(started) == 2)
    running.worker.stop()
    stopping.set()
    assert running.end() is None
    left = take(rig.consumer(), 2)
    assert sorted((each.offset, each.delivery_count) for each in left) == [(1, 2), (2, 1)]


@pytest.mark.parametrize("names_a_topic", [True, False])
def test_a_job_that_keeps_failing_gives_one_letter(rig, names_a_topic):
    rig.create().send_numbers(range(5))
    tries = []

    def handle(message):
        tries.append(message.offset)
        if message.offset == 2:
            raise ValueError("no account")

    options = {"dead_letters": rig.dlq} if names_a_topic else {}
    running = rig.start(handle, retry=Retry(attempts=12, backoff=0), **options)
    wait_until(lambda: running.metric("messages_total", outcome="dead_lettered") == 1)
    rig.wait_until_finished()
    assert sorted(tries) == [0, 1, *[2] * 12, 3, 4]
    [letter] = rig.letters() if names_a_topic else rig.default_letters()
    assert (letter.value(), read_origin(letter.headers())[:3]) == (b"2", (rig.topic, 0, 2))
    cause = read_cause(letter.headers())
    assert cause[:2] == ("builtins.ValueError", "no account") and "in handle" in cause.stack
    if names_a_topic:
        assert f"{rig.topic}.queue.dlq" not in rig.admin.list_topics(timeout=10).topics


@pytest.mark.floodmark_only
@pytest.mark.parametrize("copies", [True, False])
def test_an_exception_is_left_out_where_it_does_not_fit_or_its_record_may_not_go(rig, copies):
    rig.configure({"errors.deadletterqueue.copy.record.enable": str(copies).lower()})
    rig.create().send_numbers(range(1))
    settings = {"errors.deadletterqueue.group.enable": "true"}
    settings |= {"max.message.bytes": "1200"} if copies else {}
    clients.create_topic(rig.bootstrap, f"{rig.topic}.queue.dlq", 1, settings)

    def refuse(message):
        raise DoNotRetry(random.Random(1).randbytes(3000).hex())

    rig.start(refuse)
    rig.wait_until_finished()
    [letter] = rig.default_letters()
    assert read_cause(letter.headers()).exception == "floodmark.queue.Rejected"


def test_a_job_whose_letter_is_refused_waits_for_it(rig):
    rig.create().send([(None, bytes(range(256)) * 2)])
    clients.create_topic(rig.bootstrap, rig.dlq, 1, {"max.message.bytes": "100"})

    def refuse(message):
        raise DoNotRetry("bad")

    running = rig.start(refuse, dead_letters=rig.dlq)
    running.wait_for_problem("too large")
    assert (running.worker.health().state, running.metric("buffered_messages")) == ("running", 1)
    clients.delete_topic(rig.bootstrap, rig.dlq)
    rig.wait_until_finished()
    assert len(rig.letters()) == 1


def test_a_job_with_no_delivery_to_spare_gets_its_letter_untried(rig):
    rig.configure({"share.delivery.count.limit": 4}).create().send_numbers(range(1))
    consumer = rig.consumer()
    for _ in range(3 if rig.kind == "floodmark" else 2):
        consumer.acknowledge(take(consumer, 1), AcknowledgeType.RELEASE)
    assert consumer.flush(30)
    tries = []
    rig.start(tries.append, dead_letters=rig.dlq)
    rig.wait_until_finished()
    [letter] = rig.letters()
    assert tries == [] and "its worker died" in read_cause(letter.headers()).message


def test_an_outage_opens_the_breaker_and_uses_up_no_delivery(rig):
    rig.create().send_numbers(range(12))
    done = []

    def handle(message):
        if not rig.gate.is_set():
            raise ConnectionError("the database is away")
        done.append(message.offset)

    running = rig.start(handle, dead_letters=rig.dlq, breaker=2, concurrency=1)
    running.wait_for_problem("Paused")
    rig.gate.set()
    rig.wait_until_finished()
    assert (len(done), len(set(done)), len(rig.letters())) == (10, 10, 2)


def test_start_at_end_skips_the_backlog_and_no_job_of_a_later_topic(rig):
    rig.create().send_numbers(range(1))
    seen, first, later = [], rig.topic, f"{rig.topic}-later"
    running = rig.start(
        lambda job: seen.append((job.topic, job.offset)), start_at="end", topics=[first, later]
    )
    running.wait_for_partitions(1)
    rig.send_numbers(range(1))
    wait_until(lambda: seen)
    running.stop()
    rig.topic = later
    rig.create().send_numbers(range(1))
    rig.start(lambda job: seen.append((job.topic, job.offset)), topics=[first, later])
    wait_until(lambda: len(seen) == 2)
    assert seen == [(first, 1), (later, 0)]


@pytest.mark.parametrize(
    "setting",
    [{"share.isolation.level": "read_uncommitted"}, {"share.renew.acknowledge.enable": "false"}],
)
def test_a_group_that_was_made_unsafe_is_refused_with_the_remedy(rig, setting):
    error = rig.configure(setting).start(print).end()
    assert isinstance(error, ConfigError)
    assert f"groups alter {rig.group} --set {next(iter(setting))}=" in str(error)


def test_the_name_of_a_consumer_group_is_refused(rig):
    rig.create().send_numbers(range(1))
    with closing(clients.group_consumer(rig.bootstrap, rig.group)) as member:
        member.subscribe([rig.topic])
        clients.take(member, 1)
        assert "another kind of group" in str(rig.start(print).end())


@pytest.mark.floodmark_only
def test_jobs_that_run_through_a_restart_finish_once_and_queues_that_are_off_are_named(
    start_broker, topic_name
):
    broker, started = start_broker({"offsets.topic.num.partitions": 1}), []
    with closing(QueueRig(broker.bootstrap, topic_name, broker.kind)) as rig:
        rig.create().send_numbers(range(2))
        running = rig.start(lambda job: (started.append(job.offset), rig.gate.wait()))
        wait_until(lambda: len(started) == 2)
        broker.kill()
        wait_until(lambda: running.metric("lost_locks_total") == 2)
        rig.restart(broker)
        rig.send_numbers(range(1))
        wait_until(lambda: len(started) == 3)
        rig.gate.set()
        rig.wait_until_finished()
        assert sorted(started) == [0, 1, 2]

        running.stop()
        with broker.connect() as wire:
            off = FeatureUpdateKey("share.version", max_version_level=0, upgrade_type=2)
            assert not wire.call(UpdateFeaturesRequest(feature_updates=[off]), 1).error_code
        assert "share.version" in str(rig.start(print).end())
