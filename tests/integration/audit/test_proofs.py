"""Each rule about a client is right: its harm happens with the setting, and not with the fix.

The proofs about brokers and topics are in cluster_proofs.py.
"""

import asyncio
import json
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import kafka
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.errors import MessageSizeTooLargeError
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from floodmark.audit.model import Risk
from floodmark.audit.rules import RULES
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.produce import ProduceRequest
from floodmark.testing import Cluster
from tests.integration.audit import cluster_proofs, kafka_proofs, test_queue_proofs
from tests.integration.audit.proving import (
    QUICK,
    Sender,
    allow,
    client_rules,
    proves,
    stored,
    unread,
)
from tests.integration.client.reading import read_topic
from tests.integration.clients import test_librdkafka as librdkafka
from tests.integration.clients.proxy import Proxy
from tests.support import wait_until
from tests.support.clients import (
    admin_client,
    committed_offsets,
    create_topic,
    end_offsets,
    group_consumer,
    produce,
    take,
)
from tests.unit.audit.running import audit


def test_every_rule_that_claims_a_harm_has_a_proof():
    others = (cluster_proofs, kafka_proofs, test_queue_proofs)
    tests = [*globals().values(), *(each for module in others for each in vars(module).values())]
    proven = {test.proven_rule for test in tests if callable(test) and hasattr(test, "proven_rule")}
    proven.add("created-topic")  # Its harms are those of single-replica, min-isr and the like.
    harms = (Risk.LOSS, Risk.DUPLICATE, Risk.REORDER)
    assert proven == {name for name, rule in RULES.items() if rule.risk in harms}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(settings={"group.min.session.timeout.ms": 500}) as cluster:
        yield cluster


@pytest.fixture
def topic(cluster, topic_name):
    cluster.create_topic(topic_name)
    return topic_name


def producer_breaks(rule, config):
    return rule in client_rules(producer=[("librdkafka", config)])


@proves("acks-zero")
def test_a_refused_message_counts_as_sent_without_acks(cluster, topic, rule, flagged):
    config = {"acks": 0 if flagged else "all"}
    sender = Sender(cluster, topic, config)
    cluster.fail_next("Produce", "NOT_ENOUGH_REPLICAS")
    sender.send(b"paid")
    # Once a later message is there, the first has had its turn.
    wait_until(lambda: sender.send(b"later") or b"later" in stored(cluster, topic))
    assert (b"paid" in sender.lost(cluster)) is flagged
    assert producer_breaks(rule, config) is flagged


@proves("no-retries")
def test_a_passing_fault_drops_a_message_without_retries(cluster, topic, rule, flagged):
    config = {"retries": 0} if flagged else {"enable.idempotence": True}
    cluster.fail_next("Produce", "NOT_ENOUGH_REPLICAS")
    Sender(cluster, topic, config).send(b"paid")
    assert stored(cluster, topic) == ([] if flagged else [b"paid"])
    assert producer_breaks(rule, config) is flagged


@proves("no-idempotence")
def test_a_lost_acknowledgement_doubles_a_message(cluster, topic, rule, flagged):
    config = {} if flagged else {"enable.idempotence": True}
    cluster.drop_next_ack(topic)
    Sender(cluster, topic, config).send(b"paid")
    assert stored(cluster, topic) == [b"paid"] * (2 if flagged else 1)
    assert producer_breaks(rule, config) is flagged


@pytest.mark.parametrize("is_idempotent", [False, True])
def test_librdkafka_sends_again_even_without_retries(broker, topic_name, is_idempotent):
    config = {"enable.idempotence": is_idempotent, "retries": int(is_idempotent)}
    create_topic(broker.bootstrap, topic_name, 2)

    def deposed_while_waiting(exchange):
        del proxy.answers[ProduceRequest]
        response = exchange.forward()
        response.responses[0].partition_responses[0].error_code = ErrorCode.NOT_LEADER_OR_FOLLOWER
        return response

    with closing(Proxy(broker)) as proxy:
        sender = librdkafka.Sender(proxy.bootstrap, topic_name, config)
        proxy.answers[ProduceRequest] = deposed_while_waiting
        sender.send(0, b"paid")
        sender.flush()
    copies = librdkafka.stored(broker.bootstrap, topic_name, 0).count(b"paid")
    assert copies == (1 if is_idempotent else 2)
    assert producer_breaks("no-idempotence", config) is not is_idempotent


