"""The Worker beside a plain poll loop.

Each measurement is a process of its own that reads a backlog from one Floodmark broker. The clock
runs from the first handler's start to the last one's end, so joining the group is not counted.
"""

import asyncio
import itertools
import multiprocessing
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from benchmarks.loads import COST, MESSAGES, Sample, Target
from benchmarks.study import Measure, Setup, Study
from floodmark.client import Message, Worker
from tests.support import FloodmarkProcess, wait_until
from tests.support.clients import create_topic, group_consumer, produce

BACKLOG = 1_000_000
KEYS = 1000
PARTITIONS = 6
VALUE = bytes(100)
IO_S = 0.005
LOOP = "poll loop"


class Stopwatch:
    def __init__(self, count: int) -> None:
        self.count = count
        self.figures: Sample = {}

    def start(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def stop(self) -> None:
        wall, cpu = time.perf_counter() - self._wall, time.process_time() - self._cpu
        self.figures = {MESSAGES: self.count / wall, COST: cpu / self.count * 1e6}


def plain_loop(bootstrap: str, count: int, io_s: float) -> Sample:
    watch = Stopwatch(count)
    # The same checks as the worker, and no second's sleep whenever the prefetch queue is full.
    settings = {"check.crcs": True, "fetch.queue.backoff.ms": 10}
    with closing(group_consumer(bootstrap, uuid.uuid4().hex, settings)) as consumer:
        consumer.subscribe(["spread"])
        wait_until(lambda: consumer.poll(1), interval=0)
        watch.start()
        left = count - 1
        while left:
            message = consumer.poll(1)
            if message is not None and message.error() is None:
                if io_s:
                    time.sleep(io_s)
                left -= 1
        watch.stop()
    return watch.figures


def worker(bootstrap: str, count: int, io_s: float, concurrency: int, is_async: bool) -> Sample:
    watch, started, ended = Stopwatch(count), itertools.count(), itertools.count(1)

    def finish() -> None:
        watch.stop()
        running.stop()

    def plain(message: Message) -> None:
        if not next(started):
            watch.start()
        time.sleep(io_s)
        if next(ended) == count:
            finish()

    async def awaiting(message: Message) -> None:
        if not next(started):
            watch.start()
        if io_s:
            await asyncio.sleep(io_s)
        if next(ended) == count:
            finish()

    running = Worker(
        bootstrap,
        group=uuid.uuid4().hex,
        topics=["spread"],
        handler=awaiting if is_async else plain,
        concurrency=concurrency,
    )
    running.run()
    return watch.figures


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def fill(bootstrap: str, topic: str, keys: int, partitions: int) -> None:
    create_topic(bootstrap, topic, partitions)
    records = ({"key": b"%d" % (n % keys), "value": VALUE} for n in range(BACKLOG))
    produce(bootstrap, topic, records, {"linger.ms": 5})


def _study(name: str, target: float, cases: Mapping[str, tuple[Any, ...]]) -> Study:
    """Each case is a function, and its arguments after the broker's address."""

    @contextmanager
    def prepare(setup: Setup) -> Iterator[Measure]:
        def measure(case: str) -> Sample:
            function, *arguments = cases[case]
            return dict(apart(function, broker.bootstrap, *arguments))

        with FloodmarkProcess(setup.directory, setup.floodmark_settings) as broker:
            fill(broker.bootstrap, "spread", KEYS, PARTITIONS)
            yield measure

    targets = tuple(Target(MESSAGES, LOOP, target, case) for case in cases if case != LOOP)
    return Study(name, tuple(cases), (MESSAGES, COST), targets, prepare, on_request=True)


STUDIES = (
    _study(
        "worker-io",
        40,
        {
            "64 threads": (worker, 40_000, IO_S, 64, False),
            "256 tasks": (worker, 100_000, IO_S, 256, True),
            LOOP: (plain_loop, 400, IO_S),
        },
    ),
    _study(
        "worker-empty",
        0.25,
        {"16 tasks": (worker, BACKLOG, 0, 16, True), LOOP: (plain_loop, BACKLOG, 0)},
    ),
)
