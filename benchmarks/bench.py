"""Takes one measurement of one load on one system.

Each broker is started once and stays up, so that the JVM stays warm; the two Kafka systems differ
only in a topic's setting. Each measurement gets a new topic, which is read back, counted and
deleted, so that the disk never holds more than one measurement's data.
"""

import itertools
import os
import shutil
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path

from benchmarks.java_client import JavaProducers
from benchmarks.librdkafka_client import Producers, read_back
from benchmarks.loads import FLOODMARK, JAVA, KAFKA, LAUNCH, LIBRDKAFKA, P99, RATE, Load, Sample
from benchmarks.usage import Usage
from harness import BrokerProcess, FloodmarkProcess, KafkaProcess, Settings, wait_until
from harness.clients import create_topic, delete_topic, end_offsets, produce
from harness.java import START_SCRIPT_FLAGS

PACED_RECORDS_PER_S = 5000
_KAFKA_FLAGS = ("-Xmx1G", "-Xms1G", *START_SCRIPT_FLAGS)
# By default a deleted topic's files would stay for a minute, and be written out meanwhile.
_KAFKA_SETTINGS = {"log.segment.delete.delay.ms": 100, "log.initial.task.delay.ms": 100}
_FIRST_JAVA_RUN_BYTES = 20_000_000
_COLD_JVM_ROUNDS = 7
_TIMED = "timed seconds"


