"""Takes one measurement of one load on one system.

Each measurement that writes gets a new topic, which is read back, counted and deleted, so that the
disk never holds more than one measurement's data.
"""

import itertools
import math
import os
import shutil
import statistics
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks import disk
from benchmarks.failover import Failover
from benchmarks.flood import Flood
from benchmarks.java_client import JavaProducers
from benchmarks.launch import time_launch
from benchmarks.librdkafka_client import Producers
from benchmarks.loads import (
    CPU,
    DISK,
    FLOODMARK_TLS,
    JAVA,
    KAFKA,
    LIBRDKAFKA,
    P50,
    P99,
    RATE,
    RECORDS,
    SMALL_SYNC,
    TIMED,
    TRANSACTIONS,
    Load,
    Sample,
)
from benchmarks.queues import Backlog, JavaConsumers, Members, librdkafka_members, share_group
from benchmarks.readers import Group, read_backlog
from benchmarks.servers import Server, Servers, access, brokers_of, pids_of
from benchmarks.stored_records import count_records, wait_for_commits
from benchmarks.usage import Usage
from benchmarks.warm_up import WarmUp, warm_up
from tests.support import Settings
from tests.support.clusters import Cluster

PACED_RECORDS_PER_S = 5000
#: For each second of a measurement.
_BACKLOG_BYTES = 200_000_000
_FREE_SPACE_SHARE = 0.7
# These are multiples of a measurement's length.
_WARM_UP_ROUND, _KAFKA_WARM_UP_MAX, _CLIENT_WARM_UP_MAX = 0.3, 9, 2
#: A warm-up goes on to a new topic once it has written this much.
_WARM_UP_TOPIC_BYTES = 2_000_000_000


