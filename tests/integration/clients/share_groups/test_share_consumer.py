"""confluent-kafka's ShareConsumer, with its default settings.

tests/conformance/clients/test_share_groups.py does more, with three clients and three brokers.
"""

import pytest

from tests.integration.clients.share_groups.jobs import LIBRDKAFKA, Event, Queue, faults_in
from tests.support.clients import create_topic, produce


@pytest.fixture
def queue(brisk_broker, topic_name, tmp_path):
    create_topic(brisk_broker.bootstrap, topic_name)
    with Queue(brisk_broker, topic_name, topic_name, tmp_path) as queue:
        yield queue


def test_jobs_from_before_the_first_consumer_come_once_and_not_to_the_next(brisk_broker, queue):
    produce(brisk_broker.bootstrap, queue.topic, [b"ok"] * 3, {"compression.type": "gzip"})
    first = queue.join(LIBRDKAFKA, "implicit")
    queue.finished(3)
    assert first.stop() == 0
    produce(brisk_broker.bootstrap, queue.topic, [b"ok"])
    queue.join(LIBRDKAFKA, "implicit")
    assert [(job.offset, job.count) for job in queue.finished(4)] == [(n, 1) for n in range(4)]


def test_a_released_job_comes_again_and_a_rejected_one_does_not(brisk_broker, queue):
    produce(brisk_broker.bootstrap, queue.topic, [b"ok", b"flaky", b"bad", b"ok"])
    queue.join(LIBRDKAFKA)
    outcomes = [(job.kind, job.count) for job in queue.finished(4)]
    assert outcomes == [("accepted", 1), ("accepted", 2), ("rejected", 1), ("accepted", 1)]


@pytest.mark.parametrize(("count", "fault"), [(1, "came 2 times"), (2, "came again")])
def test_the_journal_shows_a_job_that_comes_again_after_its_acceptance(count, fault):
    events = [Event("a", kind, 7, 1, "ok") for kind in ("got", "accepted")]
    assert not list(faults_in(events))
    (found,) = faults_in([*events, Event("b", "got", 7, count, "ok")])
    assert fault in found
