"""The Worker beside a plain poll loop, and its memory: `python -m benchmarks.worker`.

Each measurement is a process of its own that reads a backlog from one Floodmark broker. The clock
runs from the first handler's start to the last one's end, so joining the group is not counted.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from floodmark.client import Message, Worker
from harness import FloodmarkProcess, wait_until
from harness.clients import create_topic, group_consumer, produce

BACKLOG = 1_000_000
KEYS = 1000
PARTITIONS = 6
VALUE = bytes(100)
IO_S = 0.005
#: The growth that still counts as flat, once the buffers have filled.
FLAT_MB = 15

#: Messages a second, and CPU microseconds a message.
Figures = tuple[float, float]


class Stopwatch:
    def __init__(self, count: int) -> None:
        self.count = count
        self.figures: Figures = (0, 0)

    def start(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def stop(self) -> None:
        wall, cpu = time.perf_counter() - self._wall, time.process_time() - self._cpu
        self.figures = self.count / wall, cpu / self.count * 1e6


def plain_loop(bootstrap: str, count: int, io_s: float) -> Figures:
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


def worker(bootstrap: str, count: int, io_s: float, concurrency: int, is_async: bool) -> Figures:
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


def memory(bootstrap: str, topic: str) -> tuple[float, float, float, int]:
    """MB when the buffers have filled, at the most while one key is stuck, and at the most until
    the backlog is gone; and how many messages passed the stuck key."""
    handled, released, samples = 0, threading.Event(), []

    async def handle(message: Message) -> None:
        nonlocal handled
        while message.key == b"0" and not released.is_set():
            await asyncio.sleep(0.1)
        handled += 1

    def sample() -> None:
        time.sleep(0.1)
        samples.append(psutil.Process().memory_info().rss / 1e6)

    running = Worker(bootstrap, group=uuid.uuid4().hex, topics=[topic], handler=handle)
    thread = threading.Thread(target=running.run, daemon=True)
    thread.start()
    wait_until(lambda: running.health().partitions)
    while len(samples) < 10:
        sample()
    filled, passed = max(samples), -1
    while passed != handled:
        passed = handled
        for _ in range(30):
            sample()
    stuck = max(samples)
    released.set()
    while handled < BACKLOG and thread.is_alive():
        sample()
    running.stop()
    thread.join()
    assert handled == BACKLOG
    return filled, stuck, max(samples), passed


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def fill(bootstrap: str, topic: str, keys: int, partitions: int) -> None:
    create_topic(bootstrap, topic, partitions)
    records = ({"key": b"%d" % (n % keys), "value": VALUE} for n in range(BACKLOG))
    produce(bootstrap, topic, records, {"linger.ms": 5})


def compare_rates(bootstrap: str, rounds: int) -> bool:
    # The name, the loop that it is compared with, the target, and the measurement.
    loads: list[tuple[str, str | None, float, tuple[Any, ...]]] = [
        ("Poll loop, 5 ms", None, 0, (plain_loop, 400, IO_S)),
        ("64 threads, 5 ms", "Poll loop, 5 ms", 40, (worker, 40_000, IO_S, 64, False)),
        ("256 tasks, 5 ms", "Poll loop, 5 ms", 40, (worker, 100_000, IO_S, 256, True)),
        ("Poll loop, empty", None, 0, (plain_loop, BACKLOG, 0)),
        ("16 tasks, empty", "Poll loop, empty", 0.25, (worker, BACKLOG, 0, 16, True)),
    ]
    results: dict[str, list[Figures]] = {load[0]: [] for load in loads}
    for _ in range(rounds):
        for name, _, _, (function, *arguments) in loads:
            results[name].append(apart(function, bootstrap, *arguments))
    print("| Load | Messages/s | CPU µs a message | Against the loop | Target |")
    print("| --- | --- | --- | --- | --- |")
    met = True
    for name, baseline, target, _ in loads:
        rates, costs = zip(*results[name], strict=True)
        rate = statistics.median(rates)
        cells = [name, f"{rate:,.0f} ({min(rates):,.0f}–{max(rates):,.0f})"]
        cells += [f"{statistics.median(costs):.1f}", "", ""]
        if baseline is not None:
            ratio = rate / statistics.median(figures[0] for figures in results[baseline])
            cells[3:] = f"{ratio:.3g} ×", f"{target} ×{'' if ratio >= target else ', missed'}"
            met &= ratio >= target
        print("|", " | ".join(cells), "|", flush=True)
    return met


def compare_memory(bootstrap: str) -> bool:
    fill(bootstrap, "single", 1, 1)
    print("\n| The stuck key has | Passed it | MB after 1 s | Most while stuck | Most in all |")
    print("| --- | --- | --- | --- | --- |")
    flat = True
    for name, topic in (("1 message in 1,000", "spread"), ("every message", "single")):
        filled, stuck, most, passed = apart(memory, bootstrap, topic)
        print(f"| {name} | {passed:,} | {filled:.0f} | {stuck:.0f} | {most:.0f} |", flush=True)
        flat &= most - filled <= FLAT_MB
    return flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["rates", "memory"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, FloodmarkProcess(Path(name)) as broker:
        fill(broker.bootstrap, "spread", KEYS, PARTITIONS)
        met = arguments.only == "memory" or compare_rates(broker.bootstrap, arguments.rounds)
        flat = arguments.only == "rates" or compare_memory(broker.bootstrap)
    return 0 if met and flat else 1


if __name__ == "__main__":
    sys.exit(main())
