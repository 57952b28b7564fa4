"""The share consumers of Java, librdkafka and franz-go (KIP-932), with their default settings.

The brokers are Floodmark's, or with `--broker=kafka` Apache Kafka's. Groups run side by side, since
most of a test's time is spent waiting.
"""

import contextlib
import itertools
import shutil
from pathlib import Path

import pytest
from confluent_kafka import Producer

from floodmark.protocol.errors import ErrorCode
from tests.conformance.builds import go_program, java_program
from tests.conformance.clients.test_consumer_protocol import QUICK_KAFKA
from tests.conftest import BRISK_GROUPS, new_broker
from tests.integration.clients.share_groups.jobs import LIBRDKAFKA, Queue, write_rough_log
from tests.integration.cluster.conftest import QUICK_AND_SMALL
from tests.integration.cluster.traffic import IMPATIENT
from tests.integration.wire.share_consumer import ShareConsumer, partitions_in
from tests.support import wait_until
from tests.support.clients import TIMEOUT_S, create_topic, produce
from tests.support.clusters import FloodmarkCluster, KafkaCluster

pytestmark = pytest.mark.timeout(900)  # The first test builds the programs.

ACQUIRE_MODES = "batch_optimized", "record_limit"


@pytest.fixture(scope="module")
def programs():
    java = java_program(Path(__file__).parent / "java_share" / "JavaShare.java")
    return {"java": java, "librdkafka": LIBRDKAFKA, "franz-go": go_program("franz_share")}


@pytest.fixture(scope="module")
def server(broker_kind, tmp_path_factory):
    settings = BRISK_GROUPS | {"log.cleaner.backoff.ms": 100}
    with new_broker(broker_kind, tmp_path_factory.mktemp("broker"), settings) as process:
        yield process
    shutil.rmtree(process.data_dir)


@pytest.fixture
def new_queue(name, tmp_path):
    """Makes a group for the topic `name`."""
    with contextlib.ExitStack() as queues:
        yield lambda server, *words: queues.enter_context(
            Queue(server, "-".join((*words, name)), name, tmp_path)
        )


def test_each_committed_job_comes_once_past_gaps_markers_and_aborts(
    programs, server, name, new_queue
):
    jobs = write_rough_log(server.bootstrap, name)
    queues = []
    for client, mode in itertools.product(programs, ACQUIRE_MODES):
        if (client, mode) != ("librdkafka", "record_limit"):  # It has no such mode.
            queues.append(new_queue(server, client, mode))
            queues[-1].join(programs[client], "implicit", mode)
    for queue in queues:
        finished = queue.finished(len(jobs))
        assert [(job.offset, job.value) for job in finished] == jobs, queue.group
        assert {job.count for job in finished} == {1}, queue.group


def test_jobs_are_accepted_released_rejected_and_renewed(programs, server, name, new_queue):
    create_topic(server.bootstrap, name)
    produce(server.bootstrap, name, [b"ok", b"flaky", b"bad", b"ok"])
    queues = []
    for client, mode in itertools.product(("java", "franz-go"), ACQUIRE_MODES):
        queues.append(new_queue(server, client, mode))
        queues[-1].configure({"share.record.lock.duration.ms": 2000})
        queues[-1].join(programs[client], "explicit", mode)
    for queue in queues:
        queue.finished(4)
    produce(server.bootstrap, name, [b"slow"])
    for queue in queues:
        outcomes = [(job.kind, job.count) for job in queue.finished(5)]
        expected = [("accepted", 1), ("accepted", 2), ("rejected", 1), ("accepted", 1)]
        assert outcomes == [*expected, ("accepted", 1)], queue.group
        assert queue.events("renewed"), queue.group


@pytest.fixture(scope="module")
def cluster(broker_kind, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    if broker_kind == "kafka":
        states = {"share.coordinator.state.topic.replication.factor": 3}
        cluster = KafkaCluster(directory, QUICK_KAFKA | BRISK_GROUPS | states)
    else:
        cluster = FloodmarkCluster(directory, QUICK_AND_SMALL | BRISK_GROUPS)
    with cluster:
        yield cluster
    shutil.rmtree(directory)


def test_a_follower_names_the_leader(cluster, name):
    create_topic(cluster.bootstrap, name)
    leader = cluster.leader(name)
    follower = cluster.others(leader)[0]
    with ShareConsumer(follower.bootstrap, name, "member", name, b"") as member:
        member.topic_id = member.describe(name).topic_id
        response = member.exchange(member.share_fetch_request())
    (answer,) = partitions_in(response)
    assert answer.error_code == ErrorCode.NOT_LEADER_OR_FOLLOWER
    assert answer.current_leader.leader_id == leader.node_id
    endpoints = [(each.node_id, each.port) for each in response.node_endpoints]
    assert endpoints == [(leader.node_id, leader.port)]


def test_no_job_is_lost_or_comes_after_its_acceptance_while_brokers_are_killed(
    programs, cluster, name, new_queue
):
    create_topic(cluster.bootstrap, name)
    queues = [new_queue(cluster, client) for client in programs]
    for queue, program in zip(queues, programs.values(), strict=True):
        for _ in range(2):
            queue.join(program)
    reports = []
    config = {"bootstrap.servers": cluster.bootstrap, "enable.idempotence": True, **IMPATIENT}
    producer = Producer(config | {"on_delivery": lambda *report: reports.append(report)})
    sent = 0

    def work_until_each_group_accepts_a_new_job():
        first = sent

        def has_worked():
            nonlocal sent
            for value in b"ok", b"ok", b"flaky", b"ok":
                producer.produce(name, value)
                sent += 1
            producer.poll(0)
            return all(any(e.offset >= first for e in q.events("accepted")) for q in queues)

        wait_until(has_worked, TIMEOUT_S, "each group to accept a job", interval=0.05)

    work_until_each_group_accepts_a_new_job()
    leader = cluster.leader(name)
    for victim in leader, *cluster.others(leader):  # Every coordinator is among them.
        victim.kill()
        work_until_each_group_accepts_a_new_job()
        cluster.start()
    assert not producer.flush(TIMEOUT_S)
    assert [(error, job.offset()) for error, job in reports] == [(None, n) for n in range(sent)]

    def is_handled(queue):
        """The answer to an acceptance can be lost with its broker, so deliveries count."""
        got = queue.events("got")
        return {e.offset for e in got if e.value == "ok" or e.count > 1} == set(range(sent))

    for queue in queues:
        wait_until(lambda q=queue: is_handled(q), TIMEOUT_S, f"the jobs of {queue.group}", 0.1)
        assert all(member.running for member in queue.members)
