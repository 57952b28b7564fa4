"""Work on many items that one change calls for, done a slice at a time.

A visit must act on things as they are then, and so do no harm if it comes late or twice.
"""

import asyncio
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

from floodmark.runtime.environment import Clock
from floodmark.runtime.tasks import Pacer, wait_for_event

T = TypeVar("T")
Visit = Callable[[Iterable[T]], None]

#: So many are visited before the change is made known. Most changes concern fewer.
AT_ONCE_MAX = 500
_PER_STEP = 50


class Sweeps(Generic[T]):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        #: By their cause, oldest first. There is at most one for each cause.
        self._unfinished: dict[Hashable, tuple[Iterator[T], Visit[T]]] = {}
        self._woken = asyncio.Event()

    def add(self, cause: Hashable, items: Iterable[T], visit: Visit[T]) -> None:
        """It takes the place of an unfinished sweep with the same cause."""
        self._unfinished.pop(cause, None)
        self._unfinished[cause] = iter(items), visit
        self._woken.set()

    def advance(self, count: int = AT_ONCE_MAX) -> None:
        """The newest goes first, so that a small change need not wait for a large one."""
        while count and self._unfinished:
            cause, (items, visit) = next(reversed(self._unfinished.items()))
            some = list(itertools.islice(items, count))
            if count := count - len(some):
                del self._unfinished[cause]
            visit(some)

    async def run(self) -> None:
        while await wait_for_event(self._woken, None):
            pacer = Pacer(self._clock)
            while self._unfinished:
                self.advance(_PER_STEP)
                if pacer.is_due():
                    await pacer.rest()
