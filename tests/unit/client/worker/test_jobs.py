"""A queue's worker takes what it can start, and a job that kills it harms no other."""

import random

import pytest

from floodmark.client import ConfigError, Worker
from floodmark.client.share.policy import Policy
from floodmark.client.share.records import AcknowledgeType, ShareRecord
from floodmark.client.worker.queue.jobs import ALONE_S, RETRYING_MAX, Deliveries, Jobs


def worker(**options):
    return Worker("127.0.0.1:1", group="g", topics=["t"], handler=print, queue=True, **options)


OPTIONS = worker(concurrency=16)._options


def holding(counts, limit=5):
    """`counts` are the delivery counts, by offset."""
    jobs = Jobs(OPTIONS)
    jobs.deliveries = Deliveries.under(Policy(limit, keeps_letters=False), True)
    at = jobs.open("t", 0)
    jobs.receive([(at, ShareRecord(None, offset, None, 1, n)) for offset, n in counts.items()])
    return jobs


def work_until_death(counts, limit, killers):
    """Returns the jobs that were done, and those that got letters."""
    jobs, done, letters = holding(counts, limit), set(), set()
    while jobs.records:
        for task in jobs.admit(0):
            letters.add(task.offset)
            jobs.finish(task)
        running = list(iter(lambda: jobs.take(0), None))
        if killers & {task.offset for task in running}:
            break
        for task in running:
            done.add(task.offset)
            jobs.finish(task)
    return done, letters


def outcome(limit, killers):
    """Against a broker that delivers all that is left each time, and drops it at the limit."""
    left, letters = set(range(16)), set()
    for count in range(1, limit):
        done, written = work_until_death(dict.fromkeys(left, count), limit, killers)
        left, letters = left - done - written, letters | written
    return left, letters


@pytest.mark.parametrize("limit", [5, 6, 7, 10, 25])
def test_a_killer_alone_gets_a_letter_and_nothing_reaches_the_last_delivery(limit):
    for killer in range(16):
        assert outcome(limit, {killer}) == (set(), {killer})


@pytest.mark.parametrize("seed", range(10))
def test_no_job_is_dropped_however_many_kill(seed):
    choose = random.Random(seed)
    killers = set(choose.sample(range(16), choose.randint(1, 5)))
    left, letters = outcome(choose.randint(4, 10), killers)
    assert not left and killers <= letters


def test_a_limit_that_leaves_no_delivery_to_spare_is_refused():
    with pytest.raises(ConfigError, match="after 3 deliveries"):
        holding({}, limit=3)


def test_no_job_is_taken_beside_a_suspect_unless_it_runs_for_long():
    jobs = holding({0: 3})
    jobs.admit(0)
    assert jobs.take(0)
    assert (jobs.room(1), jobs.room(ALONE_S)) == (0, 15)


def test_jobs_that_wait_for_a_retry_make_room_up_to_a_bound_and_in_an_outage_none():
    def room(count, outages):
        jobs = holding(dict.fromkeys(range(count), 1))
        while task := jobs.take(0):
            task.outages = outages
            jobs.defer(task, 5)
        return jobs.room(0)

    assert (room(10, 0), room(RETRYING_MAX + 15, 0), room(10, 1)) == (16, 1, 6)


def test_a_job_whose_lock_is_lost_is_not_tried_again():
    jobs = holding({0: 1, 1: 1})
    waiting, running = jobs.take(0), jobs.take(0)
    jobs.defer(waiting, 5)
    for record in jobs.records.values():
        record.is_lost = True
    jobs.drop_abandoned()
    jobs.tick(9)
    assert (list(jobs.records), jobs.take(9)) == ([running], None)
    assert list(jobs.ended) == [AcknowledgeType.RELEASE]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"order": "key"}, "no order"),
        ({"order": "partition"}, "no order"),
        ({"park": True, "dead_letters": "d"}, "Drop park"),
        ({"on_revoke": print}, "Drop on_revoke"),
        ({"assignor": "range"}, "Drop assignor"),
        ({"start_at": 0}, "groups reset"),
        ({"config": {"group.instance.id": "a"}}, "does not apply to a queue"),
        ({"config": {"topic.blacklist": "a"}}, "does not apply to a queue"),
        ({"config": {"auto.offset.reset": "error"}}, "earliest or latest"),
        ({"config": {"ssl.crl.location": "crl.pem"}}, "cannot use ssl.crl.location"),
        ({"config": {"ssl.curves.list": "P-256"}}, "cannot use ssl.curves.list"),
        ({"config": {"security.protocol": "sasl_ssl"}}, "need a sasl.mechanism"),
    ],
)
def test_what_a_queue_cannot_honour_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        worker(**options)
