"""A failover that moves 3,000 leaders, from the creation of the topics to the dead broker's return.

Each measurement has a cluster of its own, with default time-outs. No lease may lapse at any point.
"""

import base64
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from confluent_kafka.cimpl import NewTopic

from benchmarks.loads import CREATION, SECONDS, Sample, Target
from benchmarks.studies.hold_ups import Stalls
from benchmarks.study import Measure, Setup, Study
from floodmark.partition.offsets import LATEST
from floodmark.protocol.messages import list_offsets, produce
from floodmark.protocol.messages.metadata import MetadataResponse
from floodmark.protocol.records import batches
from floodmark.testing.broker_set import ask
from tests.support import BrokerProcess, wait_until
from tests.support.clients import TIMEOUT_S, admin_client
from tests.support.clusters import FloodmarkCluster, metadata_from
from tests.support.etcd_process import EtcdProcess

TOPICS, PARTITIONS = 90, 100
CASES = ("controller", "other broker")
LAPSES = "lapsed leases"
MOVED = "leaders moved"
STALL = "ms longest stall"
WRITABLE = "s until all take writes"
RETURN = "s to rejoin"

_LOOK_INTERVAL_S = 0.05
#: Metadata for all the partitions is work for a broker, so it is asked for seldom.
_SURVEY_INTERVAL_S = 0.25
_SAMPLE_STEP = 50

Partition = tuple[str, int]


def _led_by(seen: MetadataResponse, broker: BrokerProcess) -> list[Partition]:
    return [
        (topic.name or "", partition.partition_index)
        for topic in seen.topics
        for partition in topic.partitions
        if partition.leader_id == broker.node_id
    ]


def _by_topic(partitions: Iterable[Partition]) -> dict[str, list[int]]:
    grouped: dict[str, list[int]] = {}
    for topic, index in partitions:
        grouped.setdefault(topic, []).append(index)
    return grouped


def _served_by(broker: BrokerProcess, partitions: Iterable[Partition]) -> set[Partition]:
    """Those whose one record it has as committed, which it says only as a leader with a quorum."""
    topics = [
        list_offsets.ListOffsetsTopic(
            topic, [list_offsets.ListOffsetsPartition(n, timestamp=LATEST) for n in indexes]
        )
        for topic, indexes in _by_topic(partitions).items()
    ]
    response = ask(broker, list_offsets.ListOffsetsRequest(replica_id=-1, topics=topics), 7)
    return {
        (topic.name, answer.partition_index)
        for topic in response.topics
        for answer in topic.partitions
        if not answer.error_code and answer.offset == 1
    }


def _wait_until_served(brokers: Sequence[BrokerProcess], partitions: list[Partition]) -> None:
    """A sample comes first, so that the asking adds little to the brokers' work."""
    for left in (set(partitions[::-_SAMPLE_STEP]), set(partitions)):

        def is_done(left: set[Partition] = left) -> bool:
            for broker in brokers:
                left -= _served_by(broker, left)
            return not left

        wait_until(is_done, TIMEOUT_S, "every partition to be served", _LOOK_INTERVAL_S)


def _wait_for_isrs(witnesses: Sequence[BrokerProcess], size: int) -> None:
    def has_seen(broker: BrokerProcess) -> bool:
        topics = metadata_from(broker).topics
        count = sum(len(each.isr_nodes) == size for topic in topics for each in topic.partitions)
        return count == TOPICS * PARTITIONS

    wait_until(lambda: all(map(has_seen, witnesses)), 120, f"ISRs of {size}", _SURVEY_INTERVAL_S)


def _create(cluster: FloodmarkCluster) -> None:
    admin = admin_client(cluster.bootstrap)
    wanted = [NewTopic(f"wide{n}", PARTITIONS, len(cluster.brokers)) for n in range(TOPICS)]
    for outcome in admin.create_topics(wanted).values():
        outcome.result(TIMEOUT_S)
    _wait_for_isrs(cluster.brokers, len(cluster.brokers))


def _write_one_record_each(broker: BrokerProcess, partitions: list[Partition]) -> None:
    """A topic at a time, as many producers would, and not in one huge request."""
    batch = batches.build([batches.Record(None, bytes(100))])
    with broker.connect() as connection:
        for topic, indexes in _by_topic(partitions).items():
            data = [produce.PartitionProduceData(index, batch) for index in indexes]
            request = produce.ProduceRequest(
                acks=-1,
                timeout_ms=TIMEOUT_S * 1000,
                topic_data=[produce.TopicProduceData(name=topic, partition_data=data)],
            )
            for answer in connection.call(request, 9).responses[0].partition_responses:
                if answer.error_code:
                    raise RuntimeError(f"{topic} refused a write with code {answer.error_code}")


def _registrations(cluster: FloodmarkCluster) -> int:
    """How often the brokers have registered. Each time writes the node's record."""
    assert isinstance(cluster.store, EtcdProcess)
    keys = (f"/floodmark/nodes/{broker.node_id}".encode() for broker in cluster.brokers)
    found = (cluster.store.call("kv/range", {"key": base64.b64encode(k).decode()}) for k in keys)
    return sum(int(reply["kvs"][0]["version"]) for reply in found)


def _play(cluster: FloodmarkCluster, case: str) -> Sample:
    began = time.perf_counter()
    with Stalls(cluster.brokers) as creating:
        _create(cluster)
        creation_s = time.perf_counter() - began
        seen = metadata_from(cluster.brokers[0])
        for broker in cluster.brokers:
            _write_one_record_each(broker, _led_by(seen, broker))
    controller = cluster.controller()
    victim = controller if case == "controller" else cluster.others(controller)[0]
    survivors, orphans = cluster.others(victim), _led_by(metadata_from(victim), victim)

    with Stalls(survivors) as failing_over:
        began = time.perf_counter()
        victim.kill()
        _wait_until_served(survivors, orphans)
        failover_s = time.perf_counter() - began
        _wait_for_isrs(survivors[:1], len(survivors))
        writable_s = time.perf_counter() - began
    with Stalls(survivors) as rejoining:
        began = time.perf_counter()
        victim.start()
        with Stalls([victim]) as catching_up:
            _wait_for_isrs(cluster.brokers, len(cluster.brokers))
        return_s = time.perf_counter() - began
    stalls = {
        "creating": creating.longest_ms,
        "failing over": failing_over.longest_ms,
        "rejoining": max(rejoining.longest_ms, catching_up.longest_ms),
    }
    return {
        SECONDS: failover_s,
        WRITABLE: writable_s,
        MOVED: len(orphans),
        LAPSES: _registrations(cluster) - len(cluster.brokers) - 1,
        STALL: max(stalls.values()),
        CREATION: creation_s,
        RETURN: return_s,
    } | {f"{STALL} while {phase}": longest for phase, longest in stalls.items()}


@contextmanager
def prepare(setup: Setup) -> Iterator[Measure]:
    def measure(case: str) -> Sample:
        directory = setup.directory / "cluster"
        os.sync()
        with FloodmarkCluster(directory, setup.floodmark_settings) as cluster:
            try:
                sample = _play(cluster, case)
            except Exception as error:
                error.add_note(cluster.output(2000))
                raise
        shutil.rmtree(directory)
        return sample

    yield measure


STUDIES = (
    Study(
        "mass-failover",
        CASES,
        (SECONDS, WRITABLE, MOVED, LAPSES, STALL, CREATION, RETURN),
        tuple(Target(LAPSES, None, 0, case) for case in CASES),
        prepare,
        on_request=True,
    ),
)