class Bench:
    def __init__(self, directory: Path, seconds: float, floodmark_settings: Settings) -> None:
        self._directory = directory
        self._seconds = seconds
        self._servers = Servers(directory, floodmark_settings)
        self._java: JavaProducers | None = None
        self._java_queue: JavaConsumers | None = None
        self._groups = itertools.count()
        #: Each is a load, and whether it was under TLS.
        self._java_warmed_for: set[tuple[str, bool]] = set()
        #: By system, a topic and its number of records. They last until the load ends.
        self._backlogs: dict[str, tuple[str, int]] = {}
        self._topics = ExitStack()

    def close(self) -> None:
        """Stop every process. Another measurement would start them again."""
        self._backlogs.clear()
        self._topics = ExitStack()
        self._servers.close()
        for host in filter(None, (self._java, self._java_queue)):
            host.close()
        self._java = self._java_queue = None
        self._java_warmed_for.clear()

    def end_load(self) -> None:
        self._backlogs.clear()
        self._topics.close()

    def warm_up(self, load: Load, system: str, client: str) -> WarmUp | None:
        if system == DISK or load.method in ("launch", "failover"):
            return None
        server = self._servers.get(load, system)
        jvm_pids, work = [], (load.name, system == FLOODMARK_TLS)
        if client == JAVA and (server.kind == KAFKA or work not in self._java_warmed_for):
            host = self._java_consumers() if load.method == "queue" else self._java_producers()
            jvm_pids.append(host.pid)
            self._java_warmed_for.add(work)
        limit = _CLIENT_WARM_UP_MAX
        if server.kind == KAFKA:
            jvm_pids += pids_of(server)
            limit = _KAFKA_WARM_UP_MAX
        seconds = self._seconds * _WARM_UP_ROUND
        topic, records = "", 0

        def run_round() -> float:
            nonlocal topic, records
            if load.method == "consume":
                return self._consume(load, system, seconds)[RATE]
            if load.method == "queue":  # A short round would mostly wait for its group to form.
                return self._work_off(load, system, client)[RATE]
            if not topic or load.read_along or records * load.record_bytes > _WARM_UP_TOPIC_BYTES:
                topics.close()
                topic, records = topics.enter_context(self._servers.topic(load, system)), 0
            sample, written = self._write(server, topic, load, client, seconds)
            records += written
            # Where the rate is fixed, a quicker broker uses less CPU.
            return sample.get(RATE) or 1 / max(sample[CPU], 1)

        with ExitStack() as topics:
            return warm_up(run_round, jvm_pids, self._seconds * limit)

    def measure(self, load: Load, system: str, client: str) -> Sample:
        if system == DISK:
            return disk.write_and_sync(self._directory, self._seconds, self._room_bytes())
        if load.method == "launch":
            return time_launch(self._servers.new_broker(system), load)
        if load.method == "consume":
            return self._consume(load, system, self._seconds)
        if load.method == "queue":
            return self._work_off(load, system, client)
        server = self._servers.get(load, system)
        with self._servers.topic(load, system) as topic:
            if isinstance(server, Cluster) and load.method == "failover":
                sample, records = _fail_over(server, topic, load)
            else:
                sample, records = self._write(server, topic, load, client, self._seconds)
            markers = records if load.transactional else 0
            if markers:
                wait_for_commits(server.bootstrap, topic, load.partitions, markers)
            if (stored := count_records(brokers_of(server), topic) - markers) != records:
                raise RuntimeError(f"{system} holds {stored} records, but {records} were sent")
        return sample | {"records read back": records}

    def _write(
        self, server: Server, topic: str, load: Load, client: str, seconds: float
    ) -> tuple[Sample, int]:
        """Returns the figures, and how many records were written, untimed ones included."""
        if load.method == "latency":
            return self._pace(server, topic, load, seconds)
        records_max = self._room_bytes() // len(brokers_of(server)) // load.record_bytes
        address, security = access(server, client)
        client_pids, untimed = [os.getpid()], 0
        with ExitStack() as clients:
            if load.read_along:
                group = Group(address, topic, load.partitions, access(server, LIBRDKAFKA)[1])
                clients.enter_context(closing(group))
            finish: Callable[[], int]
            if client == JAVA:
                java = self._java_producers()
                client_pids.append(java.pid)
                finish = java.start(address, topic, load, security, seconds, records_max)
            else:
                flood = clients.enter_context(closing(Flood(address, topic, load, security)))
                finish, untimed = partial(flood.run, seconds, records_max), flood.sent
            with Usage(pids_of(server), client_pids) as usage:
                records = finish()
                if load.read_along:
                    group.wait_until_read(untimed + records)
        if records >= records_max:
            raise disk.no_room(self._directory)
        return _throughput(load, records, usage), untimed + records

    def _pace(self, server: Server, topic: str, load: Load, seconds: float) -> tuple[Sample, int]:
        sample = {SMALL_SYNC: disk.small_sync_ms(self._directory)}
        address, security = access(server, LIBRDKAFKA)
        with (
            closing(Producers(address, topic, load, security)) as producers,
            Usage(pids_of(server), [os.getpid()]) as usage,
        ):
            latencies = producers.pace(seconds, PACED_RECORDS_PER_S)
        percentiles = statistics.quantiles(latencies, n=100)
        sample |= {P99: percentiles[98] * 1000, P50: percentiles[49] * 1000}
        return sample | usage.costs(len(latencies) * load.record_bytes), producers.sent

    def _backlog(self, load: Load, system: str) -> tuple[str, int]:
        server = self._servers.get(load, system)
        if system not in self._backlogs:
            topic = self._topics.enter_context(self._servers.topic(load, system))
            with closing(Flood(server.bootstrap, topic, load, {})) as flood:
                flood.run(math.inf, int(self._seconds * _BACKLOG_BYTES) // load.record_bytes)
            self._backlogs[system] = topic, flood.sent
            os.sync()
        return self._backlogs[system]

    def _consume(self, load: Load, system: str, seconds: float) -> Sample:
        """Read the backlog, from the page cache, as many whole times as fill the time."""
        server = self._servers.get(load, system)
        topic, records = self._backlog(load, system)
        address, security = access(server, LIBRDKAFKA)
        passes: list[float] = []
        with Usage(pids_of(server), [os.getpid()]) as usage:
            while sum(passes) < seconds:
                passes.append(read_backlog(address, topic, load.partitions, records, security))
        usage.seconds = sum(passes)
        return _throughput(load, records * len(passes), usage) | {"records read back": records}

    def _work_off(self, load: Load, system: str, client: str) -> Sample:
        """One share group after another takes the backlog, until the time is filled."""
        server = self._servers.get(load, system)
        backlog = Backlog(server.bootstrap, *self._backlog(load, system))
        members: Members = librdkafka_members
        client_pid = os.getpid()
        if client == JAVA:
            members, client_pid = self._java_consumers().members, self._java_consumers().pid
        usage, records = Usage(pids_of(server), [client_pid]), 0
        while (left_s := self._seconds - usage.seconds) > 0:
            with share_group(backlog, f"queue-{next(self._groups)}", members) as consume, usage:
                records += consume(left_s)
        return _throughput(load, records, usage)

    def _java_consumers(self) -> JavaConsumers:
        self._java_queue = self._java_queue or JavaConsumers(self._directory)
        return self._java_queue

    def _java_producers(self) -> JavaProducers:
        self._java = self._java or JavaProducers(self._directory)
        return self._java

    def _room_bytes(self) -> int:
        return int(shutil.disk_usage(self._directory).free * _FREE_SPACE_SHARE)


def _fail_over(cluster: Cluster, topic: str, load: Load) -> tuple[Sample, int]:
    """Leaves the killed broker running again, and back in the ISR."""
    with closing(Failover(cluster, topic, load)) as failover:
        sample = failover.measure(cluster.leader(topic))
    cluster.start()
    return sample, failover.sent


def _throughput(load: Load, records: int, usage: Usage) -> Sample:
    payload_bytes = records * load.record_bytes
    rates = {RATE: payload_bytes / 1e6 / usage.seconds, RECORDS: records / usage.seconds}
    if load.transactional:
        rates[TRANSACTIONS] = records / load.partitions / usage.seconds
    return rates | usage.costs(payload_bytes) | {TIMED: usage.seconds}
