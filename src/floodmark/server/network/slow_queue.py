"""The queue for work that has been slow. One piece runs between two polls of the sockets.

However many connections send such work, the others wait for one piece of it at a time. The queue
shares its time evenly, so work that was only a little slow passes work that was very slow.
"""

import asyncio
import heapq
import itertools
from collections.abc import Callable
from typing import TypeVar

from floodmark.runtime.environment import Clock

T = TypeVar("T")

#: A connection's turn ends after this long, and its next one waits in the queue.
TURN_S = 0.02

#: A request takes several rounds of the loop. After a piece this long, the queue leaves some free.
_REST_AFTER_S = 0.1
_REST_SHARE = 0.25
_REST_MAX_S = 0.25


class SlowQueue:
    def __init__(self, clock: Clock) -> None:
        self._now = clock.monotonic
        #: By the time that each connection would have had, counted from a common start.
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._served_s = 0.0
        self._order = itertools.count()
        self._is_running = False

    def add(self, piece: Callable[[], None], last_took_s: float) -> None:
        heapq.heappush(self._queue, (self._served_s + last_took_s, next(self._order), piece))
        if not self._is_running:
            self._is_running = True
            asyncio.get_running_loop().call_soon(self._run_one)

    async def run(self, piece: Callable[[], T]) -> T:
        """Run a piece that takes a whole turn, unless this is cancelled first."""
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def run_piece() -> None:
            try:
                if not done.cancelled():
                    done.set_result(piece())
            except Exception as error:
                done.set_exception(error)

        self.add(run_piece, TURN_S)
        return await done

    def _run_one(self) -> None:
        if not self._queue:
            self._is_running = False
            return
        began = self._now()
        self._served_s, _, piece = heapq.heappop(self._queue)
        try:
            piece()
        finally:
            loop = asyncio.get_running_loop()
            if (took_s := self._now() - began) > _REST_AFTER_S:
                # From the next round, as a loop may count a delay from the beginning of this one.
                rest_s = min(took_s * _REST_SHARE, _REST_MAX_S)
                loop.call_soon(loop.call_later, rest_s, self._run_one)
            else:
                loop.call_soon(self._run_one)
