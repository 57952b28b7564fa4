"""Each rule about queues is right. Those whose harm only Kafka can do are in kafka_proofs.py."""

import time

import pytest
from confluent_kafka import OFFSET_END, AcknowledgeType, TopicPartition

from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.share_groups import alter_offsets
from floodmark.testing import Cluster
from tests.integration.audit.proving import Sender, client_rules, proves, stored
from tests.integration.audit.queue_proving import answer, live_rules, member, work
from tests.support import wait_until
from tests.support.clients import admin_client, end_offsets
from tests.unit.audit.running import audit

BRISK = {"group.share.heartbeat.interval.ms": 100, "group.share.assignment.interval.ms": 0}


@pytest.fixture(scope="module")
def queues():
    with Cluster(settings=BRISK) as cluster:
        yield cluster


@pytest.fixture
def queue(queues, topic_name):
    queues.create_topic(topic_name)
    return topic_name


def letters(cluster, topic):
    name = f"{topic}.queue.dlq"
    wait_until(lambda: name in admin_client(cluster.bootstrap_servers).list_topics().topics)
    wait_until(lambda: end_offsets(cluster.bootstrap_servers, name) == [1])
    return stored(cluster, name)


@proves("queue-offset-reset")
def test_a_queue_skips_the_jobs_that_wait_for_it(queues, queue, rule, flagged):
    queues.configure_group(queue, {"share.auto.offset.reset": "latest"} if flagged else {})
    sender = Sender(queues, queue)
    sender.send(b"paid")
    with member(queues.bootstrap_servers, queue) as consumer:
        first = wait_until(lambda: sender.send(b"later") or answer(consumer))[0]
    assert first == (b"later" if flagged else b"paid")
    lone_broker = {"single-replica", "offsets-topic", "transaction-topic"}
    assert live_rules(queues.bootstrap_servers, queue) - lone_broker == (
        {rule} if flagged else set()
    )


@proves("queue-read-uncommitted")
def test_an_aborted_job_is_delivered(queues, queue, rule, flagged):
    queues.configure_group(queue, {"share.isolation.level": "read_uncommitted"} if flagged else {})
    sender = Sender(queues, queue, {"transactional.id": queue})
    sender.producer.init_transactions(30)
    for value, end in (b"aborted", "abort_transaction"), (b"paid", "commit_transaction"):
        sender.producer.begin_transaction()
        sender.send(value)
        getattr(sender.producer, end)(30)
    with member(queues.bootstrap_servers, queue) as consumer:
        assert work(consumer)[0] == (b"aborted" if flagged else b"paid")
    assert (rule in live_rules(queues.bootstrap_servers, queue)) is flagged


@proves("bare-dead-letters")
def test_retention_takes_the_only_copy_of_a_rejected_job(queues, queue, rule, flagged):
    queues.configure_group(queue, {"errors.deadletterqueue.copy.record.enable": not flagged})
    Sender(queues, queue).send(b"paid")
    with member(queues.bootstrap_servers, queue) as consumer:
        work(consumer, AcknowledgeType.REJECT)
    kept, admin = letters(queues, queue), admin_client(queues.bootstrap_servers)
    (deletion,) = admin.delete_records([TopicPartition(queue, 0, OFFSET_END)]).values()
    assert deletion.result(30).low_watermark == 1
    assert (b"paid" not in kept) is flagged
    assert (rule in live_rules(queues.bootstrap_servers, queue)) is flagged


@proves("no-backoff")
def test_a_moments_outage_uses_up_a_good_jobs_deliveries(queues, queue, rule, flagged):
    queues.configure_group(queue, {"share.redelivery.backoff.ms": 0} if flagged else {})
    Sender(queues, queue).send(b"paid")
    with member(queues.bootstrap_servers, queue) as consumer:
        work(consumer, AcknowledgeType.RELEASE)
        # With the fix, the five deliveries take 15 s. Without it, they are over in a moment.
        outage_ends, failures = time.monotonic() + (10 if flagged else 0.5), 1
        while time.monotonic() < outage_ends and failures < 5:
            failures += len(answer(consumer, AcknowledgeType.RELEASE))
        assert (letters(queues, queue) if flagged else work(consumer)) == [b"paid"]
    assert (rule in live_rules(queues.bootstrap_servers, queue)) is flagged


@proves("implicit-acknowledgement")
def test_a_poll_accepts_a_job_that_a_pool_has_yet_to_do(queues, queue, rule, flagged):
    queues.configure_group(queue, {"share.redelivery.backoff.ms": 1})
    config = {"share.acknowledgement.mode": "implicit" if flagged else "explicit"}
    sender = Sender(queues, queue)
    sender.send(b"paid")
    with member(queues.bootstrap_servers, queue, config) as consumer:
        wait_until(lambda: len(consumer.poll(0.05)))  # It goes to a pool, which dies with it.
        if flagged:
            wait_until(lambda: sender.send(b"later") or len(consumer.poll(0.05)))
    with member(queues.bootstrap_servers, queue) as consumer:
        got = wait_until(lambda: (flagged and sender.send(b"later")) or answer(consumer))
    assert (b"paid" not in got) is flagged
    assert (rule in client_rules(consumer=[("librdkafka", config)])) is flagged


def test_a_named_topic_that_takes_no_letters_is_an_error(queues, queue):
    def finding():
        return audit("-b", queues.bootstrap_servers, "--topic", queue).all("blocked-dead-letters")

    queues.configure_group(queue, {"errors.deadletterqueue.topic.name": f"dlq.{queue}"})
    Sender(queues, queue).send(b"paid")
    with member(queues.bootstrap_servers, queue) as consumer:
        work(consumer)
    assert finding()[0]["fix"].startswith("Create topic dlq.")
    queues.create_topic(f"dlq.{queue}", settings={"errors.deadletterqueue.group.enable": True})
    assert finding() == []


@pytest.mark.parametrize(
    "settings", [{}, {"errors.deadletterqueue.group.enable": True, "cleanup.policy": "compact"}]
)
def test_a_default_topic_that_takes_no_letters_is_an_error(queues, queue, settings):
    alter_offsets(Connection(queues.bootstrap_servers, {}, print), queue, {(queue, 0): 0})
    assert "blocked-dead-letters" not in live_rules(queues.bootstrap_servers, queue)
    queues.create_topic(f"{queue}.queue.dlq", settings=settings)
    finding = audit("-b", queues.bootstrap_servers, "--topic", queue).one("blocked-dead-letters")
    assert finding["fix"].endswith("cleanup.policy=delete`." if settings else "enable=true`.")


def test_a_share_consumers_requests_can_be_refused_and_their_replies_lost(queues, queue):
    queues.configure_group(queue, {"share.redelivery.backoff.ms": 0})
    with member(queues.bootstrap_servers, queue) as consumer:
        queues.drop_next_reply("ShareFetch")
        Sender(queues, queue).send(b"paid")
        (job,) = wait_until(lambda: list(consumer.poll(0.05)))
        assert job.delivery_count() == 2
        queues.fail_next("ShareAcknowledge", "INVALID_RECORD_STATE")
        consumer.acknowledge(job)
        (failure,) = consumer.commit_sync(30).values()
        assert failure.args[0].name() == "INVALID_RECORD_STATE"
        with pytest.raises(RuntimeError, match="share group"):
            queues.force_rebalance(queue)
    with pytest.raises(ValueError, match=r"share\.isolation\.level"):
        queues.configure_group(queue, {"share.isolation.level": "some"})
