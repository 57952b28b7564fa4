"""What a message costs one broker with ten times the data, partitions, connections or groups.

Each case has a broker of its own and gets the same requests: 50 batches of 4 KiB are written, each
by the next connection to the next partition, and then fetched. With groups, 50 then commit.
"""

import itertools
import os
import resource
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks import wire_traffic
from benchmarks.loads import COST, CPU, KIB, MEMORY, MESSAGES, Sample, Target
from benchmarks.restarts import CLEAN_START, UNCLEAN_START, limited_floodmark, time_start, time_stop
from benchmarks.study import Measure, Setup, Study
from benchmarks.usage import Usage
from benchmarks.wire_traffic import WINDOW, Writer
from tests.support import BrokerProcess

GROWTH_MAX = 1.3

#: They fill half of the default journal, so that a measurement pays for one checkpoint.
BATCHES = 15_000
RECORDS_PER_BATCH = 4

_BULK_RECORDS = 1000
_OPEN_FILES = 1024
_OPEN_FILES_PER_CONNECTION = 2


@dataclass(frozen=True)
class Shape:
    partitions: int = 100
    #: Further partitions, which are never used.
    idle: int = 0
    connections: int = WINDOW
    groups: int = 0
    #: Written beforehand to the first partition.
    stored_bytes: int = 0


class Clients:
    def __init__(
        self, broker: BrokerProcess, partitions: list[wire_traffic.Partition], shape: Shape
    ) -> None:
        self._writers = [Writer(broker) for _ in range(shape.connections)]
        self._reader = wire_traffic.connect(broker)
        members = [wire_traffic.join(self._reader, f"group{n}") for n in range(shape.groups)]
        self._pairs = zip(itertools.cycle(self._writers), itertools.cycle(partitions))
        self._members = itertools.cycle(members)
        self._batch = wire_traffic.batch_of(RECORDS_PER_BATCH)

    def exchange(self, batches: int) -> None:
        for _ in range(batches // WINDOW):
            pairs = list(itertools.islice(self._pairs, WINDOW))
            wire_traffic.write(pairs, self._batch)
            wire_traffic.read_last(self._reader, [partition for _, partition in pairs], self._batch)
            turns = zip(pairs, self._members, strict=False)
            wire_traffic.commit([(by.connection, member, at) for (by, at), member in turns])

    def close(self) -> None:
        for connection in (self._reader, *(writer.connection for writer in self._writers)):
            connection.close()


class Subject:
    def __init__(self, broker: BrokerProcess, shape: Shape) -> None:
        self._broker = broker
        self._shape = shape
        created = wire_traffic.create_partitions(broker, shape.partitions + shape.idle)
        wire_traffic.wait_until_served(broker, created)
        self._partitions = created[: shape.partitions]
        bulk = [self._partitions[0]] * (shape.stored_bytes // (_BULK_RECORDS * KIB))
        wire_traffic.write_to_each(broker, bulk, _BULK_RECORDS)
        # Each log makes its files once in a segment's life, and a stop gets that done.
        wire_traffic.write_to_each(broker, self._partitions, RECORDS_PER_BATCH)
        time_stop(broker)
        time_start(broker, created)
        self._connect()

    def measure(self) -> Sample:
        os.sync()
        with Usage([self._broker.pid]) as usage:
            self._clients.exchange(BATCHES)
        messages = BATCHES * RECORDS_PER_BATCH
        costs = usage.costs(messages * 1000)  # Seconds a GB are then microseconds a message.
        sample = {COST: costs[CPU], MESSAGES: messages / usage.seconds, MEMORY: costs[MEMORY]}
        return sample | (self._restart() if self._shape.stored_bytes else {})

    def close(self) -> None:
        self._clients.close()

    def _restart(self) -> Sample:
        self.close()
        self._broker.kill()
        sample = {UNCLEAN_START: time_start(self._broker, self._partitions)}
        time_stop(self._broker)
        sample[CLEAN_START] = time_start(self._broker, self._partitions)
        self._connect()
        return sample

    def _connect(self) -> None:
        """And use every connection, partition and group once."""
        shape = self._shape
        self._clients = Clients(self._broker, self._partitions, shape)
        self._clients.exchange(max(shape.partitions, shape.connections, shape.groups))


def _study(name: str, shapes: Mapping[str, Shape], *, on_request: bool = False) -> Study:
    """Each shape is held against the next, which is a tenth of it."""

    @contextmanager
    def prepare(setup: Setup) -> Iterator[Measure]:
        settings = {"group.initial.rebalance.delay.ms": 0, **setup.floodmark_settings}
        connections = sum(shape.connections for shape in shapes.values())
        open_files = max(_OPEN_FILES, _OPEN_FILES_PER_CONNECTION * connections)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, open_files), hard))
        subjects = {}
        with ExitStack() as cleanup:
            for number, (case, shape) in enumerate(shapes.items()):
                broker = limited_floodmark(setup.directory / str(number), settings, open_files)
                subjects[case] = Subject(cleanup.enter_context(broker), shape)
                cleanup.callback(subjects[case].close)
            yield lambda case: subjects[case].measure()

    targets = (Target(COST, small, GROWTH_MAX, big) for big, small in itertools.pairwise(shapes))
    units = COST, MESSAGES, MEMORY, CLEAN_START, UNCLEAN_START
    return Study(name, tuple(shapes), units, tuple(targets), prepare, on_request)


STUDIES = (
    _study("more-data", {f"{n} GB": Shape(WINDOW, stored_bytes=n * 10**9) for n in (10, 1)}),
    _study("more-partitions", {f"{n:,} partitions": Shape(n) for n in (10_000, 1000, 100)}),
    _study(
        "more-of-100000-partitions",
        {f"{n:,} active": Shape(n, idle=100_000 - n) for n in (10_000, 1000)},
        on_request=True,
    ),
    _study("more-connections", {f"{n:,} connections": Shape(connections=n) for n in (1000, 100)}),
    _study("more-groups", {f"{n:,} groups": Shape(groups=n) for n in (1000, 100)}),
)
