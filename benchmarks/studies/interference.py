"""Producers' p99 on a broker that is otherwise quiet, and beside heavy work that can wait.

The broker that does that work leads the producer's partitions, and a second broker follows them.
The work outlasts the measurement.
"""

import itertools
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

from benchmarks.compaction import compaction_request
from benchmarks.librdkafka_client import Producers, read_back
from benchmarks.loads import KIB, MIB, P50, P99, Load, Sample, Target
from benchmarks.pair import Pair, wait_until_gone
from benchmarks.study import Measure, Setup, Study
from floodmark.protocol.messages import alter_partition_reassignments as moves
from floodmark.protocol.messages import produce
from floodmark.protocol.records import batches
from floodmark.testing.broker_set import ask
from tests.support import BrokerProcess, wait_until
from tests.support.clients import TIMEOUT_S
from tests.support.clusters import partitions_from

RECORDS_PER_S = 500
QUIET, COLD_READ, COMPACTION, MOVE = ("quiet", "cold read", "compaction", "move")
BACKGROUND = "background MB/s"
#: On a virtual machine. A few per cent move a p99 more than the work beside it does.
STOLEN = "% of CPU time stolen"

_STEADY = Load("steady", "latency", P99, (), partitions=10, linger_ms=0)
_OLD, _OLD_PARTITIONS, _OLD_BATCHES, _OLD_BATCH_RECORDS = "old", 6, 600, 250
_KEYED_PARTITIONS_PER_S, _KEYED_BATCHES, _KEYS = 2, 10, 10_000
_KEYED_BATCH_RECORDS = 500

#: Gives the bytes that the work has got through so far.
Work = AbstractContextManager[Callable[[], int]]


def _write(broker: BrokerProcess, topic: str, partitions: int, content: list[memoryview]) -> None:
    """Append the same batches to every partition."""
    with broker.connect() as connection:
        for batch in content:
            data = [produce.PartitionProduceData(index, batch) for index in range(partitions)]
            topics = [produce.TopicProduceData(name=topic, partition_data=data)]
            request = produce.ProduceRequest(acks=-1, timeout_ms=60_000, topic_data=topics)
            for answer in connection.call(request, 9).responses[0].partition_responses:
                if answer.error_code:
                    raise RuntimeError(f"{topic} refused a write with code {answer.error_code}")


