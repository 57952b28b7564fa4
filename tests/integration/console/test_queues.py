"""What the pages and the metrics say of queues."""

import sys
import time
from contextlib import closing
from urllib.parse import quote

import pytest

from floodmark.admin import groups
from floodmark.admin.dead_letters.letters import Filters, Selection
from floodmark.admin.dead_letters.replay import Replay
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.positions import Position
from floodmark.client.share.consumer import ShareConsumer
from floodmark.client.share.records import AcknowledgeType
from tests.conftest import BRISK_GROUPS, SMALL_JOURNAL
from tests.integration.console.browsing import get, until_it_says
from tests.integration.console.metrics_samples import scrape
from tests.support import FloodmarkProcess, wait_until
from tests.support.clients import begin_transaction, create_topic, produce

pytestmark = pytest.mark.floodmark_only

HOUR_MS = 3_600_000
IMPATIENTLY = """
from floodmark.admin import queue_health
from floodmark.console import history
history._INTERVAL_MIN_S = queue_health.STALLED_S = queue_health.LETTERS_STUCK_S = 0.3
import floodmark.__main__
"""


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    options = {"http": True, "program": (sys.executable, "-c", IMPATIENTLY)}
    directory = tmp_path_factory.mktemp("broker")
    with FloodmarkProcess(directory, BRISK_GROUPS | SMALL_JOURNAL, **options) as process:
        yield process


@pytest.fixture
def topic(broker, topic_name):
    """Five jobs in one compressed batch: the first is five hours old, and the last one hour."""
    create_topic(broker.bootstrap, topic_name)
    now_ms = time.time_ns() // 1_000_000
    jobs = [{"value": b"x" * 100, "timestamp": now_ms - (5 - n) * HOUR_MS} for n in range(5)]
    produce(broker.bootstrap, topic_name, jobs, {"compression.type": "zstd"})
    return topic_name


def member_of(broker, queue, topic):
    consumer = ShareConsumer({"bootstrap.servers": broker.bootstrap}, queue, [topic])
    consumer.join()
    return closing(consumer)


def place(broker, queue, topic, position):
    connection = Connection(broker.bootstrap, {}, print)
    plan = groups.plan_reset(connection, queue, position, [topic], is_queue=True)
    groups.apply_reset(connection, plan)


def replay(broker, selection):
    with closing(Replay(Connection(broker.bootstrap, {}, print), selection)) as run:
        run.begin(lambda: False)
        list(run.send(None, lambda: False))
        run.save()
    return run.sent.total()


def test_a_queue_shows_its_jobs_and_the_one_that_stalls_it(broker, topic):
    queue = "<b>mail"
    path = f"/group?name={quote(queue)}"
    with member_of(broker, queue, topic) as member:
        done, _held, released, rejected = wait_until(lambda: member.poll(4, 1))
        member.acknowledge([done])
        member.acknowledge([released], AcknowledgeType.RELEASE)
        member.acknowledge([rejected], AcknowledgeType.REJECT)
        until_it_says(broker, path, f"{topic}.queue.dlq 1")
        until_it_says(broker, path, "Archiving 0")
        page = until_it_says(broker, path, "Oldest job stalled")
        assert queue in page.text and queue not in page.body
        for words in "Waiting 2", "In flight 1", "Redelivered 1", "Oldest job 4 h":
            assert words in page.text
        until_it_says(broker, "/groups", f"{queue} Oldest job stalled queue {topic} 1 in flight 3")
        until_it_says(broker, f"/topics/{topic}", f"{queue} Oldest job stalled 2 1 1 0 4 h")
        until_it_says(broker, "/", f"{queue} Oldest job stalled")
        until_it_says(broker, "/", f"{topic}.queue.dlq 1 letter waits")
        letters = get(broker, f"/topics/{topic}.queue.dlq/messages").text
        assert "Dead letter" in letters and "Deliveries 1" in letters

        samples = scrape(broker.http_address)
        names = "group_lag", "queue_waiting", "queue_in_flight", "queue_redelivered"
        assert [samples(f"{n}_records", group=queue, topic=topic) for n in names] == [3, 2, 1, 1]
        assert samples("queue_oldest_age_seconds", group=queue) // 3600 == 4
        assert samples("queue_members", group=queue) == 1
        for event in "accepted", "released", "rejected", "dead_lettered":
            assert samples("queue_records_total", event=event) >= 1
        assert samples("queue_records_total", event="deleted") == 0

    place(broker, "reader", f"{topic}.queue.dlq", Position("end"))
    wait_until(lambda: f"{topic}.queue.dlq 1 letter" not in get(broker, "/").text)


def test_letters_that_cannot_be_written_are_the_worst_trouble(broker, topic):
    settings = {"errors.deadletterqueue.topic.name": "absent"}
    groups.alter_settings(Connection(broker.bootstrap, {}, print), "unlucky", settings)
    with member_of(broker, "unlucky", topic) as member:
        member.acknowledge(wait_until(lambda: member.poll(2, 1)), AcknowledgeType.REJECT)
        until_it_says(broker, "/", "unlucky Letters cannot be written")
        assert scrape(broker.http_address)("queue_archiving_records", group="unlucky") == 2


def test_jobs_behind_an_open_transaction_still_wait(broker, topic):
    producer = begin_transaction(broker.bootstrap, topic, b"open")
    produce(broker.bootstrap, topic, [b"behind"])
    place(broker, "held", topic, Position("offset", 5))
    samples = scrape(broker.http_address)
    assert samples("queue_waiting_records", group="held") == 2
    assert samples("queue_oldest_age_seconds", group="held") > 0
    producer.abort_transaction(30)


def test_a_replay_with_a_filter_hides_no_letters(broker, topic):
    letters = f"{topic}.queue.dlq"
    with member_of(broker, "picky", topic) as member:
        member.acknowledge(wait_until(lambda: member.poll(1, 1)), AcknowledgeType.REJECT)
        until_it_says(broker, "/", f"{letters} 1 letter waits")
        assert replay(broker, Selection(letters, Filters(group="other"))) == 0
        member.acknowledge(wait_until(lambda: member.poll(1, 1)), AcknowledgeType.REJECT)
        until_it_says(broker, "/", f"{letters} 2 letters wait")
    assert replay(broker, Selection(letters)) == 2
    wait_until(lambda: "letters wait" not in get(broker, f"/topics/{letters}").text)


def test_markers_and_aborted_records_are_no_jobs(broker, topic):
    begin_transaction(broker.bootstrap, topic, b"aborted").abort_transaction(30)
    place(broker, "behind", topic, Position("offset", 4))
    place(broker, "finished", topic, Position("offset", 5))
    until_it_says(broker, "/", "behind Jobs and no members")
    assert "finished No members" in get(broker, "/groups").text
    samples = scrape(broker.http_address)
    assert samples("queue_oldest_age_seconds", group="behind") // 3600 == 1
    for name in "queue_waiting_records", "queue_oldest_age_seconds":
        assert samples(name, group="finished") == 0