@proves("resent-after-timeout")
def test_one_messages_time_out_writes_another_twice(broker, topic_name, rule, flagged):
    config = {"enable.idempotence": True, "message.timeout.ms": 8000 if flagged else 0}
    bootstrap, is_over = broker.bootstrap, threading.Event()
    create_topic(bootstrap, topic_name, 2)

    def answer(exchange):
        (header,) = librdkafka.batches_in(exchange.request).values()
        if header.producer_epoch > 0 or is_over.is_set():
            return exchange.forward()
        return librdkafka.unconfirmed(exchange)

    with closing(Proxy(broker)) as proxy:
        sender = librdkafka.Sender(proxy.bootstrap, topic_name, config)
        proxy.answers[ProduceRequest] = answer
        sender.send(0, b"older")
        time.sleep(config["message.timeout.ms"] / 1000 * 0.6)  # Their deadlines must be well apart.
        sender.send(1, b"younger")
        wait_until(lambda: end_offsets(bootstrap, topic_name, 2)[1] > 1)
        if not flagged:
            is_over.set()
        sender.flush()

    assert sender.errors[b"older"] == (KafkaError._MSG_TIMED_OUT if flagged else None)
    assert sender.errors[b"younger"] is None
    assert librdkafka.stored(bootstrap, topic_name, 1).count(b"younger") == (2 if flagged else 1)
    assert producer_breaks(rule, config) is flagged


@proves("unchecked-commit")
def test_half_a_transaction_commits_unless_its_sends_are_checked(
    cluster, topic_name, rule, flagged
):
    """No setting mends this, so the warning stands either way."""
    cluster.create_topic(topic_name, settings={"max.message.bytes": 1000})
    config = {"transactional_id": topic_name}

    async def transfer():
        servers = cluster.bootstrap_servers
        async with AIOKafkaProducer(bootstrap_servers=servers, **config) as producer:
            await producer.begin_transaction()
            await producer.send_and_wait(topic_name, b"debit")
            credit = await producer.send(topic_name, b"credit" * 1000)
            if not flagged:
                await asyncio.wait([credit])
            if credit.done() and credit.exception():
                await producer.abort_transaction()
            else:
                await producer.commit_transaction()
            assert isinstance(credit.exception(), MessageSizeTooLargeError)

    asyncio.run(transfer())
    wait_until(lambda: end_offsets(cluster.bootstrap_servers, topic_name) == [2], what="the marker")
    assert stored(cluster, topic_name) == ([b"debit"] if flagged else [])
    assert rule in client_rules(producer=[("aiokafka", config)])


def test_kafka_pythons_commit_outlasts_a_restart_of_its_coordinator(start_broker, caplog):
    broker, config = start_broker(), {"transactional_id": "till"}

    def new_producer():
        producer = kafka.KafkaProducer(bootstrap_servers=broker.bootstrap, **config)
        producer.init_transactions()
        producer.begin_transaction()
        producer.send("payments", b"paid").get(30)
        return producer

    with closing(new_producer()) as stuck:
        broker.kill()
        wait_until(lambda: caplog.text.count("Connection lost") >= 2, what="it to notice")
        committing = threading.Thread(target=stuck.commit_transaction, daemon=True)
        committing.start()
        wait_until(lambda: "trying to find a node" in caplog.text, what="its attempt")
        broker.start()
        create_topic(broker.bootstrap, "later")
        assert stuck.partitions_for("later")  # It is connected again.
        committing.join(2)
        assert committing.is_alive()
    with closing(new_producer()) as replacement:
        replacement.commit_transaction()
    assert "endless-commit" in client_rules(producer=[("kafka-python", config)])


@proves("requests-in-flight")
def test_a_retry_lands_behind_later_messages(cluster, topic, rule, flagged):
    config = {"enable.idempotence": not flagged, "batch.num.messages": 1}
    sender = Sender(cluster, topic, config)
    values = [b"%d" % number for number in range(5)]
    sender.send(values[0])
    cluster.fail_next("Produce", "NOT_ENOUGH_REPLICAS")
    cluster.pause(1)
    try:
        for value in values[1:]:
            sender.start(value)
        sender.producer.flush(0.3)
    finally:
        cluster.resume(1)
    sender.finish()
    found = stored(cluster, topic)
    assert sorted(found) == values
    assert (found != values) is flagged
    assert producer_breaks(rule, config) is flagged