def _evict(data_dir: Path) -> None:
    """Drop the old topic's files, and no others, from the page cache."""
    for path in data_dir.glob(f"{_OLD}-*/*.log"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _keep_reading(bootstrap: str, data_dir: Path) -> None:
    """At the lowest priority, since a real consumer would not share the broker's cores."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    records = _OLD_PARTITIONS * _OLD_BATCHES * _OLD_BATCH_RECORDS
    while True:
        read_back(bootstrap, _OLD, _OLD_PARTITIONS, records)
        _evict(data_dir)


def _log_sizes(broker: BrokerProcess, topic: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for path in broker.data_dir.glob(f"{topic}-*/*.log"):
        with suppress(FileNotFoundError):
            sizes[path.parent.name] = sizes.get(path.parent.name, 0) + path.stat().st_size
    return sizes


class Scene:
    def __init__(self, pair: Pair, seconds: float) -> None:
        self._pair = pair
        self._seconds = seconds
        self._home, self._away = pair.brokers
        self._serials = itertools.count()
        pair.create_topic_on([self._home], _STEADY.name, _STEADY.partitions, copies_on=self._away)
        pair.create_topic_on([self._home], _OLD, _OLD_PARTITIONS)
        records = [batches.Record(None, os.urandom(KIB)) for _ in range(_OLD_BATCH_RECORDS)]
        _write(self._home, _OLD, _OLD_PARTITIONS, [batches.build(records)] * _OLD_BATCHES)

    def measure(self, case: str) -> Sample:
        works: dict[str, Callable[[], Work]] = {
            QUIET: lambda: nullcontext(lambda: 0),
            COLD_READ: self._reading,
            COMPACTION: self._compacting,
            MOVE: self._moving,
        }
        os.sync()
        producers = Producers(self._home.bootstrap, _STEADY.name, _STEADY)
        with closing(producers), works[case]() as progress:
            before = progress()
            psutil.cpu_times_percent()
            latencies = producers.pace(self._seconds, RECORDS_PER_S)
            stolen = psutil.cpu_times_percent().steal
            done = progress() - before
        if case != QUIET and not done:
            raise RuntimeError(f"the {case} got nowhere during the measurement")
        percentiles = statistics.quantiles(latencies, n=100)
        sample = {P99: percentiles[98] * 1000, P50: percentiles[49] * 1000, STOLEN: stolen}
        return sample | ({BACKGROUND: done / 1e6 / self._seconds} if done else {})

    @contextmanager
    def _reading(self) -> Iterator[Callable[[], int]]:
        """Counts only what the broker gets from the disk."""
        home, broker = self._home, psutil.Process(self._home.pid)
        _evict(home.data_dir)
        before = broker.io_counters().read_bytes
        consumer = multiprocessing.get_context("spawn").Process(
            target=_keep_reading, args=(home.bootstrap, home.data_dir), daemon=True
        )
        consumer.start()
        try:
            wait_until(lambda: broker.io_counters().read_bytes > before + MIB, TIMEOUT_S, "reads")
            yield lambda: int(broker.io_counters().read_bytes)
            if not consumer.is_alive():
                raise RuntimeError("the consumer of old data failed")
        finally:
            consumer.kill()
            consumer.join()

    @contextmanager
    def _compacting(self) -> Iterator[Callable[[], int]]:
        """Many short logs, so that every step of a pass falls within the measurement."""
        home, topic = self._home, f"keyed{next(self._serials)}"
        partitions = int(self._seconds * _KEYED_PARTITIONS_PER_S) + 4
        self._pair.create_topic_on([home], topic, partitions)
        now_ms = time.time_ns() // 1_000_000
        records = [batches.Record(b"key-%d" % n, os.urandom(100), now_ms) for n in range(_KEYS)]
        starts = range(0, _KEYS, _KEYED_BATCH_RECORDS)
        content = [batches.build(records[n : n + _KEYED_BATCH_RECORDS]) for n in starts]
        _write(home, topic, partitions, content * _KEYED_BATCHES)
        os.sync()
        size = max(_log_sizes(home, topic).values())

        def compacted() -> int:
            return sum(size for left in _log_sizes(home, topic).values() if left < size / 2)

        ask(home, compaction_request(topic), 1)
        wait_until(compacted, TIMEOUT_S, "compaction to begin", interval=0.05)
        yield compacted
        if compacted() == partitions * size:
            raise RuntimeError("compaction was over before the measurement")
        self._pair.remove_topic(topic)

    @contextmanager
    def _moving(self) -> Iterator[Callable[[], int]]:
        """Without a throttle, and to and fro, so that the broker both sends and receives."""
        size = sum(_log_sizes(self._home, _OLD).values())
        ended, finished, target = threading.Event(), 0, self._away

        def move_to_and_fro() -> None:
            nonlocal finished, target
            source = self._home
            while True:
                self._move(target, ended.is_set)
                if ended.is_set():
                    break
                wait_until_gone(source, _OLD)
                source, target, finished = target, source, finished + 1
            self._move(self._home, lambda: False)
            wait_until_gone(self._away, _OLD)

        with ThreadPoolExecutor(1) as pool:
            moving = pool.submit(move_to_and_fro)
            try:
                yield lambda: finished * size + sum(_log_sizes(target, _OLD).values())
            finally:
                ended.set()
                moving.result()

    def _move(self, target: BrokerProcess, gives_up: Callable[[], bool]) -> None:
        wanted = [moves.ReassignablePartition(n, [target.node_id]) for n in range(_OLD_PARTITIONS)]
        topics = [moves.ReassignableTopic(_OLD, wanted)]
        ask(self._away, moves.AlterPartitionReassignmentsRequest(topics=topics), 0)

        def is_over() -> bool:
            partitions = partitions_from(self._away, _OLD)
            return all(each.replica_nodes == [target.node_id] for each in partitions)

        wait_until(lambda: gives_up() or is_over(), 2 * TIMEOUT_S, "the move to end", interval=0.1)


@contextmanager
def prepare(setup: Setup) -> Iterator[Measure]:
    settings = {"log.cleaner.backoff.ms": 200, **setup.floodmark_settings}
    with Pair(setup.directory, settings) as pair:
        yield Scene(pair, setup.seconds).measure


_UNITS = P99, P50, BACKGROUND, STOLEN
STUDIES = (
    Study("reassignment", (QUIET, MOVE), _UNITS, (Target(P99, QUIET, 1.5, MOVE),), prepare),
    Study(
        "interference",
        (QUIET, COLD_READ, COMPACTION),
        _UNITS,
        tuple(Target(P99, QUIET, 2, case) for case in (COLD_READ, COMPACTION)),
        prepare,
        on_request=True,
    ),
)
