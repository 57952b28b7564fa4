"""What many partitions cost one broker: to create, to hold, to stop, to start and to delete.

Before every stop and every kill, 10,000 of them get a new batch. These steps take minutes, so each
is measured once. Kafka needs a file and more for each partition, so it is compared at 10,000.
"""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from benchmarks import wire_traffic
from benchmarks.loads import CREATION, FLOODMARK, KAFKA, MEMORY, Sample, Target
from benchmarks.restarts import (
    CLEAN_START,
    CLEAN_STOP,
    UNCLEAN_START,
    limited_floodmark,
    time_start,
    time_stop,
)
from benchmarks.studies.hold_ups import Prepare, wait_until_quiet
from benchmarks.study import Measure, Setup, Study
from benchmarks.usage import cpu_so_far_s
from benchmarks.wire_traffic import Partition
from floodmark.protocol.messages.delete_topics import DeleteTopicsRequest
from floodmark.protocol.messages.metadata import MetadataRequest
from tests.support import BrokerProcess, KafkaProcess
from tests.support.java import START_SCRIPT_FLAGS

ACTIVE = 10_000
OPEN_FILES = 1024
IDLE_S = 20

IDLE_CPU = "% of a core when idle"
DELETION = "s to delete"
METADATA = "ms for all metadata"

_SETTLING_S = 3
_METADATA_REQUESTS = 3
_RECORDS_PER_BATCH = 1


def _play(broker: BrokerProcess, count: int) -> Sample:
    start = time.perf_counter()
    partitions = wire_traffic.create_partitions(broker, count)
    wire_traffic.wait_until_served(broker, partitions)
    sample = {CREATION: time.perf_counter() - start}
    sample[METADATA] = statistics.median(_metadata_ms(broker, count))
    sample |= _idle(broker)
    _write(broker, partitions)
    broker.kill()
    sample[UNCLEAN_START] = time_start(broker, partitions)
    _write(broker, partitions)
    sample[CLEAN_STOP] = time_stop(broker)
    sample[CLEAN_START] = time_start(broker, partitions)
    return sample | {DELETION: _time_deletion(broker, partitions)}


def _idle(broker: BrokerProcess) -> Sample:
    time.sleep(_SETTLING_S)
    before_s = cpu_so_far_s(broker.pid)
    time.sleep(IDLE_S)
    return {
        IDLE_CPU: (cpu_so_far_s(broker.pid) - before_s) / IDLE_S * 100,
        MEMORY: psutil.Process(broker.pid).memory_info().rss / 1e6,
    }


def _write(broker: BrokerProcess, partitions: list[Partition]) -> None:
    os.sync()
    wire_traffic.write_to_each(broker, partitions[:ACTIVE], _RECORDS_PER_BATCH)


def _metadata_ms(broker: BrokerProcess, count: int) -> Iterator[float]:
    """Until the reply has arrived. Decoding it is the client's cost."""
    with wire_traffic.connect(broker) as connection:
        for _ in range(_METADATA_REQUESTS):
            start = time.perf_counter()
            connection.send(MetadataRequest(topics=None), 12)
            connection.has_reply(wire_traffic.PATIENCE_S)
            yield (time.perf_counter() - start) * 1000
            listed = sum(len(topic.partitions) for topic in connection.receive().topics)
            if listed != count:
                raise RuntimeError(f"{broker.kind} lists {listed} partitions")


def _time_deletion(broker: BrokerProcess, partitions: list[Partition]) -> float:
    """Until the broker has nothing more to do. Kafka removes the files a minute later."""
    names = list(dict.fromkeys(partition.topic for partition in partitions))
    request = DeleteTopicsRequest(topic_names=names, timeout_ms=wire_traffic.PATIENCE_S * 1000)
    start = time.perf_counter()
    with wire_traffic.connect(broker) as connection:
        if any(result.error_code for result in connection.call(request, 5).responses):
            raise RuntimeError(f"{broker.kind} did not delete every topic")
    wait_until_quiet(broker)
    return time.perf_counter() - start


def _new_broker(setup: Setup, system: str) -> BrokerProcess:
    directory = setup.directory / system
    if system == FLOODMARK:
        return limited_floodmark(directory, setup.floodmark_settings, OPEN_FILES)
    return KafkaProcess(directory, jvm_flags=("-Xmx1G", "-Xms1G", *START_SCRIPT_FLAGS))


def _preparing(count: int) -> Prepare:
    @contextmanager
    def prepare(setup: Setup) -> Iterator[Measure]:
        unmeasured = set(setup.cases)

        def measure(system: str) -> Sample:
            if system not in unmeasured:
                return {}
            unmeasured.remove(system)
            with _new_broker(setup, system) as broker:
                return _play(broker, count)

        yield measure

    return prepare


_UNITS = CLEAN_START, UNCLEAN_START, CLEAN_STOP, CREATION, DELETION, IDLE_CPU, MEMORY, METADATA

STUDIES = (
    Study(
        "idle-partitions",
        (FLOODMARK,),
        _UNITS,
        (Target(IDLE_CPU, None, 1), Target(MEMORY, None, 300)),
        _preparing(100_000),
    ),
    Study(
        "idle-partitions-beside-kafka",
        (FLOODMARK, KAFKA),
        _UNITS,
        (Target(CLEAN_START, KAFKA, 1), Target(UNCLEAN_START, KAFKA, 1)),
        _preparing(10_000),
        on_request=True,
    ),
)