KEYS = [b"order-%d" % number for number in range(50)]


def refunds_before_charges(cluster, topic):
    """As a group sees them when the consumer of partition 0 is ahead of that of partition 1."""
    messages = read_topic(cluster.bootstrap_servers, topic, partitions=2)
    first = {}
    for message in sorted(messages, key=lambda message: message.partition()):
        first.setdefault(message.key(), message.value())
    assert len(first) == len(KEYS)
    return b"refund" in first.values()


@proves("mixed-key-hashes")
def test_two_libraries_split_a_key(cluster, topic_name, rule, flagged):
    cluster.create_topic(topic_name, partitions=2)
    config = {} if flagged else {"partitioner": "murmur2_random"}
    charges = [{"key": key, "value": b"charge"} for key in KEYS]
    produce(cluster.bootstrap_servers, topic_name, charges, config)
    with closing(kafka.KafkaProducer(bootstrap_servers=cluster.bootstrap_servers)) as other:
        for receipt in [other.send(topic_name, b"refund", key) for key in KEYS]:
            receipt.get(30)
    assert refunds_before_charges(cluster, topic_name) is flagged
    found = client_rules(producer=[("librdkafka", config), ("kafka-python", {})])
    assert (rule in found) is flagged


@proves("keys-ignored")
def test_a_random_partitioner_splits_a_key(cluster, topic_name, rule, flagged):
    cluster.create_topic(topic_name, partitions=2)
    config = {"partitioner": "random"} if flagged else {}
    records = [{"key": key, "value": value} for value in (b"charge", b"refund") for key in KEYS]
    produce(cluster.bootstrap_servers, topic_name, records, config)
    assert refunds_before_charges(cluster, topic_name) is flagged
    assert producer_breaks(rule, config) is flagged


