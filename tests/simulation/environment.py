"""A broker's `Environment` on the virtual loop: a clock that can jump, and threads that are not."""

import asyncio
from collections.abc import Callable
from random import Random
from typing import Any, TypeVar, cast

from floodmark.runtime.environment import Environment
from floodmark.runtime.network import Network
from tests.simulation.disk import FakeDisk

T = TypeVar("T")

#: The wall clock when virtual time begins: 2026-01-01.
EPOCH_MS = 1_767_225_600_000


class FakeClock:
    def __init__(self) -> None:
        self.skew_ms = 0
        #: Time that has passed for every machine at once, with nothing happening.
        self.skipped_ms = 0
        self._loop = asyncio.get_running_loop()

    def monotonic(self) -> float:
        return self._loop.time()

    def wall_ms(self) -> int:
        return EPOCH_MS + self.elapsed_ms() + self.skew_ms

    def elapsed_ms(self) -> int:
        return int(self._loop.time() * 1000) + self.skipped_ms


class Latency:
    """How long blocking calls take on one machine."""

    def __init__(self, random: Random, typical_s: float = 0.001) -> None:
        self._random = random
        self.typical_s = typical_s
        #: Until this time of the loop, no call returns.
        self.hung_until = 0.0

    def delay_s(self) -> float:
        slowness = 30 if self._random.random() < 0.02 else 1
        hang = max(self.hung_until - asyncio.get_running_loop().time(), 0)
        return hang + self._random.random() * self.typical_s * slowness


class FakeWorkers:
    """Runs a job some time after it is given, and reports it some time after that.

    So the loop moves on between a sync and its completion, as it does with a real thread.
    """

    def __init__(self, latency: Latency, threads: int) -> None:
        self._latency = latency
        self._is_ordered = threads == 1
        self._worked_at = self._reported_at = 0.0
        self._loop = asyncio.get_running_loop()
        self._unfinished = 0

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        self._unfinished += 1
        self._worked_at = self._time_after(self._worked_at)
        self._loop.call_at(self._worked_at, self._work, job, future)
        return future

    async def close(self) -> None:
        while self._unfinished:
            await asyncio.sleep(0.01)

    def _work(self, job: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        report: Callable[[Any], None]
        try:
            report, outcome = future.set_result, job()
        except Exception as error:
            report, outcome = future.set_exception, error
        self._reported_at = self._time_after(self._reported_at)
        self._loop.call_at(self._reported_at, self._finish, future, report, outcome)

    def _time_after(self, previous: float) -> float:
        time = self._loop.time() + self._latency.delay_s()
        return max(time, previous) if self._is_ordered else time

    def _finish(
        self, future: asyncio.Future[Any], report: Callable[[Any], None], outcome: Any
    ) -> None:
        self._unfinished -= 1
        if not future.cancelled():
            report(outcome)


def fake_environment(
    disk: FakeDisk,
    random: Random,
    *,
    clock: FakeClock | None = None,
    latency: Latency | None = None,
    network: Network | None = None,
) -> Environment:
    """Call on the virtual loop. Storage alone needs no network."""
    pace = latency or Latency(random)
    return Environment(
        clock or FakeClock(),
        disk,
        cast(Network, network),
        random,
        lambda name, threads: FakeWorkers(pace, threads),
    )
