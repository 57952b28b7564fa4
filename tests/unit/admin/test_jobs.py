"""How a queue's jobs are counted, and when it counts as stuck."""

import random

import pytest

from floodmark.admin import jobs
from floodmark.admin.jobs import Head, Jobs
from floodmark.admin.lag import Deliveries, GroupOffsets, Lag, Logs, Queue, total
from floodmark.admin.queue_health import Trouble, standstill, troubles

AT = "mail", 0
NOW_MS = 10_000_000


def queue_at(start, *counts, **fields):
    return GroupOffsets({AT: start}, ["mail"], Queue({AT: Deliveries(*counts)}, 1, **fields))


def log_of(start, end):
    return Logs({"mail": 1}, {AT: start}, {AT: end})


def counted(queue, logs, timestamp=0):
    return jobs.jobs_in(queue, logs, AT, {jobs.head_of(queue, logs, AT): timestamp}, NOW_MS)


def test_each_unfinished_job_waits_is_in_flight_or_awaits_its_letter():
    found = counted(queue_at(10, 50, 7, 4, 2), log_of(0, 100), NOW_MS - 1500)
    assert found == Jobs(Lag(50), 41, 7, 4, 2, 1.5)


def test_what_kafka_does_not_tell_is_unknown_and_so_is_its_sum():
    found = counted(queue_at(10, 50, is_exact=False), log_of(0, 100), -1)
    assert found == Jobs(Lag(50))
    assert jobs.total([found, Jobs(Lag(1), 1, 0, 0, 0, 5.0)]) == Jobs(Lag(51))


@pytest.mark.parametrize(("skips_backlog", "waiting"), [(False, 70), (True, 0)])
def test_a_partition_with_no_state_counts_from_where_the_queue_will_start(skips_backlog, waiting):
    queue, logs = GroupOffsets({}, ["mail"], Queue({}, 1, skips_backlog)), log_of(30, 100)
    assert counted(queue, logs).waiting == waiting
    assert logs.by_topic(queue) == {"mail": Lag(waiting)}


@pytest.mark.parametrize(
    ("queue", "lag"),
    [
        (queue_at(10, 90, 0, 0, 0), Lag(70, 20)),
        (queue_at(10, 6, 1, 0, 0), Lag(5, 1)),  # One slow job, behind many that are finished.
        (queue_at(10, 0, is_exact=False), Lag(0)),  # Kafka's start offset trails.
        (queue_at(101, 0, 0, 0, 0), None),
        (queue_at(10), None),
    ],
)
def test_deleted_jobs_are_apart_and_never_overstated(queue, lag):
    assert log_of(30, 100).lag_in(queue, AT) == lag


def test_the_oldest_job_is_looked_for_where_the_log_begins():
    assert jobs.head_of(queue_at(10, 90, 0, 0, 0), log_of(30, 100), AT) == Head(AT, 30, True)


@pytest.mark.parametrize("seed", range(20))
def test_a_topics_lag_is_the_sum_of_its_partitions(seed):
    draw, partitions = random.Random(seed).randrange, [("mail", index) for index in range(6)]
    logs = Logs({"mail": 6}, {at: draw(50) for at in partitions}, dict.fromkeys(partitions, 100))
    starts = {at: draw(101) for at in partitions if draw(3)}
    deliveries = {at: Deliveries(draw(101 - start)) for at, start in starts.items()}
    queue = GroupOffsets(starts, ["mail"], Queue(deliveries, 0, skips_backlog=bool(draw(2))))
    assert logs.by_topic(queue)["mail"] == total(logs.lag_in(queue, at) for at in partitions)


@pytest.mark.parametrize(
    ("looks", "members", "expected"),
    [
        ([(0, 0), (0, 0), (0, 0)], 1, [Trouble.STALLED]),
        ([(0, 0), (1, 0), (2, 0)], 1, []),
        ([(0, 0), (0, 0), (0, 0)], 0, [Trouble.NO_MEMBERS]),
        ([(0, 0), (1, 1), (1, 3)], 1, [Trouble.UNWRITTEN_LETTERS]),
        ([(0, 1), (1, 1), (2, 1)], 1, []),
        ([(0, 0), (1, 3), (1, 1)], 1, []),
    ],
)
def test_only_a_queue_that_stands_still_is_stuck(looks, members, expected):
    """Each look is a start offset and the letters that are due, 400 s after the one before."""
    logs, still = log_of(0, 100), None
    for turn, (start, archiving) in enumerate(looks):
        queue = queue_at(start, 50, 0, 0, archiving)
        still = standstill(still, queue, logs, AT, 400.0 * turn)
    assert troubles(members, {AT: counted(queue, logs)}, {AT: still}, 800.0) == expected