def is_skipped_after_a_crash(cluster, topic, library, style, config, expected):
    bootstrap = cluster.bootstrap_servers
    produce(bootstrap, topic, [b"paid"])
    program = Path(__file__).with_name("crashing_consumer.py")
    command = [sys.executable, program, library, style, bootstrap, topic, json.dumps(config)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"working\n"
            allow(lambda: committed_offsets(bootstrap, topic, topic) == [1], expected)
        finally:
            process.kill()
    return unread(cluster, topic) == []


@proves("commit-before-work")
@pytest.mark.parametrize(
    ("library", "fix"),
    [("librdkafka", "enable.auto.offset.store"), ("aiokafka", "enable.auto.commit")],
)
def test_a_crash_during_the_work_skips_the_record(cluster, topic, library, fix, rule, flagged):
    config = {} if flagged else {fix: False}
    assert is_skipped_after_a_crash(cluster, topic, library, "loop", config, flagged) is flagged
    assert (rule in client_rules(consumer=[(library, config)])) is flagged


@proves("auto-commit")
def test_a_crash_skips_work_that_was_handed_off(cluster, topic, rule, flagged):
    config = {"enable.auto.commit": flagged}
    skipped = is_skipped_after_a_crash(cluster, topic, "kafka-python", "pool", config, flagged)
    assert skipped is flagged
    assert (rule in client_rules(consumer=[("kafka-python", config)])) is flagged


def test_auto_commit_is_only_a_warning_since_a_plain_loop_is_safe(cluster, topic):
    assert not is_skipped_after_a_crash(cluster, topic, "kafka-python", "loop", {}, False)


@proves("offset-reset")
def test_a_new_group_skips_what_is_there(cluster, topic, rule, flagged):
    config = {"auto.offset.reset": "latest" if flagged else "earliest"}
    sender = Sender(cluster, topic)
    sender.send(b"paid")
    with closing(group_consumer(cluster.bootstrap_servers, topic, QUICK | config)) as consumer:
        consumer.subscribe([topic])
        first = wait_until(lambda: sender.send(b"later") or consumer.poll(0.05))
    assert first.value() == (b"later" if flagged else b"paid")
    assert (rule in client_rules(consumer=[("librdkafka", config)])) is flagged


@proves("read-uncommitted")
def test_an_aborted_attempt_is_read_beside_its_retry(cluster, topic, rule, flagged):
    config = {"isolation.level": "read_uncommitted" if flagged else "read_committed"}
    sender = Sender(cluster, topic, {"transactional.id": topic})
    sender.producer.init_transactions(30)
    for end in (sender.producer.abort_transaction, sender.producer.commit_transaction):
        sender.producer.begin_transaction()
        sender.send(b"paid")
        end(30)
    found = wait_until(lambda: stored(cluster, topic, config))
    assert found == [b"paid"] * (2 if flagged else 1)
    assert (rule in client_rules(consumer=[("librdkafka", config)])) is flagged


@proves("poll-interval")
def test_slow_work_is_done_again(cluster, topic, rule, flagged):
    config = {
        "max.poll.interval.ms": 1000 if flagged else 300_000,
        "session.timeout.ms": 1000 if flagged else 45_000,
        "heartbeat.interval.ms": 100,
        "enable.auto.commit": False,
    }
    produce(cluster.bootstrap_servers, topic, [b"paid"])
    with closing(group_consumer(cluster.bootstrap_servers, topic, QUICK | config)) as consumer:
        consumer.subscribe([topic])
        message = wait_until(lambda: (m := consumer.poll(0.05)) and not m.error() and m)
        work_ends = time.monotonic() + 1.5

        def is_put_out():
            admin = admin_client(cluster.bootstrap_servers)
            return not admin.describe_consumer_groups([topic])[topic].result(30).members

        wait_until(lambda: time.monotonic() > work_ends and (not flagged or is_put_out()))
        with suppress(KafkaException):
            consumer.commit(message, asynchronous=False)
    assert unread(cluster, topic) == ([b"paid"] if flagged else [])
    assert (rule in client_rules(consumer=[("librdkafka", config)])) is flagged


# No JVM runs in the proofs below: librdkafka takes the steps that the framework's setting asks for.


def channel_breaks(write, rule, role, setting):
    direction = "outgoing" if role == "producer" else "incoming"
    file = write("application.properties", f"mp.messaging.{direction}.orders.{setting}")
    return rule in audit(f"--{role}", file).errors


@contextmanager
def handling(cluster, topic):
    """Gives the way to acknowledge a message that has just been read."""
    produce(cluster.bootstrap_servers, topic, [b"order"])
    config = QUICK | {"enable.auto.commit": False}
    with closing(group_consumer(cluster.bootstrap_servers, topic, config)) as consumer:
        consumer.assign([TopicPartition(topic, 0)])
        (message,) = take(consumer, 1)
        yield lambda: consumer.commit(message, asynchronous=False)


@proves("unawaited-send")
def test_a_crash_loses_the_input_and_what_was_sent_for_it(cluster, topic, write, rule, flagged):
    sender = Sender(cluster, topic, {"linger.ms": 60_000})
    with handling(cluster, topic) as acknowledge:
        sender.start(b"invoice")
        if flagged or sender.acknowledged:
            acknowledge()
        sender.producer.purge()  # As a crash does.
    assert unread(cluster, topic) == ([] if flagged else [b"order"])
    setting = f"waitForWriteCompletion={not flagged}"
    assert channel_breaks(write, rule, "producer", setting) is flagged


@proves("skipped-failure")
def test_a_message_that_failed_never_comes_again(cluster, topic, write, rule, flagged):
    strategy = "ignore" if flagged else "fail"
    with suppress(ConnectionError), handling(cluster, topic) as acknowledge:
        with suppress(ConnectionError if strategy == "ignore" else ()):
            raise ConnectionError("The database is down.")
        acknowledge()
    assert unread(cluster, topic) == ([] if flagged else [b"order"])
    assert channel_breaks(write, rule, "consumer", f"failure-strategy={strategy}") is flagged


@proves("forgotten-offsets")
def test_a_restart_under_a_new_name_skips_what_came_meanwhile(cluster, topic, write, rule, flagged):
    with handling(cluster, topic) as acknowledge:
        acknowledge()
    sender = Sender(cluster, topic)
    sender.send(b"paid")
    group, config = topic + "-random" * flagged, QUICK | {"auto.offset.reset": "latest"}
    with closing(group_consumer(cluster.bootstrap_servers, group, config)) as consumer:
        consumer.assign([TopicPartition(topic, 0)])
        first = wait_until(lambda: sender.send(b"later") or consumer.poll(0.05))
    assert first.value() == (b"later" if flagged else b"paid")
    setting = "group.id=shop" + "-${quarkus.uuid}" * flagged
    assert channel_breaks(write, rule, "consumer", setting) is flagged