class Bench:
    def __init__(
        self, directory: Path, seconds: float, max_bytes: int, floodmark_settings: Settings
    ) -> None:
        self._directory = directory
        self._seconds = seconds
        self._max_bytes = max_bytes
        self._floodmark_settings = floodmark_settings
        self._brokers: dict[str, BrokerProcess] = {}
        self._java_records_per_s: dict[tuple[str, str], float] = {}
        self._serials = itertools.count()
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def warm_up(self, load: Load, system: str, client: str) -> None:
        """Run a load unmeasured. A JVM that has not yet run any gets several rounds."""
        if load.method == "launch":
            return
        cold = system != FLOODMARK and KAFKA not in self._brokers
        cold |= client == JAVA and not self._java_records_per_s
        broker = self._broker(system)
        seconds_left = self._seconds * (_COLD_JVM_ROUNDS if cold else 1)
        while seconds_left > self._seconds / 4:
            # Java's first rounds are short, and each tells how long to make the next.
            with self._topic(broker, load, system) as topic:
                sample, _ = self._write(broker, topic, load, system, client)
            seconds_left -= sample.get(_TIMED, self._seconds)

    def measure(self, load: Load, system: str, client: str) -> Sample:
        if load.method == "launch":
            return self._launch(load, system)
        broker = self._broker(system)
        with self._topic(broker, load, system) as topic:
            sample, records = self._write(broker, topic, load, system, client)
            stored = sum(end_offsets(broker.bootstrap, topic, load.partitions))
            if stored != records:
                raise RuntimeError(f"{system} holds {stored} records, but {records} were sent")
            read_back(broker.bootstrap, topic, load.partitions, records)
            if load.method == "consume":
                sample = self._consume(broker, topic, load, records)
        return sample | {"records read back": records}

    def _write(
        self, broker: BrokerProcess, topic: str, load: Load, system: str, client: str
    ) -> tuple[Sample, int]:
        """Returns the figures, and how many records were written, untimed ones included."""
        max_records = self._max_bytes // load.record_bytes
        with closing(Producers(broker.bootstrap, topic, load)) as producers:
            if load.method == "latency":
                with Usage(broker.pid) as usage:
                    latencies = producers.pace(self._seconds, PACED_RECORDS_PER_S)
                percentiles = statistics.quantiles(latencies, n=100)
                times = {P99: percentiles[98] * 1000, "p50 ms": percentiles[49] * 1000}
                return times | usage.costs(len(latencies) * load.record_bytes), producers.sent
            if client == LIBRDKAFKA:
                with Usage(broker.pid) as usage:
                    records = producers.flood(self._seconds, max_records)
                return _throughput(load, records, usage), producers.sent
        # ProducerPerformance has no time limit, so its count comes from its last rate.
        rate = self._java_records_per_s.get((load.name, system))
        wanted = int(rate * self._seconds) if rate else _FIRST_JAVA_RUN_BYTES // load.record_bytes
        java = self._java
        with Usage(broker.pid) as usage:
            records = java.flood(broker.bootstrap, topic, load, min(wanted, max_records))
        self._java_records_per_s[load.name, system] = records / usage.seconds
        return _throughput(load, records, usage), producers.sent + records

    def _consume(self, broker: BrokerProcess, topic: str, load: Load, records: int) -> Sample:
        """Read the backlog, from the page cache, as many whole times as fill the time."""
        os.sync()
        passes: list[float] = []
        with Usage(broker.pid) as usage:
            while sum(passes) < self._seconds:
                passes.append(read_back(broker.bootstrap, topic, load.partitions, records))
        usage.seconds = sum(passes)
        return _throughput(load, records * len(passes), usage)

    def _launch(self, load: Load, system: str) -> Sample:
        """From an empty data directory (for Kafka, a formatted one) and an auto-created topic."""
        broker = self._new_broker(system)
        if isinstance(broker, KafkaProcess):
            broker.format()
        eager = {"retry.backoff.ms": 10, "retry.backoff.max.ms": 20, "linger.ms": 0, "log_level": 0}
        os.sync()
        try:
            start = time.perf_counter()
            broker.launch()
            wait_until(lambda: _accepts_connections(broker), 90, "a listener", interval=0.005)
            # Not idempotent: librdkafka asks for a producer id only every half second.
            produce(broker.bootstrap, "first", [bytes(load.record_bytes)], eager)
            seconds = time.perf_counter() - start
        finally:
            broker.kill()
        shutil.rmtree(broker.directory)
        return {LAUNCH: seconds}

    @contextmanager
    def _topic(self, broker: BrokerProcess, load: Load, system: str) -> Iterator[str]:
        topic = f"{load.name}-{next(self._serials)}"
        create_topic(broker.bootstrap, topic, load.partitions, load.topic_settings(system))
        os.sync()  # No measurement pays for what an earlier one left unwritten.
        try:
            yield topic
        except Exception as error:
            error.add_note(f"The last output of {broker.kind}:\n{broker.output()[-3000:]}")
            raise
        delete_topic(broker.bootstrap, topic)
        wait_until(lambda: not any(broker.data_dir.glob(f"{topic}-*")), 90, f"{topic} to go")

    @cached_property
    def _java(self) -> JavaProducers:
        return self._cleanup.enter_context(closing(JavaProducers(self._directory)))

    def _broker(self, system: str) -> BrokerProcess:
        kind = FLOODMARK if system == FLOODMARK else KAFKA
        if kind not in self._brokers:
            self._brokers[kind] = self._cleanup.enter_context(self._new_broker(system))
        return self._brokers[kind]

    def _new_broker(self, system: str) -> BrokerProcess:
        directory = self._directory / f"broker-{next(self._serials)}"
        if system == FLOODMARK:
            return FloodmarkProcess(directory, self._floodmark_settings, http=True)
        return KafkaProcess(directory, _KAFKA_SETTINGS, jvm_flags=_KAFKA_FLAGS)


def _throughput(load: Load, records: int, usage: Usage) -> Sample:
    payload_bytes = records * load.record_bytes
    rates = {RATE: payload_bytes / 1e6 / usage.seconds, "records/s": records / usage.seconds}
    return rates | usage.costs(payload_bytes) | {_TIMED: usage.seconds}


def _accepts_connections(broker: BrokerProcess) -> bool:
    if not broker.running:
        raise RuntimeError(f"{broker.kind} did not start:\n{broker.output()[-3000:]}")
    with socket.socket() as probe:
        return probe.connect_ex((broker.host, broker.port)) == 0
