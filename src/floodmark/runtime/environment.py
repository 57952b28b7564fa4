"""Everything through which a broker reaches the world. A simulation swaps all of it at once.

Timers are not here, because `asyncio.sleep` and `call_later` follow whichever loop is running.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Protocol, TypeVar

from floodmark.runtime.disk import Disk
from floodmark.runtime.meters import Meters
from floodmark.runtime.network import Network

T = TypeVar("T")


class Clock(Protocol):
    def monotonic(self) -> float:
        """Seconds that only go forward. For deadlines."""

    def wall_ms(self) -> int:
        """Milliseconds since 1970, which may jump. For timestamps and retention."""

    def elapsed_ms(self) -> int:
        """Milliseconds that never jump, and that go on while the machine is suspended."""


class Workers(Protocol):
    """Runs blocking calls away from the event loop. With one thread, it keeps their order."""

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """Start `job`. Cancelling the future does not stop it."""

    async def close(self) -> None:
        """Wait for the jobs that were started."""


@dataclass(frozen=True, slots=True)
class Environment:
    clock: Clock
    disk: Disk
    network: Network
    random: Random
    #: Makes a pool with the given name and number of threads.
    workers: Callable[[str, int], Workers]
    meters: Meters = field(default_factory=Meters)
